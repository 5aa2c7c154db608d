"""Placing scratch buffers, against a search of every offset."""

import functools
import itertools
import random

from tilewright.core.desc import Desc
from tilewright.core.dims import Symbol, evaluate
from tilewright.engine.memory_plan import ABSOLUTE, FAULT_BYTES, FIRST_ARGUMENT, SCRATCH, MemoryPlan
from tilewright.kernels.plan import Map, Repeat
from tilewright.kernels.view import View


def view(size):
    return View.new(Desc((size,), "u8"))


def copy(source, target, repeat=None):
    return Map(sizes=(1,), stores=(target.write(source.read()),), repeat=repeat)


def test_each_buffer_takes_the_lowest_offset_that_is_free(seed):
    rng = random.Random(seed)
    views = [view(rng.choice([1, 64, 65, 200, 640])) for _ in range(30)]
    pairs = [(rng.choice(views[max(n - 6, 0) : n]), views[n]) for n in range(1, len(views))]
    places, end = MemoryPlan([copy(*pair) for pair in pairs], [], {}).places(evaluate, {})

    taken = []  # the cache lines of each buffer so far, and its last kernel
    for each in dict.fromkeys(each for pair in pairs for each in pair[::-1]):
        uses = [number for number, pair in enumerate(pairs) if each in pair]
        busy = {line for lines, last in taken if last >= uses[0] for line in lines}
        spans = (range(start, start + each.buffer.nbytes, 64) for start in itertools.count(FAULT_BYTES, 64))
        taken.append((next(span for span in spans if busy.isdisjoint(span)), uses[-1]))
        assert places[each.buffer] == (SCRATCH, taken[-1][0].start)
    assert end == max(line for lines, _ in taken for line in lines) + 64


def test_arguments_and_constants_take_no_scratch_memory():
    source, constant, target = view(8), view(8), view(8)
    plan = MemoryPlan([copy(source, target), copy(constant, target)], [source, target], {constant.buffer})
    places, end = plan.places(evaluate, {constant.buffer: 4096})
    assert (places[target.buffer], places[constant.buffer]) == ((FIRST_ARGUMENT + 1, 0), (ABSOLUTE, 4096))
    assert (plan.is_written, end) == ([False, True], FAULT_BYTES)


def test_the_buffers_of_a_repeat_share_nothing():
    views = [view(64) for _ in range(4)]
    for repeat, count in (None, 2), (Repeat(3), 4):
        places, _ = MemoryPlan([copy(*pair, repeat) for pair in itertools.pairwise(views)], [], {}).places(evaluate, {})
        assert len({places[each.buffer] for each in views}) == count


def test_buffers_that_live_together_lie_apart_at_any_sizes(seed):
    rng = random.Random(seed)
    views = [view(rng.choice([0, 64, 700, "m", "n"])) for _ in range(40)]
    pairs = [(rng.choice(views[max(n - 9, 0) : n]), views[n]) for n in range(1, len(views))]
    plan = MemoryPlan([copy(*pair) for pair in pairs], [], {})
    for m, n in itertools.product([0, 1, 128, 5000], repeat=2):
        size = functools.partial(evaluate, sizes={Symbol("m"): m, Symbol("n"): n})
        places, end = plan.places(size, {})
        spans = {buffer: (places[buffer][1], places[buffer][1] + size(buffer.nbytes)) for buffer in plan.live_ranges}
        assert all(FAULT_BYTES <= low <= high <= end for low, high in spans.values())
        for (a, (_, last)), (b, (first, _)) in itertools.combinations(plan.live_ranges.items(), 2):
            assert first > last or spans[a][1] <= spans[b][0] or spans[b][1] <= spans[a][0]

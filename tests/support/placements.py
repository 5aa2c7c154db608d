"""Running the catalogue's cases on memory where a stray access shows.

`python -m tests.support.placements --seeds=N` runs every kind on every instruction set, and a crash ends it.
"""

import argparse
import contextlib
import copy
import faulthandler
import functools
import itertools
import math
import mmap
from unittest import mock

import numpy as np
from scipy import sparse

import tilewright as tw
from tests.support import using_isa
from tests.support.catalogue import CASES, assert_close, drawn
from tests.support.layouts import POISON, Placed, against_fence, fenced
from tilewright.core.arrays import CACHE_LINE
from tilewright.core.tree import leaves, map_leaves, refill
from tilewright.cpu.executable import Executable
from tilewright.cpu.target.isa import ISAS
from tilewright.kernels.control import Marker
from tilewright.kernels.plan import FAULT

MAP_NORESERVE = 0x4000  # Linux's


def untouched(count):
    """Zeros that take no memory until they are written."""
    pages = mmap.mmap(-1, count, mmap.MAP_PRIVATE | MAP_NORESERVE)
    pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def between_fences(draw, values, writable=False):
    allocate = functools.partial(fenced, side=draw.choice(["start", "end"]))
    if tw.Desc((), values.dtype).dtype.bits == 4:
        desc = tw.Desc(values.shape, values.dtype, draw.tag(values.ndim, blocked=False))
        (memory := tw.Memory(desc, allocate(desc.nbytes))).assign(values)
        return memory
    return Placed(draw, values, allocate, writable=writable).operand if values.size else values.copy()


def far_apart(draw, values, writable=False):
    """One axis steps by, or spans, a little over 2**31 or 2**32 bytes or elements, in either direction."""
    axes = [axis for axis, size in enumerate(values.shape) if 1 < size <= 256]
    if not axes or not values.size:
        return values.copy()
    axis, rank = draw.choice([axes[0], draw.choice(axes)]), values.ndim
    order = draw.choice([[*range(rank)], [0, *range(2, rank), 1][:rank]])
    order = [axis, *(other for other in order if other != axis)]
    count, *inner = (values.shape[place] for place in order)
    reach = (draw.choice([1, 2]) << 31) * draw.choice([1, values.itemsize])
    step = (reach // draw.choice([1, count - 1]) // CACHE_LINE + draw.randint(1, 3)) * CACHE_LINE
    rows = untouched(count * step).reshape(count, step)[:: draw.choice([1, 1, -1])]
    array = rows[:, : math.prod(inner) * values.itemsize].view(values.dtype).reshape(count, *inner)
    array = array.transpose(np.argsort(order))
    array[...] = values
    return array


@contextlib.contextmanager
def fences_inside_programs(draw):
    """Constants and scratch buffers get fences too, in place of the neighbours that would hide an overrun."""
    original = Executable.__init__

    def init(self, kernels, arguments, resident, *others):
        own = {buffer for kernel in kernels for buffer in kernel.buffers() if isinstance(buffer.nbytes, int)}
        own -= {word for kernel in kernels if isinstance(kernel, Marker) for word in kernel.reads()}  # in the arena
        side, places = draw.choice(["start", "end"]), dict(resident)
        for buffer in own - {FAULT, *(view.buffer for view in arguments)} if arguments else ():
            places[buffer] = fenced(-(-buffer.nbytes // CACHE_LINE) * CACHE_LINE, side)
            places[buffer][:] = POISON
            places[buffer][: buffer.nbytes] = resident.get(buffer, POISON)
        original(self, kernels, arguments, places, *others)

    with mock.patch.object(Executable, "__init__", init):
        yield


def check(kind, seed, place):
    case, expected, draw = drawn(kind, seed)

    def placed(operand, _):
        if not sparse.issparse(operand):
            return place(draw, operand)
        twin, fence = copy.copy(operand), functools.partial(against_fence, side=draw.choice(["start", "end"]))
        for name in {"data", "indices", "indptr", "coords"} & vars(twin).keys():
            setattr(twin, name, map_leaves(lambda part, _: fence(part), getattr(twin, name)))
        return twin

    operands, function = map_leaves(placed, case.operands), case.function
    if case.takes_out and draw.chance(0.6):
        operands.append(place(draw, np.full_like(expected[0], 7), writable=True))
        function = lambda *arrays: case.function(*arrays[:-1], out=arrays[-1])  # noqa: E731
    examples, way = [*operands], draw.choice(["direct", "program", "constants", "run-time sizes"])
    if way == "direct" and not case.is_numpy:
        return assert_close(leaves(function(*operands)).values(), expected, draw)
    if way == "constants":
        count, whole = len(case.operands), function
        held, operands = operands[1:count], [operands[0], *operands[count:]]
        function, examples = lambda first, *out: whole(first, *held, *out), [*operands]
    if way == "run-time sizes" and isinstance(first := case.operands[0], np.ndarray):
        shape = [f"axis{axis}" if axis in case.free and n > 1 else n for axis, n in enumerate(first.shape)]
        examples[0] = tw.Desc(shape, first.dtype)
    with fences_inside_programs(draw):
        program = tw.compile(function, *examples)
    results = program(*operands)
    assert_close(leaves(results).values(), expected, draw)
    if (function is case.function or way == "constants") and not case.is_measured:  # again, by the quick path
        outs = [_fenced_like(result, draw) for result in leaves(results).values()]
        program(*operands, out=refill(results, outs))
        assert_close(outs, expected, draw)
    return None


def _fenced_like(result, draw):
    side = draw.choice(["start", "end"])
    if isinstance(result, tw.Memory):
        return tw.Memory(result.desc, fenced(result.desc.nbytes, side))
    order = np.argsort([-abs(stride) for stride in result.strides], kind="stable")
    return against_fence(np.full_like(result, 7).transpose(order), side).transpose(np.argsort(order))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--isa", nargs="+", default=[*ISAS])
    parser.add_argument("--kinds", nargs="+", default=[*CASES])
    options = parser.parse_args()
    faulthandler.enable()
    places = between_fences, far_apart
    for seed, name, kind, place in itertools.product(range(options.seeds), options.isa, options.kinds, places):
        print(seed, name, kind, place.__name__, flush=True)
        with using_isa(name):
            check(kind, f"{name} {seed}", place)


if __name__ == "__main__":
    main()

"""A stable sort along an axis, and its first k elements."""

from dataclasses import dataclass

from tilewright.core.dims import Dim, Shape, ceil_div, maximum, minimum
from tilewright.core.dtypes import S64
from tilewright.kernels.formula import Expr, size
from tilewright.kernels.steps import Row, Steps
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Operand, Value
from tilewright.primitives.base.indices import replaced
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Gradients, Operation, Tape
from tilewright.primitives.movement.elements import GatherElements
from tilewright.primitives.serial.keys import group_minima, sort_key, value_of
from tilewright.primitives.serial.radix import LONGEST, Item, Items, Sorter

_CHUNK = 4096  # the fewest elements that top-k scans before it looks whether its candidates have piled up
_GROUPS = 128  # that a long row has at least, so that no vector of minima waits for the one before


@dataclass(eq=False)
class Sort(Operation):
    """The values in order, and as a further result their positions. Equal values keep their order."""

    name, operands = "sort", ("src",)
    src: Operand
    axis: int
    descending: bool

    def check(self, ask: Checker) -> Shape:
        self.axis = ask.axis(self.axis, len(self.src.shape))
        ask.at_most(self.src.shape[self.axis], LONGEST, "src", f"at most {LONGEST} along the axis", self.src.shape)
        return self.src.shape

    def extra_results(self, result: Value) -> tuple[Value, ...]:
        return (Value(result.shape, S64),)

    def lower(self, plan: Lowering) -> None:
        axis, length, count = self.axis, self.src.shape[self.axis], plan.node.result.shape[self.axis]
        s, x = Steps(replaced(self.src.shape, axis, 1), length), plan.read(self.src)
        keys = s.row(sort_key(x, self.descending), axis)
        wanted = plan.result() if plan.wants(plan.node.result) else None
        positions = s.row(plan.extra(0).element(), axis) if plan.wants(plan.node.extras[0]) else None

        def store(place: Expr, item: Item) -> None:
            if wanted is not None:
                value = value_of(item.key, s.row(x, axis)[item.position], self.descending)
                s.store_along(self.finish(plan, wanted, value), axis, place)
            if positions is not None:
                positions[place] = item.position

        if count == length:
            Sorter(s, keys.formula.dtype, length).sort(size(length), lambda i: Item.of(keys[i], i), store)
        else:
            items = _least(s, keys, length, count)
            with s.parallel(count) as i:
                store(i, items[i])
        plan.add(s.kernel(cycles=20 if count == length else 1))

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        return GatherElements(self.src, tape.extras[0], self.axis).gradient(tape, diff)


@dataclass(eq=False)
class TopK(Sort):
    name = "top_k"
    k: Dim

    def check(self, ask: Checker) -> Shape:
        shape, self.descending = super().check(ask), ask.flag("largest", self.descending)
        [self.k], length = ask.sizes("k", [self.k]), shape[self.axis]
        for low, high in (0, self.k), (self.k, length):
            ask.at_most(low, high, "k", f"a count from 0 to {length}, the size of the axis", self.k)
        return replaced(shape, self.axis, self.k)


def _least(s: Steps, keys: Row, length: Dim, k: Dim) -> Items:
    """The `k` least keys, in order. Only those within a bound are sorted, which are seldom more than 1.5 k.

    The row is dealt into at least 2 k groups, and the bound is the k-th of their minima, since k keys are within that.
    If candidates pile up even so, the best k of them give a closer bound.
    """
    groups = ceil_div(maximum(2 * k, minimum(length // 64 + 1, _GROUPS)), 16) * 16
    step = groups * minimum(maximum(length // (512 * groups), 1), 8)  # of a very long row, a sample is enough
    chunk, dtype = maximum(groups, _CHUNK), keys.formula.dtype
    least, greatest = dtype.limits
    room, minima = minimum(2 * chunk, length), s.array(dtype, minimum(groups, length))
    items, sorter = Items(s, dtype, room), Sorter(s, dtype, room)
    bound, count, n = s.variable(greatest, dtype), s.variable(0), size(length)
    with s.when(size(k) > 0):
        with s.when(size(2 * groups) <= n):
            group_minima(s, keys, minima, groups, length - groups + 1, step)
            sorter.sort(size(groups), lambda i: Item.of(minima[i], i), items.__setitem__)
            s.set(bound, items[k - 1].key)
        with s.loop(length, step=chunk) as start:
            takes_ties = count < size(k)  # a key that equals the bound loses to k earlier candidates
            limit = s.variable((takes_ties | bound.eq(least)).select(bound, bound - 1))
            with s.loop(stop := (start + size(chunk)).minimum(n), start) as i, s.when(keys[i] <= limit):
                items[count] = Item.of(key := s.variable(keys[i]), i)
                s.set(count, count + ((key < bound) | takes_ties).to(S64))
            with s.when((count > size(chunk)) | stop.eq(n)):
                sorter.sort(count, items.__getitem__, items.__setitem__)
                s.set(count, size(k))
                s.set(bound, items[k - 1].key)
    return items

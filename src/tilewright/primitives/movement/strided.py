"""Views that show an element several times, or follow a diagonal. As in NumPy, they cannot be written."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Shape, minimum
from tilewright.core.dtypes import BOOL, S64
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Value
from tilewright.primitives.base.indices import replaced
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Gradients, Tape
from tilewright.primitives.elementwise.eltwise import Binary, Select
from tilewright.primitives.elementwise.iota import Iota
from tilewright.primitives.movement.gather import GatherBackward
from tilewright.primitives.movement.indexing import Span
from tilewright.primitives.movement.views import Reshape, Slice, SliceBackward, Transpose, ViewOperation

_ZERO: Any = 0.0


@dataclass(eq=False)
class Strided(ViewOperation):
    is_writable = False

    def strides(self, old: Shape) -> Sequence[Dim]:
        """The result's, from those of `src`."""
        raise NotImplementedError

    def lower(self, plan: Lowering) -> None:
        source = self.unblocked(plan)
        plan.alias(source.restrided(plan.node.result.shape, self.strides(source.desc.strides)))


@dataclass(eq=False)
class Expand(Strided):
    """`np.broadcast_to`."""

    name = "expand"
    shape: Any

    def check(self, ask: Checker) -> Shape:
        self.shape = shape = ask.sizes("shape", self.shape)
        ask.stretches("src", self.src.shape, shape)
        return shape

    def strides(self, old: Shape) -> Sequence[Dim]:
        own = [0 if extent == 1 else stride for extent, stride in zip(self.src.shape, old)]
        return [0] * (len(self.shape) - len(own)) + own

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        return {"src": diff}


@dataclass(eq=False)
class Stretch(Expand):
    """Where `shape` differs from `src`'s, that size is the same at a call, or 1 and repeated. Its maker requires so."""

    name, tag = "broadcast", "stretch"

    def check(self, ask: Checker) -> Shape:
        return tuple(self.shape)

    def strides(self, old: Shape) -> Sequence[Dim]:
        return [stride * self._step(axis) for axis, stride in enumerate(old)]

    def lower(self, plan: Lowering) -> None:
        """Vector loads need to know that neighbours lie side by side, so it copies if that axis may repeat."""
        source = self.unblocked(plan)
        old = source.desc.strides
        view = source.restrided(self.shape, self.strides(old))
        if any(a == 1 and not isinstance(b, int) for a, b in zip(old, view.desc.strides)):
            view = plan.copy(view, Desc.dense(view.shape, view.dtype, source.desc.order))
        plan.alias(view)

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        for axis, (own, size) in enumerate(zip(self.src.shape, self.shape)):
            if own != size:
                step: Any = self._step(axis)
                sources = tape(Binary(tape(Iota((size,), 0), S64), step, "mul"), S64)
                target = Value(replaced(diff.shape, axis, own), diff.dtype)
                diff = tape(GatherBackward(target, sources, axis, diff), diff.dtype)
        return {"src": diff}

    def _step(self, axis: int) -> Dim:
        """0 where the axis repeats, and else 1."""
        own = self.src.shape[axis]
        return 1 if own == self.shape[axis] else minimum(own // 2, 1)


@dataclass(eq=False)
class Diagonal(Strided):
    """Of the last two axes, which have one size."""

    name = "diagonal"

    def check(self, ask: Checker) -> Shape:
        shape = self.src.shape
        ask.equal(shape[-2], shape[-1], "src", "two axes of the same size", shape)
        return shape[:-1]

    def strides(self, old: Shape) -> Sequence[Dim]:
        return *old[:-2], old[-2] + old[-1]

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        rows, columns = (tape(Iota(self.src.shape[-2:], axis)) for axis in (0, 1))
        is_on = tape(Binary(rows, columns, "eq"), BOOL)
        return {"src": tape(Select(is_on, tape(Reshape(diff, (*diff.shape, 1))), _ZERO))}


@dataclass(eq=False)
class SlidingWindows(Strided):
    """`axis` counts the windows, and a new last axis runs through each."""

    name = "sliding_window_view"
    axis: int
    length: Dim

    def check(self, ask: Checker) -> Shape:
        self.axis, [self.length] = ask.axis(self.axis, len(self.src.shape)), ask.sizes("window_shape", [self.length])
        extent = self.src.shape[self.axis]
        for low, high in ((0, self.length), (self.length, extent)):
            ask.at_most(low, high, "window_shape", f"a length from 0 to the axis's {extent}", self.length)
        return *replaced(self.src.shape, self.axis, extent - self.length + 1), self.length

    def strides(self, old: Shape) -> Sequence[Dim]:
        return *old, old[self.axis]

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        axis, last = self.axis, len(self.src.shape)
        sources = tape(SlidingWindows(tape(Iota((self.src.shape[axis],), 0), S64), 0, self.length))
        if isinstance(placed := tape.maker(diff), SliceBackward) and self._only_picks_windows(placed.index):
            diff, sources = placed.diff_dst, tape(Slice(sources, (placed.index[axis], placed.index[-1])))
        if axis + 1 < last:
            diff = tape(Transpose(diff, replaced(range(last), axis, axis, last)))
        return {"src": tape(GatherBackward(self.src, sources, axis, diff), self.src.dtype)}

    def _only_picks_windows(self, index: tuple[Any, ...]) -> bool:
        """As a hop between frames does. The zeros for the other windows then need no memory."""
        whole = [Span(0, extent, 1) for extent in self.src.shape]
        is_spans = all(isinstance(entry, Span) for entry in index)
        return is_spans and replaced(index[:-1], self.axis) == replaced(whole, self.axis)

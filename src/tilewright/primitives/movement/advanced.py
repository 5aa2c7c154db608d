"""NumPy's advanced indexing: reads and writes through arrays of integers, and writes through a mask."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

from tilewright.core.dims import Dim, Shape, product
from tilewright.core.dtypes import BOOL, F32, F64, S64, DType
from tilewright.kernels.conversion import cast
from tilewright.kernels.formula import Affine, Expr, loop
from tilewright.kernels.plan import Map, Store
from tilewright.primitives.base import pointwise
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Operand, Value
from tilewright.primitives.base.indices import identity
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Gradients, Operation, Pointwise, Tape, first_type
from tilewright.primitives.elementwise.broadcast import Broadcast
from tilewright.primitives.elementwise.eltwise import Binary, Select, gradient_type, scaled
from tilewright.primitives.elementwise.iota import Iota
from tilewright.primitives.movement.gather import check_integers, positions
from tilewright.primitives.movement.scatter import Selection, combining
from tilewright.primitives.movement.views import Reshape, ViewOperation

_ZERO: Any = 0.0


@dataclass(eq=False)
class Index(Operation):
    """`axes` has, for each axis of `src`, the result's axis that runs along it, or None for the next of `indices`.

    Those have the result's rank, and broadcast to its shape.
    """

    name, variadic = "index", ("indices",)
    operands: ClassVar[tuple[str, ...]] = ("src", "indices")
    src: Operand
    indices: tuple[Value, ...]
    axes: tuple[int | None, ...]

    def check(self, ask: Checker) -> Shape:
        for indices in self.indices:
            check_integers(ask, indices)
        return self._selected(ask)

    def selection(self, plan: Lowering) -> Selection:
        indices = iter(self.indices)
        at: list[Affine | Expr] = [
            positions(plan, next(indices), extent) if axis is None else loop(axis)
            for axis, extent in zip(self.axes, self.src.shape)
        ]
        return Selection(self._selected(Checker(self.name, [])), at)

    def lower(self, plan: Lowering) -> None:
        keeps_axes = all(axis in (None, own) for own, axis in enumerate(self.axes))
        selection, dst = self.selection(plan), plan.result(like=[self.src] * keeps_axes)
        self.store_result(plan, dst, selection.read(plan.read(self.src)))

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        zeros = tape(Broadcast(_ZERO, self.src.shape), F64 if first_type(self.src) is F64 else F32)
        return {"src": tape(IndexPut(zeros, self.indices, self.axes, diff, "add"))}

    def _selected(self, ask: Checker) -> Shape:
        extents = dict(zip(self.axes, self.src.shape))
        return self._spanned(ask, tuple(extents.get(axis, 1) for axis in range(len(self.indices[0].shape))))

    def _spanned(self, ask: Checker, other: Shape = ()) -> Shape:
        """What the indices and `other` broadcast to."""
        return functools.reduce(lambda shape, each: ask.broadcast("indices", each.shape, shape), self.indices, other)


@dataclass(eq=False)
class IndexPut(Index):
    """`src`, with `updates` put where `Index` reads, or combined with what is there. Each step rounds, as in NumPy."""

    name = "index_put"
    operands: ClassVar[tuple[str, ...]] = ("src", "indices", "updates")
    updates: Operand
    algorithm: str

    def check(self, ask: Checker) -> Shape:
        ask.stretches("updates", self.updates.shape, super().check(ask))
        return self.src.shape

    def lower(self, plan: Lowering) -> None:
        selection, dst = self.selection(plan), plan.result(like=[self.src])
        updates, exact = (
            plan.read_at(self.updates, identity(len(selection.shape))),
            combining(self.algorithm, plan.real),
        )

        def wrapping(old: Expr, update: Expr) -> Expr:
            return cast(exact(old, update), dst.dtype)

        selection.write(plan, dst, updates, wrapping if self.casts_as_numpy else exact, plan.read(self.src))

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        def read(values: Value) -> Value:
            return tape(Index(values, self.indices, self.axes))

        def written(values: Value, updates: Value, algorithm: str) -> Value:
            return tape(IndexPut(values, self.indices, self.axes, updates, algorithm))

        def only(condition: Value, values: Value, operand: Operand) -> Value:
            return tape(Select(condition, values, _ZERO), gradient_type(operand, values))

        if self.algorithm in ("add", "sub"):
            return {
                "src": diff,
                "updates": scaled(tape, read(diff), 1 if self.algorithm == "add" else -1, self.updates),
            }
        if self.algorithm == "set":  # only the last of the updates to an element counts
            spanned = self._spanned(Checker(self.name, []))
            turns = tape(Reshape(tape(Iota(product(spanned), 0), S64), spanned))
            pairs = zip(self.axes, self.src.shape)
            told_apart: list[Dim] = [1 if axis is not None and spanned[axis] == 1 else n for axis, n in pairs]
            last = read(written(tape(Broadcast(_ZERO, told_apart), S64), turns, "set"))
            is_last = tape(Binary(last, turns, "eq"), BOOL)
            return {"src": written(diff, _ZERO, "set"), "updates": only(is_last, read(diff), self.updates)}
        if self.algorithm == "mul":
            return Operation.gradient(self, tape, diff)
        # Of a maximum or a minimum, equal winners share the gradient.
        real: DType = F64 if diff.dtype is F64 else F32
        kept, won = (
            tape(Binary(*pair, "eq"), real) for pair in [(self.src, tape.result), (self.updates, read(tape.result))]
        )
        share = tape(Binary(diff, written(kept, won, "add"), "div"), real)
        return {"src": only(kept, share, self.src), "updates": only(won, read(share), self.updates)}


@dataclass(eq=False)
class ViewAt(Index, ViewOperation):  # type: ignore[misc]  # it has more operands than other views
    """`x[i]` for traced scalars, which is a view in NumPy. A pass makes it a copy that keeps in step with `src`."""

    name = "view_at"
    src: Value

    def put_back(self, src: Value, part: Value) -> IndexPut:
        return IndexPut(src, self.indices, self.axes, part, "set")


@dataclass(eq=False)
class PutMask(Pointwise):
    """`src`, with `updates` where `mask` holds. Both broadcast to its shape."""

    name, operands = "put_mask", ("src", "mask", "updates")
    src: Operand
    mask: Operand
    updates: Operand

    def check(self, ask: Checker) -> Shape:
        ask.stretches("mask", self.mask.shape, self.src.shape)
        ask.stretches("updates", self.updates.shape, self.src.shape)
        return self.src.shape

    def lower(self, plan: Lowering) -> None:
        dst, mask, updates = plan.result(like=[self.src]), plan.broadcast(self.mask), plan.broadcast(self.updates)
        is_in_place = isinstance(self.src, Value) and plan.view(self.src) == dst
        if is_in_place and product(self.mask.shape) != product(dst.shape):  # it may skip whole rows
            place, value = dst.write(updates)
            plan.add(Map(sizes=dst.shape, stores=(Store(place.only_where(mask.ne(0)), value),), is_rare=True))
        else:
            self.store_result(plan, dst, pointwise.select(mask, updates, plan.broadcast(self.src), plan.real))

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        updates = tape(Select(self.mask, diff, _ZERO), gradient_type(self.updates, diff))
        return {"src": tape(Select(self.mask, _ZERO, diff)), "updates": updates}

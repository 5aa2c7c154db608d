"""Formulas, evaluated over a tile of points in a kernel's loops."""

import functools
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tilewright.core.dims import Dim, Shape, Symbolic, product
from tilewright.core.dtypes import S64, U8, DType
from tilewright.gpu.code import ALIGNMENT, Address, Descriptor
from tilewright.gpu.emitter import Emitter, Value, shape_of, type_name, unravel
from tilewright.gpu.native import native
from tilewright.kernels.formula import ALWAYS, Const, Expr, Index, Iterate, Load, Size, axes_of, nodes
from tilewright.kernels.plan import Store, WindowAxis

_MOST_DESCRIBED_AXES, _WIDEST_DESCRIBED_BLOCK = 5, 256


class Stretch(NamedTuple):
    """`width` neighbouring points of `axes`, counted together in row-major order. Those from `stop` on do not exist."""

    axes: tuple[int, ...]
    start: Value
    width: int
    stop: Value | None
    ends_early: bool = False  # whether `stop` may come before the end of the axes

    @property
    def has_tail(self) -> bool:
        return self.stop is not None and bool(self.start.divisor % self.width or self.stop.divisor % self.width)


@dataclass(frozen=True)
class Tile:
    """Each of `limits` is a condition that a point must meet, if what is read there varies on all of its axes."""

    e: Emitter
    sizes: Shape
    indices: Mapping[int, Value] = field(default_factory=dict)
    limits: tuple[tuple[frozenset[int], Value], ...] = ()
    stretches: tuple[Stretch, ...] = ()
    values: dict[Expr, Value] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(stretch.width for stretch in self.stretches)

    def count(self, axes: Iterable[int]) -> Dim:
        return product(self.sizes[axis] for axis in axes)

    def stretch(self, axes: Iterable[int], start: Value | int, width: int) -> Stretch:
        """The last few have their count at run time, so that code serves many."""
        axes = tuple(axes)
        count = self.count(axes)
        stop = self.e.number(count, width) if isinstance(start, Value) else self.e.integer(count)
        return Stretch(axes, self.e.integer(start), width, stop)

    def at(self, indices: Mapping[int, Value]) -> "Tile":
        return replace(self, indices={**self.indices, **indices}, values=dict(self.values))

    def given(self, values: Mapping[Expr, Value]) -> "Tile":
        return replace(self, values={**self.values, **values})

    def limited(self, axes: Iterable[int], condition: Value) -> "Tile":
        return replace(self, limits=(*self.limits, (frozenset(axes), condition)), values=dict(self.values))

    def over(self, *stretches: Stretch) -> "Tile":
        """With the tile's next axes running along these."""
        tile = self
        for stretch in stretches:
            lanes, sizes = self.e.lanes(stretch.width, len(tile.stretches)), [self.sizes[a] for a in stretch.axes]
            if self._keeps_to_one_axis(stretch):
                *outer, inner = unravel(stretch.start, sizes)
                indices = [*outer, inner + lanes]
            else:
                indices = unravel(stretch.start + lanes, sizes)
            tile = replace(tile.at(dict(zip(stretch.axes, indices))), stretches=(*tile.stretches, stretch))
            if stretch.has_tail:
                for axis in stretch.axes:
                    tile = tile.limited([axis], stretch.start + lanes < stretch.stop)
        return tile

    def slid(self, window_axes: Iterable[WindowAxis]) -> "Tile":
        """Taps in the padding do not exist."""
        tile, e = self, self.e
        for axis, tap, stride, dilation, padding, extent in window_axes:
            start = self.indices[axis] * e.integer(stride) - e.integer(padding)
            position = start + self.indices[tap] * e.integer(dilation)
            tile = tile.limited([axis, tap], (position >= 0) & (position < e.integer(extent)))
        return tile

    def exists(self, axes: Collection[int] | None = None) -> Value | None:
        """Which points do, as far as these axes say; None for all."""
        conditions = dict.fromkeys(limit for own, limit in self.limits if axes is None or own.issubset(axes))
        return functools.reduce(operator.and_, conditions) if conditions else None

    def value(self, formula: Expr) -> Value:
        if formula not in self.values:
            for node in nodes([native(formula)]):
                if node not in self.values:
                    self.values[node] = self._compute(node)
            self.values[formula] = self.values[native(formula)]
        return self.values[formula]

    def factor(self, formula: Expr, dtype: DType) -> Value:
        """The whole tile, as a dot takes it, with zeros where no point exists. A bare load never passes registers."""
        is_bare = isinstance(formula, Load) and formula.dtype.bits == dtype.bits
        if is_bare and formula.buffer not in self.e.facts.scalars:
            for operand in formula.operands:
                self.value(operand)
            return self._load(formula, dtype, self.indices).broadcast(self.shape)
        value, exists = self.value(formula), self.exists()
        return (value if exists is None else exists.select(value, 0)).bitcast(dtype).broadcast(self.shape)

    def store(self, stores: Sequence[Store], after_reading: bool = False) -> None:
        """With `after_reading`, they overwrite what was read, perhaps by other threads."""
        e, values = self.e, [self.value(store.value) for store in stores]
        for operand in (operand for store in stores for operand in store.place.operands):
            self.value(operand)
        if after_reading:
            e.barrier()
        for (place, _), value in zip(stores, values):
            if described := self._described(place, place.dtype):
                descriptor, corner, block, transposes = described
                value = value.broadcast(self.shape)
                e.line(
                    f"{descriptor}.store({corner}, tl.reshape({value.transposed() if transposes else value}, {block}))"
                )
            else:
                pointer, mask = self._pointer(place, place.dtype), self._mask(place, self._axes_along(value))
                e.line(f"tl.store({pointer.broadcast(shape_of(pointer, mask, value))}, {value}, {mask})")

    def _axes_along(self, value: Value) -> list[int]:
        """A place names no axis of size 1, whose further lanes must not store to it."""
        return [axis for stretch, width in zip(self.stretches, value.shape) if width > 1 for axis in stretch.axes]

    def _keeps_to_one_axis(self, stretch: Stretch) -> bool:
        if len(stretch.axes) <= 1:
            return bool(stretch.axes)
        inner = self.e.facts.divisor_of(self.sizes[stretch.axes[-1]])
        return inner % stretch.width == 0 == stretch.start.divisor % stretch.width

    def _compute(self, node: Expr) -> Value:
        e, operands = self.e, [self.values[operand] for operand in node.operands]
        match node:
            case Const():
                return e.constant(node.value, node.dtype)
            case Size():
                return e.constant(node.dim, S64) if isinstance(node.dim, int) else e.number(node.dim, dtype=S64)
            case Index():
                return self.indices[node.axis].to(S64)
            case Load() if node.buffer in e.facts.scalars:
                value = e.scalar(node.buffer, node.dtype)
                return value if node.operands[1] is ALWAYS else operands[1].select(value, 0)
            case Load():
                return self._load_nibbles(node) if node.dtype.bits == 4 else self._load(node, node.dtype)
            case Iterate():
                return self._iterate(node, *operands)
        return operands[0].apply(node.op, node.dtype, *operands)

    def _iterate(self, node: Iterate, *operands: Value) -> Value:
        iteration, shape = node.iteration, shape_of(*operands)
        count = 1 + len(iteration.results)
        carried = [operand.broadcast(shape) for operand in operands[:count]]
        with self.e.while_any(carried):
            running, *state = carried
            turn = Tile(self.e, self.sizes, values=dict(zip(iteration.arguments, [*state, *operands[count:]])))
            carried[0] = running & turn.value(iteration.again)
            carried[1:] = (running.select(turn.value(new), old) for new, old in zip(iteration.results, state))
        self.values.update(zip(Iterate.results(iteration, node.operands), carried[1:]))
        return carried[1 + node.number]

    def _offsets(self, place: Load) -> list[Value]:
        """Scalars first, then what varies along each of the tile's axes."""
        sums: dict[tuple[int, ...], Value] = {}
        parts = [self.indices[axis] // divisor * self.e.integer(step) for axis, divisor, step in place.terms]
        for part in parts:
            sums[part.shape] = sums[part.shape] + part if part.shape in sums else part
        return [*(sums[shape] for shape in sorted(sums, key=len)), self.values[place.further]]

    def _pointer(self, place: Load, dtype: DType) -> Value:
        return functools.reduce(Value.at, self._offsets(place), self.e.pointer(_address(place, dtype)))

    def _mask(self, place: Load, more: Iterable[int] = ()) -> Value | None:
        exists, valid = self.exists(axes_of(place).union(more)), self.values[place.valid]
        return exists if place.valid is ALWAYS else valid if exists is None else valid & exists

    def _load(self, place: Load, dtype: DType, more: Iterable[int] = ()) -> Value:
        if described := self._described(place, dtype):
            descriptor, corner, block, transposes = described
            value = self.e.assign(dtype, f"tl.reshape({descriptor}.load({corner}), {block[-2:]})", block[-2:])
            return value.transposed() if transposes else value
        return self._read(self._pointer(place, dtype), self._mask(place, more))

    def _read(self, pointer: Value, mask: Value | None) -> Value:
        pointer = pointer.broadcast(shape_of(pointer, mask))
        masked = "" if mask is None else f", {mask}, tl.full((), 0, {type_name(pointer.dtype)})"
        return self.e.assign(pointer.dtype, f"tl.load({pointer}{masked})", pointer.shape)

    def _load_nibbles(self, place: Load) -> Value:
        """The even offset is the low half of a byte."""
        e = self.e
        offset = functools.reduce(operator.add, map(e.integer, [*self._offsets(place), place.offset]))
        byte = self._read(e.pointer(Address(place.buffer, 0, U8)).at(offset >> 1), self._mask(place))
        return byte >> ((offset & 1) << 2).to(U8) & 15

    def _described(self, place: Load, dtype: DType) -> tuple[Value, str, tuple[int, ...], bool] | None:
        """The descriptor, the tile's corner and block in it, and whether that is the tile transposed."""
        e, index_map, address = self.e, place, _address(place, dtype)
        if not e.tiles.descriptors or len(self.stretches) != 2 or not place.is_direct:
            return None
        if not all(self._keeps_to_one_axis(s) and not (s.ends_early and s.has_tail) for s in self.stretches):
            return None
        is_transposed = index_map.stride(self.stretches[1].axes[-1]) != 1
        stretches = self.stretches[::-1] if is_transposed else self.stretches
        corner = {axis: self.indices[axis] for axis, _, _ in index_map.terms}
        for stretch in stretches:
            corner.pop(stretch.axes[-1], None)
        for stretch in stretches:
            corner[stretch.axes[-1]] = unravel(stretch.start, [self.sizes[axis] for axis in stretch.axes])[-1]
        *outer, inner = strides = tuple(map(index_map.stride, corner))
        block = (*[1] * (len(corner) - 2), *(stretch.width for stretch in stretches))
        if (
            inner != 1
            or len(corner) > _MOST_DESCRIBED_AXES
            or not e.facts.is_aligned(address)
            or not all(self._is_whole_step(stride, dtype) for stride in outer)
            or any(divisor > 1 for _, divisor, _ in index_map.terms)
            or any(len(own) > 1 for own, _ in self.limits)
            or any(index.shape for index in corner.values())
            or max(block) > _WIDEST_DESCRIBED_BLOCK
            or block[-1] * dtype.bits < 8 * ALIGNMENT
        ):
            return None
        descriptor = e.descriptor(Descriptor(address, tuple(self.sizes[axis] for axis in corner), strides, block))
        return (
            descriptor,
            f"[{', '.join(f'tl.cast({index}, tl.int32)' for index in corner.values())}]",
            block,
            is_transposed,
        )

    def _is_whole_step(self, stride: Dim, dtype: DType) -> bool:
        factors = stride.terms.values() if isinstance(stride, Symbolic) else [stride]
        return min(factors) > 0 and self.e.facts.divisor_of(stride) * dtype.bits % (8 * ALIGNMENT) == 0


def _address(place: Load, dtype: DType) -> Address:
    return Address(place.buffer, place.offset * (dtype.bits // 8), dtype)

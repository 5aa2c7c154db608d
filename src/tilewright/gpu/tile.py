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
from tilewright.kernels.plan import Kernel, Store, WindowAxis

_TMA_MAX_RANK, _TMA_MAX_BLOCK = 5, 256


class Block(NamedTuple):
    """`width` neighbouring points of `axes`, counted together in row-major order. Those from `stop` on do not exist."""

    axes: tuple[int, ...]
    start: Value
    width: int
    stop: Value | None
    ends_early: bool = False  # whether `stop` may come before the end of the axes

    @property
    def has_tail(self) -> bool:
        return self.stop is not None and bool(self.start.divisor % self.width or self.stop.divisor % self.width)


class _TmaAccess(NamedTuple):
    descriptor: Value
    corner: str
    block_shape: tuple[int, ...]
    is_transposed: bool


@dataclass(frozen=True)
class Tile:
    """Each of `masks` is a condition that a point must meet, if what is read there varies on all of its axes."""

    e: Emitter
    sizes: Shape
    indices: Mapping[int, Value] = field(default_factory=dict)
    masks: tuple[tuple[frozenset[int], Value], ...] = ()
    blocks: tuple[Block, ...] = ()
    values: dict[Expr, Value] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(block.width for block in self.blocks)

    def count(self, axes: Iterable[int]) -> Dim:
        return product(self.sizes[axis] for axis in axes)

    def block(self, axes: Iterable[int], start: Value | int, width: int) -> Block:
        """A block whose start varies takes the axes' size at run time, so that one code serves many sizes."""
        axes = tuple(axes)
        count = self.count(axes)
        stop = self.e.number(count, width) if isinstance(start, Value) else self.e.integer(count)
        return Block(axes, self.e.integer(start), width, stop)

    def at(self, indices: Mapping[int, Value]) -> "Tile":
        return replace(self, indices={**self.indices, **indices}, values=dict(self.values))

    def given(self, values: Mapping[Expr, Value]) -> "Tile":
        return replace(self, values={**self.values, **values})

    def masked(self, axes: Iterable[int], condition: Value) -> "Tile":
        return replace(self, masks=(*self.masks, (frozenset(axes), condition)), values=dict(self.values))

    def over(self, *blocks: Block) -> "Tile":
        """With the tile's next axes running along these."""
        tile = self
        for block in blocks:
            lanes, sizes = self.e.lanes(block.width, len(tile.blocks)), [self.sizes[a] for a in block.axes]
            if self._keeps_to_one_axis(block):
                *outer, inner = unravel(block.start, sizes)
                indices = [*outer, inner + lanes]
            else:
                indices = unravel(block.start + lanes, sizes)
            tile = replace(tile.at(dict(zip(block.axes, indices))), blocks=(*tile.blocks, block))
            if block.has_tail:
                for axis in block.axes:
                    tile = tile.masked([axis], block.start + lanes < block.stop)
        return tile

    def windowed(self, window_axes: Iterable[WindowAxis]) -> "Tile":
        """Taps in the padding do not exist."""
        tile, e = self, self.e
        for axis, tap, stride, dilation, padding, extent in window_axes:
            start = self.indices[axis] * e.integer(stride) - e.integer(padding)
            position = start + self.indices[tap] * e.integer(dilation)
            tile = tile.masked([axis, tap], (position >= 0) & (position < e.integer(extent)))
        return tile

    def mask(self, axes: Collection[int] | None = None) -> Value | None:
        """Which points exist, as far as these axes say; None for all."""
        conditions = dict.fromkeys(condition for own, condition in self.masks if axes is None or own.issubset(axes))
        return functools.reduce(operator.and_, conditions) if conditions else None

    def where(self, value: Value, otherwise: float, axes: Collection[int] | None = None) -> Value:
        return value if (mask := self.mask(axes)) is None else mask.select(value, otherwise)

    def value(self, formula: Expr) -> Value:
        if formula not in self.values:
            for node in nodes([native(formula)]):
                if node not in self.values:
                    self.values[node] = self._compute(node)
            self.values[formula] = self.values[native(formula)]
        return self.values[formula]

    def dot_operand(self, formula: Expr, dtype: DType) -> Value:
        """The whole tile, as a dot takes it, with zeros where no point exists. A bare load never passes registers."""
        scalars = self.e.facts.scalars
        if isinstance(formula, Load) and formula.dtype.bits == dtype.bits and formula.buffer not in scalars:
            for operand in formula.operands:
                self.value(operand)
            return self._load(formula, dtype, self.indices).broadcast(self.shape)
        return self.where(self.value(formula), 0).bitcast(dtype).broadcast(self.shape)

    def store(self, stores: Sequence[Store], after_reading: bool = False) -> None:
        """With `after_reading`, they overwrite what was read, perhaps by other threads."""
        e, values = self.e, [self.value(store.value) for store in stores]
        for operand in (operand for store in stores for operand in store.place.operands):
            self.value(operand)
        if after_reading and stores:
            e.barrier()
        for (place, _), value in zip(stores, values):
            if tma := self._tma(place, place.dtype):
                value = value.broadcast(self.shape)
                value = value.transposed() if tma.is_transposed else value
                e.line(f"{tma.descriptor}.store({tma.corner}, tl.reshape({value}, {tma.block_shape}))")
            else:
                pointer, mask = self._pointer(place, place.dtype), self._access_mask(place, self._axes_along(value))
                e.line(f"tl.store({pointer.broadcast(shape_of(pointer, mask, value))}, {value}, {mask})")

    def _axes_along(self, value: Value) -> list[int]:
        """A place names no axis of size 1, whose further lanes must not store to it."""
        return [axis for block, width in zip(self.blocks, value.shape) if width > 1 for axis in block.axes]

    def _keeps_to_one_axis(self, block: Block) -> bool:
        if len(block.axes) <= 1:
            return bool(block.axes)
        inner = self.e.facts.divisor_of(self.sizes[block.axes[-1]])
        return inner % block.width == 0 == block.start.divisor % block.width

    def _compute(self, node: Expr) -> Value:
        e, operands = self.e, [self.values[operand] for operand in node.operands]
        match node:
            case Const():
                return e.constant(node.value, node.dtype)
            case Size():
                return e.size(node.dim, S64)
            case Index():
                return self.indices[node.axis].to(S64)
            case Load() if node.buffer in e.facts.scalars:
                value = e.scalar(node.buffer, node.dtype)
                return value if node.valid is ALWAYS else self.values[node.valid].select(value, 0)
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
            body = Tile(self.e, self.sizes, values=dict(zip(iteration.arguments, [*state, *operands[count:]])))
            carried[0] = running & body.value(iteration.again)
            carried[1:] = (running.select(body.value(new), old) for new, old in zip(iteration.results, state))
        self.values.update(zip(Iterate.results(iteration, node.operands), carried[1:]))
        return carried[1 + node.number]

    def _offsets(self, place: Load) -> list[Value]:
        """Scalars first, then what varies along each of the tile's axes."""
        sums: dict[tuple[int, ...], Value] = {}
        for part in [self.indices[axis] // divisor * self.e.integer(step) for axis, divisor, step in place.terms]:
            sums[part.shape] = sums[part.shape] + part if part.shape in sums else part
        return [*(sums[shape] for shape in sorted(sums, key=len)), self.values[place.further]]

    def _pointer(self, place: Load, dtype: DType) -> Value:
        return functools.reduce(Value.at, self._offsets(place), self.e.pointer(_address(place, dtype)))

    def _access_mask(self, place: Load, more: Iterable[int] = ()) -> Value | None:
        mask, valid = self.mask(axes_of(place).union(more)), self.values[place.valid]
        return mask if place.valid is ALWAYS else valid if mask is None else valid & mask

    def _load(self, place: Load, dtype: DType, more: Iterable[int] = ()) -> Value:
        if tma := self._tma(place, dtype):
            shape = tma.block_shape[-2:]
            value = self.e.assign(dtype, f"tl.reshape({tma.descriptor}.load({tma.corner}), {shape})", shape)
            return value.transposed() if tma.is_transposed else value
        return self._read(self._pointer(place, dtype), self._access_mask(place, more))

    def _read(self, pointer: Value, mask: Value | None) -> Value:
        pointer = pointer.broadcast(shape_of(pointer, mask))
        masked = "" if mask is None else f", {mask}, tl.full((), 0, {type_name(pointer.dtype)})"
        return self.e.assign(pointer.dtype, f"tl.load({pointer}{masked})", pointer.shape)

    def _load_nibbles(self, place: Load) -> Value:
        """The even offset is the low half of a byte."""
        e = self.e
        offset = functools.reduce(operator.add, map(e.integer, [*self._offsets(place), place.offset]))
        byte = self._read(e.pointer(Address(place.buffer, 0, U8)).at(offset >> 1), self._access_mask(place))
        return byte >> ((offset & 1) << 2).to(U8) & 15

    def _tma(self, place: Load, dtype: DType) -> _TmaAccess | None:
        """None unless the schedule and the layout allow it."""
        e, address = self.e, _address(place, dtype)
        if not e.schedule.tma or len(self.blocks) != 2 or not place.is_regular:
            return None
        if not all(self._keeps_to_one_axis(b) and not (b.ends_early and b.has_tail) for b in self.blocks):
            return None
        is_transposed = place.stride(self.blocks[1].axes[-1]) != 1
        blocks = self.blocks[::-1] if is_transposed else self.blocks
        inner_axes = [block.axes[-1] for block in blocks]
        corner = {axis: self.indices[axis] for axis, _, _ in place.terms if axis not in inner_axes}
        for block in blocks:
            corner[block.axes[-1]] = unravel(block.start, [self.sizes[axis] for axis in block.axes])[-1]
        *outer, inner = strides = tuple(map(place.stride, corner))
        block_shape = (*[1] * (len(corner) - 2), *(block.width for block in blocks))
        if (
            inner != 1
            or len(corner) > _TMA_MAX_RANK
            or not e.facts.is_aligned(address)
            or not all(_is_positive(stride) and e.facts.keeps_alignment(stride, dtype) for stride in outer)
            or any(divisor > 1 for _, divisor, _ in place.terms)
            or any(len(own) > 1 for own, _ in self.masks)
            or any(index.shape for index in corner.values())
            or max(block_shape) > _TMA_MAX_BLOCK
            or block_shape[-1] * dtype.bits < 8 * ALIGNMENT
        ):
            return None
        descriptor = e.descriptor(Descriptor(address, tuple(self.sizes[axis] for axis in corner), strides, block_shape))
        offsets = ", ".join(f"tl.cast({index}, tl.int32)" for index in corner.values())
        return _TmaAccess(descriptor, f"[{offsets}]", block_shape, is_transposed)


def overwrites(kernel: Kernel) -> bool:
    """Whether it writes a buffer that it reads, so that its stores must wait for all of a program's loads."""
    return not kernel.reads().isdisjoint(kernel.writes())


def _is_positive(stride: Dim) -> bool:
    return min(stride.terms.values() if isinstance(stride, Symbolic) else [stride]) > 0


def _address(place: Load, dtype: DType) -> Address:
    return Address(place.buffer, place.offset * (dtype.bits // 8), dtype)

"""Shape, type and layout, without data."""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.core.dims import (
    Dim,
    Shape,
    Sizes,
    Symbol,
    Symbolic,
    ceil_div,
    evaluate,
    is_integer,
    is_static,
    product,
    variable,
)
from tilewright.core.dtypes import DType, as_dtype
from tilewright.core.errors import InvalidArgument, invalid
from tilewright.core.tags import Blocks, Order, format_tag, parse_tag

MAX_RANK = 12
MAX_ELEMENTS = 1 << 56  # so that no byte offset overflows


@dataclass(frozen=True, init=False, repr=False)
class Desc:
    """A shape, a type and a layout, without data. It is hashable.

    Args:
        shape: up to 12 sizes. A string names a run-time dimension, whose size each call of a `Program` brings.
        dtype: a name such as "f32" or "float32", or NumPy's or torch's type. Short names count bits: "u8" is one byte.
        layout: a format tag of oneDNN's, such as "nhwc" or "aBcd16b", or "any" to let `tw.compile` choose.
        strides: in elements, in place of `layout`. With neither, the layout is row-major.
    """

    shape: Shape
    dtype: DType
    strides: Shape  # between an axis's outermost blocks; for "any", row-major
    blocks: Blocks
    is_any: bool

    def __init__(
        self,
        shape: Sequence[Dim | str],
        dtype: object,
        layout: str | None = None,
        *,
        strides: Sequence[Dim] | None = None,
    ) -> None:
        sizes, blocks = _read_shape(shape), Blocks()
        order = tuple(range(len(sizes)))
        if not isinstance(layout, str | None):
            raise invalid("Desc: layout", 'a format tag or "any"', layout)
        if strides is not None:
            if layout is not None:
                raise invalid("Desc: strides", "a layout or strides, not both", strides)
            if not isinstance(strides, Sequence) or len(strides) != len(sizes) or not all(map(_is_dim, strides)):
                raise invalid("Desc: strides", f"{len(sizes)} integers, one per axis", strides)
            steps = tuple(s if isinstance(s, Symbolic) else operator.index(s) for s in strides)
        else:
            if layout not in (None, "any"):
                order, blocks = parse_tag(str(layout), len(sizes))
            steps = _dense_strides(sizes, order, blocks)
        vars(self).update(vars(Desc.of(sizes, as_dtype(dtype, "Desc: dtype"), steps, blocks)), is_any=layout == "any")
        if self.is_static and max(evaluate(self.span), evaluate(product(sizes))) > MAX_ELEMENTS:
            raise invalid("Desc: shape", "at most 2**56 elements", shape)

    @staticmethod
    def of(shape: Shape, dtype: DType, strides: Shape, blocks: Blocks = ()) -> "Desc":
        """Returns the Desc of `shape`, `dtype`, `strides` and `blocks` as its attributes hold them, with no checks."""
        desc = object.__new__(Desc)
        vars(desc).update(shape=shape, dtype=dtype, strides=strides, blocks=blocks, is_any=False)
        return desc

    @staticmethod
    def dense(shape: Shape, dtype: DType, order: Sequence[int] | None = None, blocks: Blocks = ()) -> "Desc":
        return Desc.of(shape, dtype, _dense_strides(shape, order or range(len(shape)), blocks), blocks)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_static(self) -> bool:
        return is_static(*self.shape, *self.strides)

    @property
    def is_array(self) -> bool:
        """Whether a NumPy array can hold it."""
        return not self.blocks and self.dtype.bits >= 8

    @property
    def order(self) -> Order:
        """The axes from outermost to innermost. A broadcast axis keeps its logical place."""
        if nesting := self._nesting():
            return nesting
        steps = [abs(evaluate(stride)) for stride in self.strides]
        moving = [axis for axis, step in enumerate(steps) if step]
        ranked = iter(sorted(moving, key=lambda axis: (-steps[axis], self._outer_size(axis) == 1)))
        return tuple(next(ranked) if step else axis for axis, step in enumerate(steps))

    @property
    def is_dense(self) -> bool:
        return self.same_layout(Desc.dense(self.shape, self.dtype, self.order, self.blocks))

    @property
    def overlaps_itself(self) -> bool:
        """Whether two elements may share a place: some stride does not clear the axes inside it."""
        if self._nesting():
            return False
        reach = 0
        for stride, size in sorted((abs(evaluate(stride)), evaluate(size)) for _, _, size, stride in self.digits()):
            if size > 1 and stride <= reach:
                return 0 not in self.shape
            reach += stride * max(size - 1, 0)
        return False

    @property
    def has_negative_stride(self) -> bool:
        return not self._nesting() and any(evaluate(stride) < 0 for stride in self.strides)

    @property
    def layout(self) -> str | None:
        """The format tag, or None where only strides can say it."""
        return "any" if self.is_any else format_tag(self.order, self.blocks) if self.is_dense else None

    @property
    def padded_shape(self) -> Shape:
        return tuple(self._outer_size(axis) * block_size(self.blocks, axis) for axis in range(self.ndim))

    @property
    def span(self) -> Dim:
        """Elements from the first in memory to the last, padding included."""
        if 0 in self.shape:
            return 0
        total: Dim = 1
        for _, _, size, stride in self.digits():
            total += (size - 1) * (abs(stride) if isinstance(stride, int) else stride)
        return total

    @property
    def nbytes(self) -> Any:
        """The bytes from the first element in memory to the last, padding included."""
        return ceil_div(self.span * self.dtype.bits, 8)

    def digits(self) -> Iterator[tuple[int, int, Dim, Dim]]:
        """(axis, unit, size, stride) for each part of each axis: the offset adds `index // unit % size * stride`."""
        for axis, stride in enumerate(self.strides):
            yield axis, block_size(self.blocks, axis), self._outer_size(axis), stride
        for place, (axis, size) in enumerate(self.blocks, 1):
            inner = self.blocks[place:]
            yield axis, block_size(inner, axis), size, math.prod(size for _, size in inner)

    def same_layout(self, other: "Desc") -> bool:
        """For equal shapes: whether every element lies at the same offset in both."""
        pairs = zip(self.digits(), other.digits())
        return self.blocks == other.blocks and (0 in self.shape or all(a == b or a[2] == 1 for a, b in pairs))

    def permuted(self, axes: Sequence[int]) -> "Desc":
        shape, strides = (tuple(dims[axis] for axis in axes) for dims in (self.shape, self.strides))
        if self.is_any:
            return Desc(shape, self.dtype, "any")
        return Desc.of(shape, self.dtype, strides, tuple((axes.index(axis), size) for axis, size in self.blocks))

    def retyped(self, dtype: DType) -> "Desc":
        return Desc.of(self.shape, dtype, self.strides, self.blocks)

    def at(self, sizes: Sizes) -> "Desc":
        """With values for the run-time dimensions."""
        shape, strides = (tuple(evaluate(dim, sizes) for dim in dims) for dims in (self.shape, self.strides))
        return Desc.of(shape, self.dtype, strides, self.blocks)

    def _nesting(self) -> Order | None:
        """The order of a dense layout with run-time strides. Size hints mislead: `n - 200` comes out negative."""
        if is_static(*self.strides):
            return None
        order: Order = ()
        stride: Dim = math.prod(size for _, size in self.blocks)
        while len(order) < self.ndim:
            fitting = [axis for axis, step in enumerate(self.strides) if step == stride and axis not in order]
            if not fitting:
                return None
            order = (max(fitting, key=lambda axis: (self._outer_size(axis) == 1, axis)), *order)
            stride = stride * self._outer_size(order[0])
        return order

    def _outer_size(self, axis: int) -> Dim:
        size: Dim = ceil_div(self.shape[axis], block_size(self.blocks, axis)) if self.blocks else self.shape[axis]
        return size

    def __repr__(self) -> str:
        layout = self.layout
        return f"Desc({self.shape}, {self.dtype!r}, {f'strides={self.strides}' if layout is None else repr(layout)})"


def block_size(blocks: Blocks, axis: int) -> int:
    return math.prod(size for blocked, size in blocks if blocked == axis) if blocks else 1


def read_permutation(axes: Sequence[Any], rank: int) -> Order:
    """The arguments of a `transpose` method, as NumPy reads them."""
    if len(axes) == 1 and (isinstance(axes[0], Sequence | None) or getattr(axes[0], "ndim", 0) == 1):
        axes = () if axes[0] is None else tuple(axes[0])
    if not axes:
        return tuple(reversed(range(rank)))
    order = tuple(int(axis) % rank for axis in axes if is_integer(axis) and -rank <= axis < rank)
    if len(axes) != rank or sorted(order) != list(range(rank)):
        raise invalid("transpose: axes", f"a permutation of {rank} axes", axes)
    return order


def transposed(operand: Any, order: Order) -> Any:
    """Permutes the axes of a Desc or any kind of array. Torch's `transpose` only swaps two axes."""
    if isinstance(operand, Desc):
        return operand.permuted(order)
    return getattr(operand, "permute", operand.transpose)(order)


def _is_dim(value: object) -> bool:
    return isinstance(value, Symbolic) or is_integer(value)


def _read_shape(shape: Any) -> Shape:
    if isinstance(shape, str) or not isinstance(shape, Sequence):
        raise invalid("Desc: shape", "a tuple of sizes", shape)
    if len(shape) > MAX_RANK:
        raise InvalidArgument(f"Desc: shape: expected at most {MAX_RANK} axes, got {len(shape)}")
    sizes = tuple(variable(Symbol(s)) if isinstance(s, str) else int(s) if is_integer(s) else s for s in shape)
    if not all(_is_dim(size) and not (isinstance(size, int) and size < 0) for size in sizes):
        raise invalid("Desc: shape", "sizes of zero or more, or names of run-time dimensions", shape)
    return sizes


def _dense_strides(shape: Shape, order: Sequence[int], blocks: Blocks) -> Shape:
    strides: dict[int, Dim] = {}
    stride: Dim = math.prod(size for _, size in blocks)
    for axis in reversed(order):
        strides[axis] = stride
        if shape[axis] != 0:
            stride = stride * ceil_div(shape[axis], block_size(blocks, axis))
    return tuple(strides[axis] for axis in range(len(shape)))

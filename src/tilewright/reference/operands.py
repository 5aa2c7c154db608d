"""The arrays of a run, as one node sees them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.core.arrays import Array
from tilewright.core.dims import Dim, Sizes, evaluate
from tilewright.core.dtypes import F32, F64, DType
from tilewright.primitives.base.graph import Node, Operand, Value
from tilewright.primitives.movement.indexing import Span
from tilewright.reference.numbers import spread


@dataclass
class Operands:
    node: Node
    arrays: dict[Value, Array]
    sizes: Sizes

    def size(self, dim: Dim) -> int:
        return evaluate(dim, self.sizes)

    def index(self, entries: tuple[Span | Dim | None, ...]) -> tuple[Any, ...]:
        """A slice's, for NumPy."""

        def entry(given: Span | Dim | None) -> slice | int | None:
            if not isinstance(given, Span):
                return None if given is None else self.size(given)
            start, length = self.size(given.start), self.size(given.length)
            stop = start + length * given.step
            return slice(start, stop if stop >= 0 else None, given.step) if length else slice(0)

        return *map(entry, entries), ...  # the ellipsis keeps one element a view

    @property
    def shape(self) -> tuple[int, ...]:
        """The result's."""
        return tuple(map(self.size, self.node.result.shape))

    @property
    def real(self) -> DType:
        """The type that a Python float stands for, since it never widens an array."""
        return F64 if self.node.has_f64 else F32

    def __call__(self, operand: Operand) -> Array:
        """What the operand stands for, in float64, or in int64 if it is plain integers."""
        if isinstance(operand, Value):
            stored, wide = self.arrays[operand], np.float64 if operand.dtype.is_float else np.int64
            is_number = operand.is_weak and operand.dtype.is_float and not self.node.result.is_weak
            return (stored.astype(self.real.numpy) if is_number else stored).astype(wide)
        values = self(operand.values)
        scale, zero_point = self.parameters(operand.scale, operand.zero_point, values.shape, operand.group)
        return np.asarray((values - zero_point) * scale)

    def plus(self, bias: Operand | None, sums: Array, trailing: int = 0) -> Array:
        """`trailing` axes of the sums follow the bias's."""
        return sums if bias is None else sums + self(bias)[..., *[None] * trailing]

    def parameters(
        self, scale: Value, zero_point: Value | None, shape: tuple[int, ...], group: tuple[int, ...] | None
    ) -> tuple[Array, Any]:
        """A scale and a zero point that broadcast to `shape`."""
        shift = 0 if zero_point is None else spread(self(zero_point), shape, group)
        return spread(self(scale), shape, group).astype(np.float64), shift

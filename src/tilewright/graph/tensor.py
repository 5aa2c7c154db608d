"""Logical tensors: the edges of a graph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright.core.desc import MAX_RANK, Desc
from tilewright.core.dims import Shape, is_integer
from tilewright.core.dtypes import DType, as_dtype
from tilewright.core.errors import InvalidArgument, invalid

UNKNOWN = -(1 << 63)  # as oneDNN writes it
PROPERTIES = ("undef", "variable", "constant", "host_scalar")
Sizes = tuple[int | None, ...]


@dataclass(frozen=True, init=False, repr=False)
class LogicalTensor:
    """An edge of a graph.

    Args:
        id: An integer. Tensors with equal ids are the same edge.
        dtype, shape: The element type and the sizes. None stands for an unknown type, rank or size.
        layout, strides: A format tag or "any", or else strides in elements. Without either it is row-major.
        property: "variable", "constant" (what derives from it is computed once) or "host_scalar" (a Python number).
    """

    id: int
    dtype: DType | None
    shape: Sizes | None
    layout: str | None
    strides: tuple[int, ...] | None
    property: str

    def __init__(
        self,
        id: int,
        dtype: object,
        shape: Sequence[int | None] | None = None,
        layout: str | None = None,
        *,
        strides: Sequence[int | None] | None = None,
        property: str = "variable",
    ) -> None:
        where = f"tensor {read_id(id, 'LogicalTensor: id')}"
        sizes, steps = _read_sizes(shape, f"{where}: shape"), _read_sizes(strides, f"{where}: strides")
        if not isinstance(layout, str | None):
            raise invalid(f"{where}: layout", 'a format tag or "any"', layout)
        if not isinstance(property, str) or property not in PROPERTIES:
            raise invalid(f"{where}: property", f"one of {', '.join(PROPERTIES)}", property)
        if property == "host_scalar" and sizes not in (None, (), (1,)):
            raise invalid(f"{where}: shape", "no axes, for a host scalar", shape)
        is_known = sizes is not None and None not in sizes
        vars(self).update(
            id=int(id),
            dtype=None if dtype is None or str(dtype) == "undef" else as_dtype(dtype, f"{where}: dtype"),
            shape=sizes,
            layout=None if layout in ("strided", "undef") else layout,
            strides=steps if is_known and steps and None not in steps else None,
            property=property,
        )
        if sizes is not None:
            self.desc(tuple(size or 0 for size in sizes), self.dtype or "f32")

    def desc(self, shape: Sequence[Any], dtype: object) -> Desc:
        """Returns a `tw.Desc` of this `shape` and `dtype`, in the tensor's layout."""
        try:
            return Desc(shape, dtype, self.layout, strides=self.strides)
        except InvalidArgument as error:
            raise InvalidArgument(f"tensor {self.id}: {str(error).removeprefix('Desc: ')}") from None

    def admits(self, shape: Sizes | Shape | None) -> bool:
        """Returns whether `shape` agrees with the tensor's own, as far as both are known."""
        if self.shape is None or shape is None:
            return True
        pairs = zip(self.shape, shape)
        return len(self.shape) == len(shape) and all(a == b for a, b in pairs if a is not None and isinstance(b, int))

    def merged(self, other: "LogicalTensor") -> "LogicalTensor | None":
        """Returns the tensor with what `other`, another mention of it, adds; or None if the two disagree."""
        if other == self:
            return self
        if not self.admits(other.shape) or len({self.dtype, other.dtype} - {None}) > 1:
            return None
        shape = other.shape if self.shape is None else self.shape
        if shape and other.shape:
            shape = tuple(b if a is None else a for a, b in zip(shape, other.shape))
        placed = self if self.layout or self.strides else other
        stated = other if self.property in ("undef", "variable") and other.property != "undef" else self
        return replace(placed, dtype=self.dtype or other.dtype, shape=shape, property=stated.property)

    def __repr__(self) -> str:
        parts = [repr(part) for part in (self.id, self.dtype, self.shape, *filter(None, [self.layout]))]
        parts += [f"strides={self.strides}"] * bool(self.strides)
        parts += [f"property={self.property!r}"] * (self.property != "variable")
        return f"LogicalTensor({', '.join(parts)})"


def read_id(value: Any, where: str) -> int:
    if not is_integer(value) or not 0 <= value < 1 << 64:
        raise invalid(where, "an integer from 0 to 2**64 - 1", value)
    return int(value)


def _read_sizes(sizes: Any, where: str) -> Sizes | None:
    if sizes is None:
        return None
    if not isinstance(sizes, tuple | list) or len(sizes) > MAX_RANK:
        raise invalid(where, f"a list for at most {MAX_RANK} axes", sizes)
    if not all(size is None or (is_integer(size) and (-1 <= size < 1 << 63 or size == UNKNOWN)) for size in sizes):
        raise invalid(where, "integers of zero or more, and None or -1 where one is unknown", sizes)
    return tuple(None if size is None or size < 0 else int(size) for size in sizes)

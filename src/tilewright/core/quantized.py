"""Values with a scale and a zero point."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tilewright.core.clamps import unclamped
from tilewright.core.desc import read_permutation, transposed
from tilewright.core.dims import Dim, Shape, ceil_div, is_integer, is_static
from tilewright.core.errors import InvalidArgument, invalid, invalid_kind
from tilewright.core.tree import Composite


@dataclass(frozen=True, eq=False)
class Quantized(Composite):
    """Stands for `(values - zero_point) * scale` wherever an array is read. `tw.quantize` makes one from floats.

    Args:
        values: an array or a `tw.Memory`.
        scale, zero_point: numbers, or arrays of the values' rank. Each size is 1, the values' own or a divisor of it.
        group: the shape that shares one scale, with -1 for a whole axis. It lets an axis's last group be short.
    """

    values: Any
    scale: Any
    zero_point: Any = None
    _: KW_ONLY
    group: tuple[int, ...] | None = None

    parts = ("values", "scale", "zero_point")
    optional = ("zero_point",)

    def __post_init__(self) -> None:
        if not hasattr(self.values, "shape") or isinstance(self.values, Quantized):
            raise invalid_kind("Quantized: values", "an array", self.values)
        if not is_static(*self.shape):
            self._fit_slices()
        object.__setattr__(self, "group", read_group(self.group, len(self.shape), "Quantized: group"))
        self.sharing(self.scale, "Quantized: scale")
        self.check_zero_point(self.zero_point, "Quantized: zero_point")

    @property
    def shape(self) -> Shape:
        return tuple(self.values.shape)

    def sharing(self, part: Any, where: str = "Quantized") -> tuple[int, ...]:
        """For each axis, how many neighbouring values share an element of `part`; 0 where all do."""
        if not isinstance(part, int | float) and not hasattr(part, "shape"):
            raise invalid_kind(where, "a number or an array", part)
        shape = tuple(getattr(part, "shape", ())) or (1,) * len(self.shape)
        groups = self.group or (None,) * len(self.shape)
        shared = tuple(map(_sharing, self.shape, shape, groups))
        if len(shape) != len(self.shape) or -1 in shared:
            fits = "; ".join(map(_fitting, self.shape, groups))
            raise InvalidArgument(
                f"{where}: expected a scalar or a shape that fits values of shape {self.shape}, "
                f"which is ({fits}), got {shape}"
            )
        return shared

    def check_zero_point(self, zero_point: Any, where: str) -> None:
        if isinstance(zero_point, Quantized):
            raise invalid_kind(where, "a number or an array", zero_point)
        if zero_point is not None:
            self.sharing(zero_point, where)

    def transpose(self, *axes: Any) -> "Quantized":
        """Returns a view in which all three parts have their axes in the order `axes`, by default reversed."""
        order = read_permutation(axes, len(self.shape))

        def permute(part: Any) -> Any:
            return transposed(part, order) if getattr(part, "shape", ()) else part

        group = self.group and tuple(self.group[axis] for axis in order)
        return Quantized(permute(self.values), permute(self.scale), permute(self.zero_point), group=group)

    @property
    def T(self) -> "Quantized":
        return self.transpose()

    def _fit_slices(self) -> None:
        """A known number of scales for a slice such as `x[:4]` needs all of it, which the reshape has checked."""
        shape = self.shape
        for counts in (getattr(part, "shape", ()) for part in (self.scale, self.zero_point)):
            if len(counts) == len(shape):
                shape = tuple(unclamped(size) if is_static(n) and n != 1 else size for size, n in zip(shape, counts))
        if shape != self.shape:
            object.__setattr__(self, "values", self.values.reshape(shape))


def read_group(group: Any, rank: int, where: str) -> tuple[int, ...] | None:
    if group is None:
        return None
    fits = isinstance(group, Sequence) and len(group) == rank
    if not fits or not all(is_integer(size) and (size > 0 or size == -1) for size in group):
        raise invalid(where, f"{rank} sizes, each positive or -1 for the whole axis", group)
    return tuple(map(int, group))


def _sharing(size: Dim, count: Dim, group: int | None) -> int:
    """-1 where `count` elements cannot serve `size` values."""
    if count == 1:
        return 0
    if count == size:
        return 1
    if group is not None:
        return group if group > 0 and count == ceil_div(size, group) else -1
    quotient = size // count if count != 0 else 0
    return max(quotient, 1) if isinstance(quotient, int) and quotient * count == size else -1


def _fitting(size: Dim, group: int | None) -> str:
    if group is None:
        return "1" if size == 1 else f"1, {size} or a divisor of it" if isinstance(size, int) else f"1 or {size}"
    return " or ".join(map(str, dict.fromkeys([1, ceil_div(size, group) if group > 0 else 1, size])))

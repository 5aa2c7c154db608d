"""Tensors as a problem declares them, and the data that fills them.

The data is small integers and powers of two wherever it can be. Sums and scalings are then exact in f32 in any order,
so a kernel must match the reference bit for bit.
"""

import math
import re
import string
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import tilewright as tw
from tilewright.bench.values import Shape

Array = NDArray[Any]
Fill = Callable[[np.random.Generator, Shape], Array]

_PERIOD = 1_048_573  # of data that repeats, to be quick to make; a prime, so that rows differ


def is_integer(dtype: str) -> bool:
    return dtype[0] in "su"


@cache
def limits(dtype: str) -> Any:
    """The type's `iinfo` or `finfo`."""
    info: Callable[[Any], Any] = ml_dtypes.iinfo if is_integer(dtype) else ml_dtypes.finfo
    return info(tw.Desc((2,), dtype).dtype.numpy)


def uniform(low: float, high: float, step: float = 1, density: float = 1) -> Fill:
    """Multiples of `step` from `low` to `high`, all but `density` of them replaced by zero."""

    def fill(rng: np.random.Generator, shape: Shape) -> Array:
        values = rng.integers(round(low / step), round(high / step) + 1, shape) * step
        return values if density >= 1 else values * (rng.random(shape) < density)

    return fill


def small(dtype: str, reach: int, step: float = 1, density: float = 1) -> Fill:
    """Values within `reach` of zero; for an unsigned type, as wide a range above it."""
    low = 0 if dtype.startswith("u") else -reach
    return uniform(low, low + 2 * reach, 1 if is_integer(dtype) else step, density)


def among(*choices: float) -> Fill:
    return lambda rng, shape: rng.choice(choices, shape)


def expand_tag(tag: str, rank: int) -> str:
    """Spells out a meta tag's `x` and drops its letters beyond `rank`: in 4D, `aBx16b` is `aBcd16b`."""
    if tag == "x":
        return "a"
    if "x" not in tag:
        return tag
    letters = string.ascii_lowercase[:rank]
    highest = max(re.findall("[a-w]", tag + "b"))
    tag = tag.replace("x", "".join(letter for letter in letters if letter > highest))
    return "".join(part for part in re.findall("[0-9]*[a-zA-Z]", tag) if part[-1].lower() in letters)


@dataclass(frozen=True)
class Tensor:
    shape: Shape
    dtype: str
    tag: str = "abx"
    fill: Fill | None = None
    strides: Shape | None = None
    hidden: Mapping[int, str] = field(default_factory=dict)  # the names of the axes that are sized at run time
    stored: Shape | None = None  # the shape that the tag refers to, where oneDNN's is not ours
    swapped: int | None = None  # an axis of `stored` that we have after the next one
    shares: int = 1  # how many along the first axis have one scale
    host: bool = False  # passed as a Python number
    encoding: str = ""  # "csr" or "coo"
    density: float = 1  # the share of the values that are stored, or that may differ from zero
    repeats: bool = False  # whether `fill` ignores the shape, so that a long tensor may repeat a part

    @property
    def any_layout(self) -> bool:
        """Whether the layout is the library's to choose. Run-time dimensions leave it row-major."""
        return self.tag in ("any", "undef") and not self.strides and not self.hidden

    @property
    def nbytes(self) -> int:
        """Of its values, without padding or indices."""
        bits: int = limits(self.dtype).bits
        return math.ceil(math.prod(self.shape) * (self.density if self.encoding else 1) * bits / 8)

    def desc(self, *, symbolic: bool = False) -> tw.Desc:
        shape = self.stored or self.shape
        sizes = tuple(self.hidden.get(axis, size) for axis, size in enumerate(shape)) if symbolic else shape
        if self.strides:
            if self.tag not in ("any", "abx"):
                raise tw.InvalidArgument(f"a tensor takes strides or a tag, got both {self.strides} and {self.tag}")
            desc = tw.Desc(shape, self.dtype, strides=self.strides)
            if not symbolic or self.hidden.keys() <= set(desc.order[:1]):
                return tw.Desc(sizes, self.dtype, strides=self.strides)
            # Strides outside a run-time dimension are read at the call.
            return tw.Desc(sizes, self.dtype, "".join(string.ascii_lowercase[axis] for axis in desc.order))
        if self.tag in ("any", "undef"):
            return tw.Desc(sizes, self.dtype, "any" if self.any_layout else None)
        return tw.Desc(sizes, self.dtype, expand_tag(self.tag, len(shape)))

    def load(self, stored: Any) -> Any:
        """From oneDNN's shape to ours."""
        return stored.transpose(self._order).reshape(self.shape) if self.stored else stored

    def store(self, values: Any) -> Any:
        """From our shape to oneDNN's."""
        return values.reshape([self.stored[n] for n in self._order]).transpose(self._order) if self.stored else values

    @property
    def _order(self) -> list[int]:
        order = list(range(len(self.stored or ())))
        if self.swapped is not None:
            order.insert(self.swapped, order.pop(self.swapped + 1))
        return order

    def along(self, mask: int, groups: Shape = ()) -> tuple[Shape, dict[int, str]]:
        """The shape and the run-time axes of a tensor that varies along `mask`, in `groups` over the last axes."""
        blocks = ((1,) * len(self.shape) + groups)[-len(self.shape) :]
        blocks = blocks[0] * self.shares, *blocks[1:]
        shape = tuple(size // blocks[axis] if mask >> axis & 1 else 1 for axis, size in enumerate(self.shape))
        return shape, {axis: name for axis, name in self.hidden.items() if mask >> axis & 1}

    def values(self, rng: np.random.Generator) -> Any:
        """Row-major or sparse data in the tensor's own type."""
        shape = self.stored or self.shape
        if self.encoding:
            return self._sparse(rng)
        if self.density < 1:
            values, places = np.zeros(shape, limits(self.dtype).dtype), self._places(rng)
            values.flat[places] = self._draw(rng, places.shape)
            return values
        if self.repeats and math.prod(shape) > _PERIOD:
            return np.resize(self._draw(rng, (_PERIOD,)), shape)
        return self._draw(rng, shape)

    def _sparse(self, rng: np.random.Generator) -> Any:
        try:
            from scipy.sparse import coo_array
        except ImportError:
            raise tw.Unsupported("sparse operands need SciPy: pip install scipy") from None
        places = self._places(rng)
        coordinates = tuple(axis.astype(np.int32) for axis in np.unravel_index(places, self.shape))
        array = coo_array((np.ones(len(places), bool), coordinates), self.shape).asformat(self.encoding)
        array.data = self._draw(rng, places.shape)  # SciPy's constructors refuse 16-bit floats
        return array

    def _places(self, rng: np.random.Generator) -> Array:
        size = math.prod(self.shape)
        return np.sort(rng.choice(size, round(size * self.density), replace=False, shuffle=False))

    def _draw(self, rng: np.random.Generator, shape: Shape) -> Array:
        info, values = limits(self.dtype), (self.fill or small(self.dtype, 8))(rng, shape)
        if self.dtype == "s64":  # a seed, whose low bits f64 would lose
            return np.asarray(values, np.int64)
        return np.clip(values.astype(np.float64), float(info.min), float(info.max)).astype(info.dtype)

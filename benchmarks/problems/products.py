"""Matrix products and convolutions, in terms that favour neither side."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from benchmarks.problems.tensors import PERIOD, Data, Shape, Tensor

ROTATION = 256 << 20  # bytes of weights that no cache holds


class Operands(NamedTuple):
    """`dst` brings the result's scale and zero point; each side writes to a buffer of its own."""

    src: Data
    weights: Data
    bias: Data | None
    dst: Data
    addend: Data | None = None


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A sum of products. `packed` weights are known beforehand; others arrive row-major with each call."""

    name: str
    src: Tensor
    weights: Tensor
    dst: Tensor
    bias: Tensor | None = None
    addend: Tensor | None = None  # a residual, added before `post`
    post: tuple[str, ...] = ()
    keeps_layouts: bool = False  # the peer too reads and writes the images as they are given
    packed: bool = True
    rotates: bool = False  # each call takes the next of many copies of the weights, so that they come from memory
    is_uniform: bool = False  # 8-bit weights take all values equally often, as trained ones do not

    channel_axis = -1  # of the weights: that of the result's channels

    @property
    def copies(self) -> int:
        return math.ceil(ROTATION / self.weights.nbytes) if self.rotates else 1

    @property
    def arithmetic(self) -> str:
        """The type whose multiply-add peak limits it."""
        return self.src.dtype if self.src.dtype in ("f64", "bf16", "u8") else "f32"

    @property
    def k(self) -> int:
        """The GEMM's K: how many products make one result."""
        raise NotImplementedError

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.dst.shape) * self.k

    @property
    def nbytes(self) -> int:
        """The least that must be read and written."""
        return self.src.nbytes + self.weights.nbytes + self.dst.nbytes + (self.addend.nbytes if self.addend else 0)

    @property
    def tolerance(self) -> float:
        """How far two right results may differ, relative to the largest: the order of the sum, and one rounding."""
        order = 1e-12 if self.arithmetic == "f64" else 1e-4
        return order + (0 if self.dst.is_integer else float(self.dst.limits.eps))

    def operands(self) -> Operands:
        """The same data at every call, scaled so that results are of order 1."""
        rng = np.random.default_rng(0)
        src, weights = self.src.random(rng), self.weights.random(rng, self.k**-0.5)
        if self.weights.dtype == "s8" and not self.is_uniform:
            weights.values[...] = _bell_shaped(rng, self.weights.shape, self.channel_axis)
        bias, dst = self.bias and self.bias.random(rng, 0.25), self.dst.blank(rng, 2)
        return Operands(src, weights, bias, dst, self.addend and self.addend.random(rng))


def _bell_shaped(rng: np.random.Generator, shape: Shape, axis: int) -> np.ndarray:
    """As training leaves weights, with each channel scaled so that its largest is 127."""
    values = np.resize(rng.standard_normal(min(math.prod(shape), PERIOD), np.float32), shape)
    others = tuple(np.delete(range(len(shape)), axis))
    values *= 127 / np.maximum(values.max(others, keepdims=True), -values.min(others, keepdims=True))
    return np.rint(values, values)


@dataclass(frozen=True, kw_only=True)
class Matmul(Problem):
    @property
    def k(self) -> int:
        return self.src.shape[-1]


@dataclass(frozen=True, kw_only=True)
class Sparse(Matmul):
    """The source is CSR, and only its stored values count as work."""

    density: float

    @property
    def flops(self) -> int:
        return int(super().flops * self.density)

    @property
    def nbytes(self) -> int:
        # An index goes with each stored value.
        return super().nbytes - int(self.src.nbytes * (1 - 2 * self.density))


@dataclass(frozen=True, kw_only=True)
class Conv(Problem):
    stride: int = 1
    padding: int = 0
    groups: int = 1

    channel_axis = 0

    @property
    def k(self) -> int:
        return math.prod(self.weights.shape[1:])

    @property
    def nbytes(self) -> int:
        # A stride longer than the filter skips part of the source.
        read = math.prod(min(1, size / self.stride) for size in self.weights.shape[2:])
        return super().nbytes - int(self.src.nbytes * (1 - read))


@dataclass(frozen=True, kw_only=True)
class Deconv(Conv):
    """In one group, with a filter whose sides are multiples of the stride."""

    channel_axis = 1

    @property
    def k(self) -> int:
        return self.weights.shape[0] * math.prod(size // self.stride for size in self.weights.shape[2:])

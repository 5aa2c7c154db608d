"""The operands of a problem: how they are described, and the data that both sides get."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np

Shape = tuple[int, ...]

DTYPES = {
    "f64": np.float64,
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f8_e5m2": ml_dtypes.float8_e5m2,
    "f8_e4m3": ml_dtypes.float8_e4m3fn,
    "f4_e2m1": ml_dtypes.float4_e2m1fn,
    "e8m0": ml_dtypes.float8_e8m0fnu,
    "s64": np.int64,
    "s32": np.int32,
    "s8": np.int8,
    "u8": np.uint8,
    "s4": ml_dtypes.int4,
    "u4": ml_dtypes.uint4,
}
ALIGNMENT = 64
PERIOD = 131071  # random data repeats, to be quick to make; a prime, so that no two rows or columns are alike


def aligned(shape: Shape, dtype: np.typing.DTypeLike, channels_last: bool = False) -> np.ndarray:
    """Zeros that start on a cache line."""
    if channels_last:
        return np.moveaxis(aligned((shape[0], *shape[2:], shape[1]), dtype), -1, 1)
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(nbytes + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + nbytes].view(dtype).reshape(shape)


class Data(NamedTuple):
    """Stands for `(values - zero_point) * scale`."""

    values: np.ndarray
    scale: np.ndarray | None = None
    zero_point: np.ndarray | None = None

    def real(self) -> np.ndarray:
        """What it stands for, in f32."""
        real = aligned(self.values.shape, np.float32)
        real[...] = self.values
        for apply, part in (np.subtract, self.zero_point), (np.multiply, self.scale):
            if part is not None:
                groups = real.reshape([n for full, size in zip(real.shape, part.shape) for n in (size, full // size)])
                apply(groups, part.astype(np.float32).reshape([n for size in part.shape for n in (size, 1)]), groups)
        return real


@dataclass(frozen=True)
class Tensor:
    """`scale` and `zero_point` are shapes, as in `tw.Quantized`: each size is 1, the full size or a divisor of it."""

    shape: Shape
    dtype: str = "f32"
    channels_last: bool = False
    scale: Shape | None = None
    zero_point: Shape | None = None
    zero_point_dtype: str = "s32"

    @property
    def is_integer(self) -> bool:
        return self.dtype[0] in "su"

    @property
    def limits(self) -> ml_dtypes.iinfo | ml_dtypes.finfo:
        return (ml_dtypes.iinfo if self.is_integer else ml_dtypes.finfo)(DTYPES[self.dtype])

    @property
    def nbytes(self) -> int:
        parts = (self.scale, "f32"), (self.zero_point, self.zero_point_dtype)
        parameters = sum(Tensor(shape, dtype).nbytes for shape, dtype in parts if shape)
        return math.prod(self.shape) * self.limits.bits // 8 + parameters

    def zeros(self) -> np.ndarray:
        return aligned(self.shape, DTYPES[self.dtype], self.channels_last)

    def blank(self, rng: np.random.Generator, magnitude: float) -> Data:
        """Zeros, with random scales and zero points under which the type's range stands for about ±`magnitude`."""
        scale = zero_point = None
        low, high = float(self.limits.min), float(self.limits.max)
        if self.scale:
            scale = (rng.uniform(1, 2, self.scale) * magnitude / (high - low)).astype(np.float32)
        if self.zero_point:
            zero_point = (rng.integers(-2, 3, self.zero_point) + (low + high) // 2).astype(
                DTYPES[self.zero_point_dtype]
            )
        return Data(self.zeros(), scale, zero_point)

    def random(self, rng: np.random.Generator, magnitude: float = 1) -> Data:
        """Uniform values: over the type's whole range if it is integer or scaled, else within ±`magnitude`."""
        data = self.blank(rng, magnitude)
        whole_range = self.is_integer or self.scale
        low, high = (float(self.limits.min), float(self.limits.max)) if whole_range else (-magnitude, magnitude)
        memory = data.values.ravel("K")  # a view, which fills much faster than a transposed array
        block = (rng.random(min(memory.size, PERIOD)) * (high - low) + low).astype(memory.dtype)
        for start in range(0, memory.size, PERIOD):
            memory[start : start + PERIOD] = block[: memory.size - start]
        return data

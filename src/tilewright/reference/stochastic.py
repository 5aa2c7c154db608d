"""Random numbers, and dropout and stochastic rounding with them."""

import math
from contextvars import ContextVar

import numpy as np

from tilewright.core.arrays import Array
from tilewright.core.dtypes import BOOL, E8M0, F64, DType
from tilewright.primitives.elementwise.random import Draw, RandomNormal, RandomUniform
from tilewright.reference.formulas import compute
from tilewright.reference.numbers import float_info, is_exact
from tilewright.reference.operands import Operands

run_words = ContextVar[Array]("run_words")  # what the next Draw gives


def philox(first: Array | int, second: Array | int, seed: int) -> Array:
    """Philox4x32-10 of counters given as two 64-bit halves. The last axis has the four words."""
    halves = np.stack(np.broadcast_arrays(first, second), -1).astype("<i8")
    counter, key = halves.view("<u4").astype(np.uint64), np.array([seed], "<i8").view("<u4")
    for _ in range(10):
        high, low = np.divmod(counter[..., [2, 0]] * np.array([0xCD9E8D57, 0xD2511F53], np.uint64), 1 << 32)
        counter[..., ::2], counter[..., 1::2] = high ^ counter[..., 1::2] ^ key, low
        key = key + np.array([0x9E3779B9, 0xBB67AE85], np.uint32)
    return counter


def kept(shape: tuple[int, ...], p: float, seed: int, offset: int) -> Array:
    """Dropout's mask."""
    count = math.prod(shape)
    draws = philox(offset, np.arange(0, count, 4), seed).ravel()[:count]
    return np.asarray(draws > (2**32 - 1) * p).reshape(shape)


def _fractions(op: RandomUniform | RandomNormal, read: Operands) -> Array:
    """Of 24 or 53 bits, for whole groups of four elements."""
    seed, offset, groups = read(op.random_seed).item(), read(op.offset).item(), np.arange(0, math.prod(read.shape), 4)
    high, low = (philox(offset, groups + stream, seed).ravel() for stream in (0, 2))
    bits = float_info(read.real).nmant + 1
    return np.asarray((high * 2**32 + low) // 2 ** (64 - bits) / 2.0**bits)


@compute.register
def _uniform(op: RandomUniform, read: Operands) -> Array:
    mantissa, exponent = np.frexp(np.resize(_fractions(op, read), read.shape))
    bits = float_info(read.node.result.dtype).nmant + 1
    return np.asarray(np.ldexp(np.floor(np.ldexp(mantissa, bits)), exponent - bits))


@compute.register
def _normal(op: RandomNormal, read: Operands) -> Array:
    first, second = _fractions(op, read).reshape(-1, 2).T
    points = np.sqrt(-2 * np.log1p(-first)) * np.exp(2j * np.pi * second)
    return np.resize(points.view(np.float64), read.shape)


@compute.register
def _draw(op: Draw, read: Operands) -> Array:
    run_words.set((words := run_words.get()) + np.array([0, 0, 1]))
    return words


def rounded(values: Array, dtype: DType, seed: int) -> Array:
    """To one of the two neighbours in `dtype`, wherever both are finite."""
    if dtype in (BOOL, F64) or (is_exact(values) and not dtype.is_float):
        return values
    magnitude = abs(values.astype(np.float64))
    spacing, is_inside = np.ones_like(magnitude), np.isfinite(magnitude)
    if dtype.is_float:
        info = float_info(dtype)
        spacing = 2.0 ** (np.frexp(np.maximum(magnitude, float(info.smallest_normal)))[1] - 1 - info.nmant)
        is_inside = (magnitude < float(info.max)) & ((values >= 2.0**-127) | (dtype is not E8M0))
    fraction, whole = np.modf(np.where(is_inside, magnitude / spacing, 0))
    words = philox(np.arange(values.size), 1, seed)
    noise = (words[:, 0] * 2**32 + words[:, 1]).reshape(values.shape) // 4
    goes_up = noise < (fraction * 2.0**62).astype(np.uint64)
    return np.where(is_inside, np.copysign((whole + goes_up) * spacing, values), values)

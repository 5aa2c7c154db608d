"""The least time that this machine's measured multiply-add peak and bandwidth allow."""

import functools

import tilewright as tw
from tilewright.cpu import limits
from tilewright.cpu.target import isa


def has_bf16() -> bool:
    """Whether the processor multiplies it. Elsewhere oneDNN refuses it, and torch is many times slower than in f32."""
    return any(dot.a == "bf16" for dot in isa.current().dots)


def least_time(threads: int, flops: int, arithmetic: str, nbytes: int, working_set: int) -> float:
    """`arithmetic` is the type that is multiplied. The bandwidth is measured on `working_set` bytes."""
    moving = nbytes / _bandwidth(threads, working_set)
    return max(flops / peak_flops(threads, arithmetic), moving)


@functools.cache
def peak_flops(threads: int, dtype: str = "f32") -> float:
    tw.set_num_threads(threads)
    return limits.peak_flops(dtype)


@functools.cache
def _bandwidth(threads: int, nbytes: int) -> float:
    tw.set_num_threads(threads)
    return limits.bandwidth(nbytes)

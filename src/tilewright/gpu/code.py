"""A kernel's schedule, its Triton source, and what its launch must pass."""

import math
from typing import NamedTuple, TypeAlias

from tilewright.core.dims import Dim, Shape, Symbol, Symbolic
from tilewright.core.dtypes import DType
from tilewright.kernels.formula import Buffer

ALIGNMENT = 16  # bytes that one thread loads at once


class Address(NamedTuple):
    buffer: Buffer
    offset: Dim  # in bytes
    dtype: DType


class Number(NamedTuple):
    dim: Dim


class Scalar(NamedTuple):
    """A number from the host, which never lies in the device's memory."""

    buffer: Buffer


class Descriptor(NamedTuple):
    """A tensor whose tiles the tensor memory accelerator (TMA) copies."""

    address: Address
    shape: Shape
    strides: Shape
    block_shape: tuple[int, ...]


Argument: TypeAlias = Address | Number | Scalar | Descriptor


class Facts(NamedTuple):
    """What code is specialised for. A call with other facts takes other code."""

    scalars: frozenset[Buffer] = frozenset()
    unaligned: frozenset[Buffer] = frozenset()
    aligned: frozenset[Symbol] = frozenset()  # run-time strides that are positive multiples of ALIGNMENT
    is_wide: bool = False  # whether an offset may need more than 32 bits

    def divisor_of(self, dim: Dim) -> int:
        """A number that provably divides it; 0 for 0."""
        if not isinstance(dim, Symbolic):
            return abs(dim)
        terms = dim.terms.items()
        return math.gcd(*(n * (1 if self.aligned.isdisjoint(product) else ALIGNMENT) for product, n in terms))

    def keeps_alignment(self, step: Dim, dtype: DType) -> bool:
        return self.divisor_of(step) * dtype.bits % (8 * ALIGNMENT) == 0

    def is_aligned(self, address: Address) -> bool:
        return address.buffer not in self.unaligned and self.divisor_of(address.offset) % ALIGNMENT == 0


class Schedule(NamedTuple):
    """How a kernel runs. Each program works on a tile of block_m x block_n, and its dots sum over block_k."""

    block_m: int
    block_n: int
    block_k: int = 1
    warps: int = 4
    stages: int = 1  # of loads in flight
    tma: bool = False  # whether tiles are copied through descriptors, where their layout allows
    persistent: int = 0  # how many programs share out all the tiles, if there is not one for each


class Source(NamedTuple):
    """All that the machine code depends on."""

    text: str
    types: tuple[str, ...]
    divisors: tuple[int, ...]  # of each argument
    warps: int = 1
    stages: int = 1
    asserts: bool = False  # Triton leaves assertions out unless it is told


class Code(NamedTuple):
    source: Source
    arguments: tuple[Argument, ...]
    programs: Dim

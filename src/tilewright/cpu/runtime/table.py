"""What the runtime reads and writes, as structures of 64-bit words. An exported library's C gets them from here."""

from enum import IntEnum
from typing import Any, NamedTuple

from tilewright.core.desc import Desc
from tilewright.core.dtypes import BF16, E8M0, F4_E2M1, F8_E4M3, F8_E5M2, U8, DType

_DLPACK_CODES = {"signed": 0, "unsigned": 1, "float": 2, BF16: 4, "bool": 6, F8_E4M3: 10, F8_E5M2: 12, E8M0: 14}
_DLPACK_CODES |= {F4_E2M1: 17}


class Plan(NamedTuple):
    """An image's. Its Arguments follow, and then its Sources, its literals from last to first, and its bytecode."""

    arguments: Any
    sources: Any
    literals: Any
    registers: Any
    code_words: Any  # of 32 bits
    table_words: Any  # a first guess
    signal_cycles: Any  # between two looks at whether to stop
    stretch_cycles: Any  # of a kernel that is longer still. Threads wait for each other at the end of each.


class Argument(NamedTuple):
    """What no array can hold comes as flat bytes."""

    dtype: Any  # DLPack's DLDataType, as one number
    kind: Any  # its number among the types
    itemsize: Any
    ndim: Any
    is_written: Any


class Part(IntEnum):
    SIZE, STRIDE, VALUE = range(3)
    CAPACITY = 3  # which no operand tells: the caller keeps it from run to run


class Source(NamedTuple):
    """Where a call's operands tell one of its sizes. If none does, `argument` is beyond them all."""

    argument: Any
    part: Any
    axis: Any


class Operand(NamedTuple):
    """An array of a call, whatever kind of object it came as."""

    data: Any
    dtype: Any
    ndim: Any
    shape: Any  # an address, as `strides` is
    strides: Any
    unit: Any  # the bytes in which the strides count
    low: Any  # the addresses that it spans, once it has been checked
    high: Any


class Table(NamedTuple):
    """A plan that is bound to one set of sizes and one number of threads. It heads the memory that it points into."""

    free: Any  # these two are its Heap
    end: Any
    plan: Any
    given: Any  # the threads, and then the sizes
    layouts: Any  # for each argument, the address of its bytes' count and then each axis's size and stride
    scratch_bytes: Any
    first: Any  # Step
    log: Any  # 0, or the address of a `Log`, in a profile's own copy of this head
    cycles: Any  # of all the steps, as the bits of an f64
    link: Any  # while binding: where the next Step's address goes
    registers: Any  # where the plan's literals start, with its registers after them
    frame: Any  # 0, or where in the scratch memory a run has a table of its own, for the deferred instructions
    scratch: Any  # in that table: the scratch memory's address
    wanted: Any  # and the size that has outgrown a capacity, or 0
    runs: Any  # 0, or the address of the program's count of runs, which a word of entropy follows


class Step(NamedTuple):
    """A kernel whose args follow. Threads share out its tasks.

    Without a `function`, the args are where some deferred instructions start and stop.
    """

    next: Any
    function: Any
    tasks: Any
    threads: Any
    stretch: Any  # of tasks
    weight: Any  # the cycles of a stretch, roughly
    kernel: Any  # its number in the program
    cycles: Any


def as_array(desc: Desc) -> Desc:
    return desc if desc.is_array else Desc.dense((desc.nbytes,), U8)


def dlpack_type(dtype: DType) -> int:
    """A code, the bits and one lane. A 4-bit value that has a byte to itself keeps its 4 bits."""
    return _DLPACK_CODES.get(dtype.logical, _DLPACK_CODES[dtype.kind]) | dtype.logical.bits << 8 | 1 << 16


def offset_of(kind: Any, name: str) -> int:
    return 8 * int(kind._fields.index(name))

"""oneDNN's C API through ctypes: handles, descriptors, memory and primitives."""

import ctypes
import functools
import re
import weakref
from collections.abc import Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_void_p

import numpy as np

from .peers import ONEDNN_LIBRARY
from .tensors import DTYPES, aligned

# From dnnl_types.h and dnnl_common_types.h.
TYPES = {"f16": 1, "bf16": 2, "f32": 3, "s32": 4, "s8": 5, "u8": 6, "f64": 7}
TYPES |= {"f8_e5m2": 9, "f8_e4m3": 10, "s4": 11, "u4": 12, "f4_e2m1": 14, "s64": 16}
SRC, DST, WEIGHTS, BIAS, SCALES, ZERO_POINTS = 1, 17, 33, 41, 4096, 8192
DROPOUT_OFFSET, DROPOUT_MASK, DROPOUT_PROBABILITY, DROPOUT_SEED = 507, 509, 510, 511
CPU, IN_ORDER, FORWARD_INFERENCE, UNIMPLEMENTED = 1, 1, 96, 3
TAGS = {"any": 1, "nchw": 5, "nhwc": 22, "nChw8c": 102, "nChw16c": 78}
FPMATH = {"f32": 0, "bf16": 1, "f16": 2}
DIRECT, WINOGRAD, DECONVOLUTION_DIRECT = 1, 2, 0xA
ELTWISE = {"relu": 0x20}
QUERY_IMPLEMENTATION, QUERY_ARGUMENT_DESC = 8, 255
MAX_RANK = 12

library = ctypes.CDLL(str(ONEDNN_LIBRARY))
library.dnnl_primitive_desc_query_md.restype = c_void_p
library.dnnl_memory_desc_get_size.restype = c_size_t
set_num_threads = library.omp_set_num_threads  # of the OpenMP that oneDNN links, whichever others are loaded


class Unimplemented(Exception):
    """oneDNN has no implementation for the problem."""


def call(function: str, *arguments: object) -> None:
    if status := getattr(library, f"dnnl_{function}")(*arguments):
        raise (Unimplemented if status == UNIMPLEMENTED else RuntimeError)(f"dnnl_{function}: status {status}")


def create(kind: str, *arguments: object, using: str | None = None) -> c_void_p:
    """A new `dnnl_KIND_t`, which is destroyed with its handle."""
    handle = c_void_p()
    call(using or f"{kind}_create", byref(handle), *arguments)
    weakref.finalize(handle, call, f"{kind}_destroy", c_void_p(handle.value))
    return handle


ENGINE = create("engine", CPU, c_size_t(0))
STREAM = create("stream", ENGINE, IN_ORDER)


def dims(values: Sequence[int]) -> ctypes.Array:
    return (c_int64 * MAX_RANK)(*values)


def tagged_desc(shape: Sequence[int], dtype: str, tag: str) -> c_void_p:
    return create("memory_desc", len(shape), dims(shape), TYPES[dtype], TAGS[tag], using="memory_desc_create_with_tag")


def any_desc(shape: Sequence[int], dtype: str) -> c_void_p:
    """A descriptor that leaves the layout to the primitive."""
    return tagged_desc(shape, dtype, "any")


def is_reference(implementation: str) -> bool:
    return "ref" in re.split("[:_ ]", implementation)


def type_name(array: np.ndarray) -> str:
    return next(name for name, dtype in DTYPES.items() if array.dtype == dtype)


def array_desc(array: np.ndarray) -> c_void_p:
    strides = dims([stride // array.itemsize for stride in array.strides])
    arguments = array.ndim, dims(array.shape), TYPES[type_name(array)], strides
    return create("memory_desc", *arguments, using="memory_desc_create_with_strides")


class Memory:
    """A descriptor and its bytes, aligned like ours."""

    def __init__(self, desc: c_void_p, buffer: np.ndarray | None = None) -> None:
        self.desc = desc
        self.buffer = aligned((library.dnnl_memory_desc_get_size(desc),), np.uint8) if buffer is None else buffer
        self.handle = create("memory", desc, ENGINE, c_void_p(self.buffer.ctypes.data))

    @classmethod
    def of(cls, array: np.ndarray) -> "Memory":
        """A view of a dense array. 4-bit values, which NumPy holds one a byte, are copied into pairs."""
        if type_name(array) not in ("s4", "u4", "f4_e2m1"):
            return cls(array_desc(array), array)
        memory, nibbles = cls(array_desc(array)), array.ravel("K").view(np.uint8) & 15
        memory.buffer[:] = nibbles[::2]
        memory.buffer[: nibbles.size // 2] |= nibbles[1::2] << 4
        return memory

    def copy(self) -> "Memory":
        return self.copy_to(Memory(self.desc))

    def copy_to(self, other: "Memory") -> "Memory":
        if library.dnnl_memory_desc_equal(self.desc, other.desc):  # oneDNN has no reorder that only copies 4-bit values
            other.buffer.ravel("K").view(np.uint8)[:] = self.buffer.ravel("K").view(np.uint8)
        else:
            reorder = Primitive("reorder", self.desc, ENGINE, other.desc, ENGINE, None)
            call("primitive_execute", *reorder.bind({SRC: self, DST: other}).args)
        return other


class Argument(ctypes.Structure):
    _fields_ = (("index", c_int), ("memory", c_void_p))


class Primitive:
    """Made from the arguments of `dnnl_KIND_primitive_desc_create`, for the current number of threads."""

    def __init__(self, kind: str, *arguments: object) -> None:
        self.desc = create("primitive_desc", *arguments, using=f"{kind}_primitive_desc_create")
        self.handle = create("primitive", self.desc)

    @property
    def implementation(self) -> str:
        name = c_char_p()
        call("primitive_desc_query", self.desc, QUERY_IMPLEMENTATION, 0, byref(name))
        return name.value.decode()

    def allocate(self, argument: int) -> Memory:
        """Memory in the layout that the primitive chose for an argument."""
        desc = c_void_p(library.dnnl_primitive_desc_query_md(self.desc, QUERY_ARGUMENT_DESC, argument))
        return Memory(create("memory_desc", desc, using="memory_desc_clone"))

    def bind(self, memories: Mapping[int, Memory]) -> functools.partial:
        """A call that runs the primitive. With OpenMP it returns only when the work is done."""
        table = (Argument * len(memories))(*(Argument(index, memory.handle) for index, memory in memories.items()))
        table.memories = memories  # the table holds bare pointers
        return functools.partial(library.dnnl_primitive_execute, self.handle, STREAM, len(table), table)


# Crosses ctypes as a real call does, and returns at once because it names no primitive.
empty_call = functools.partial(library.dnnl_primitive_execute, c_void_p(), STREAM, 0, (Argument * 1)())

"""oneDNN's C API through ctypes: handles, descriptors, memory and primitives."""

import ctypes
import functools
import re
import weakref
from collections.abc import Mapping, Sequence
from ctypes import byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from benchmarks.harness.peers import ONEDNN_LIBRARY, ONEDNN_PREFIX
from benchmarks.problems.tensors import DTYPES, aligned


def _constants() -> dict[str, int]:
    """The headers' enumerators and `DNNL_ARG_` macros, without `dnnl_`."""
    headers = (ONEDNN_PREFIX / f"include/oneapi/dnnl/dnnl_{name}.h" for name in ("common_types", "types"))
    text, found = re.sub(r"//.*|(?i:dnnl_)", "", "".join(path.read_text() for path in headers)), {}
    macros = re.findall(r"#define (ARG_\w+) (\w+)\n", text)
    for entries in [
        macros,
        *(re.findall(r"(\w+)(?:\s*= (.+))?,", body) for body in re.findall(r"enum {([^}]*)", text)),
    ]:
        number = -1
        for name, value in entries:
            if value in found or re.fullmatch(r"(\d\w*)?", value):
                number = found[value] if value in found else int(value.rstrip("uU"), 0) if value else number + 1
                found[name] = number
    return found


CONSTANTS = _constants()
TYPES = {name: CONSTANTS[name] for name in DTYPES}
ARGUMENTS = {name[4:].lower(): number for name, number in CONSTANTS.items() if name.startswith("ARG_")}
SRC, DST, WEIGHTS, BIAS = (ARGUMENTS[name] for name in ("src", "dst", "weights", "bias"))
SCALES, ZERO_POINTS = ARGUMENTS["attr_scales"], ARGUMENTS["attr_zero_points"]
FORWARD_INFERENCE, FORWARD_TRAINING = CONSTANTS["forward_inference"], CONSTANTS["forward_training"]
CPU, IN_ORDER, MAX_RANK = CONSTANTS["cpu"], 1, 12

library = ctypes.CDLL(str(ONEDNN_LIBRARY))
library.dnnl_primitive_desc_query_md.restype = c_void_p
library.dnnl_memory_desc_get_size.restype = c_size_t
set_num_threads = library.omp_set_num_threads  # of the OpenMP that oneDNN links, whichever others are loaded


class Unimplemented(Exception):
    """oneDNN has no implementation for the problem."""


def call(function: str, *arguments: object) -> None:
    if status := getattr(library, f"dnnl_{function}")(*arguments):
        raise (Unimplemented if status == CONSTANTS["unimplemented"] else RuntimeError)(
            f"dnnl_{function}: status {status}"
        )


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
    arguments = len(shape), dims(shape), TYPES[dtype], CONSTANTS["format_tag_any" if tag == "any" else tag]
    return create("memory_desc", *arguments, using="memory_desc_create_with_tag")


def any_desc(shape: Sequence[int], dtype: str) -> c_void_p:
    """A descriptor that leaves the layout to the primitive."""
    return tagged_desc(shape, dtype, "any")


def is_reference(implementation: str) -> bool:
    """Whether it is a plain loop over the elements."""
    return "ref" in re.split("[:_+ ]", implementation) or implementation == "simple:any"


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

    @classmethod
    def sparse(cls, matrix: Any) -> "Memory":
        """A view of a SciPy CSR or COO array, whose entries are sorted and whose indices are s32."""
        indices = (matrix.indices, matrix.indptr) if matrix.format == "csr" else matrix.coords
        index_types = [TYPES["s32"]] * (2 if matrix.format == "csr" else 1)
        arguments = 2, dims(matrix.shape), TYPES[type_name(matrix.data)], c_int64(matrix.nnz), *index_types
        memory = cls.__new__(cls)
        memory.desc = create("memory_desc", *arguments, using=f"memory_desc_create_with_{matrix.format}_encoding")
        memory.buffer, handles = matrix, (c_void_p * 3)(*(part.ctypes.data for part in (matrix.data, *indices)))
        memory.handle = create("memory", memory.desc, ENGINE, 3, handles, using="memory_create_v2")
        return memory

    def copy(self) -> "Memory":
        return self.copy_to(Memory(self.desc))

    def copy_to(self, other: "Memory", attributes: "Attributes | None" = None) -> "Memory":
        if library.dnnl_memory_desc_equal(self.desc, other.desc):  # oneDNN has no reorder that only copies 4-bit values
            other.buffer.ravel("K").view(np.uint8)[:] = self.buffer.ravel("K").view(np.uint8)
        else:
            reorder = Primitive("reorder", self.desc, ENGINE, other.desc, ENGINE, attributes)
            reorder.run({SRC: self, DST: other})
        return other


class Attributes:
    """A primitive's attributes, and the memories that carry their values. It is passed as its handle."""

    def __init__(self) -> None:
        self._as_parameter_, self.post_ops = create("primitive_attr"), create("post_ops")
        self.memories: dict[int, Memory] = {}

    def set(self, name: str, *arguments: object) -> None:
        call(f"primitive_attr_set_{name}", self, *arguments)

    def quantize(
        self, argument: int, shape: Sequence[int], scale: np.ndarray | None, zero_point: np.ndarray | None
    ) -> None:
        """`scale` and `zero_point` are shaped as in `tw.Quantized`, for an argument of this shape."""
        for kind, flag, array in ("scales", SCALES, scale), ("zero_points", ZERO_POINTS, zero_point):
            if array is not None:
                group = [full // size if size > 1 else 1 for full, size in zip(shape, array.shape)][-2:]
                grouping = (len(group) if max(group, default=1) > 1 else 0), dims(group)
                self.set(kind, argument, mask(array.shape), *grouping, TYPES[type_name(array)])
                self.memories[flag | argument] = Memory.of(array.ravel())

    def append(self, kind: str, *arguments: object, **memories: Memory) -> None:
        """Adds a post-op, with its operands by their names."""
        call(f"post_ops_append_{kind}", self.post_ops, *arguments)
        self.set("post_ops", self.post_ops)
        base = ARGUMENTS["attr_multiple_post_op_base"] * library.dnnl_post_ops_len(self.post_ops)
        self.memories |= {base | ARGUMENTS[name]: memory for name, memory in memories.items()}

    def append_eltwise(self, algorithm: str, alpha: float = 0, beta: float = 0) -> None:
        self.append("eltwise", CONSTANTS[f"eltwise_{algorithm}"], c_float(alpha), c_float(beta))

    def drop_out(self, p: float, seed: int, offset: int, kept: np.ndarray) -> None:
        self.set("dropout_v2", array_desc(kept), TYPES["s64"], True, False)
        arrays = {"probability": np.float32([p]), "seed": np.int64([seed]), "offset": np.int64([offset]), "mask": kept}
        self.memories |= {ARGUMENTS[f"attr_dropout_{name}"]: Memory.of(array) for name, array in arrays.items()}


def mask(shape: Sequence[int]) -> int:
    """A bit for each axis along which a parameter of this shape varies."""
    return sum(1 << axis for axis, size in enumerate(shape) if size > 1)


class Argument(ctypes.Structure):
    _fields_ = (("index", c_int), ("memory", c_void_p))


class Primitive:
    """Made from the arguments of `dnnl_KIND_primitive_desc_create`, for the current number of threads."""

    def __init__(self, kind: str, *arguments: object, plainest: bool = False) -> None:
        """`plainest` goes down oneDNN's list of implementations to a reference one, or to its end."""
        name, version, _ = kind.partition("_v2")
        self.desc = create("primitive_desc", *arguments, using=f"{name}_primitive_desc_create{version}")
        while plainest and not is_reference(self.implementation):
            if library.dnnl_primitive_desc_next_impl(self.desc):
                break
        self.handle = create("primitive", self.desc)

    @property
    def implementation(self) -> str:
        name = c_char_p()
        call("primitive_desc_query", self.desc, CONSTANTS["query_impl_info_str"], 0, byref(name))
        return name.value.decode()

    def allocate(self, argument: int) -> Memory:
        """Memory in the layout that the primitive chose for an argument."""
        desc = c_void_p(library.dnnl_primitive_desc_query_md(self.desc, CONSTANTS["query_exec_arg_md"], argument))
        return Memory(create("memory_desc", desc, using="memory_desc_clone"))

    def bind(self, memories: Mapping[int, Memory]) -> functools.partial:
        """A call that runs the primitive. With OpenMP it returns only when the work is done."""
        table = (Argument * len(memories))(*(Argument(index, memory.handle) for index, memory in memories.items()))
        table.memories = memories  # the table holds bare pointers
        return functools.partial(library.dnnl_primitive_execute, self.handle, STREAM, len(table), table)

    def run(self, memories: Mapping[int, Memory]) -> None:
        call("primitive_execute", *self.bind(memories).args)


# Crosses ctypes as a real call does, and returns at once because it names no primitive.
empty_call = functools.partial(library.dnnl_primitive_execute, c_void_p(), STREAM, 0, (Argument * 1)())

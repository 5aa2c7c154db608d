"""Attention through oneDNN's Graph API, spelled as its documentation spells it."""

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_uint8, c_void_p

import numpy as np

from benchmarks.backends import dnnl
from benchmarks.backends.onednn import ctypes_cost
from benchmarks.harness.timing import Side
from benchmarks.problems.tensors import aligned

# From dnnl_graph_types.h.
KINDS = {"add": 2, "matmul": 39, "multiply": 46, "softmax": 64, "select": 81, "gen_index": 84, "greater_equal": 85}
AXIS, TRANSPOSE_B = 0x30, 0x66
STRIDED, VARIABLE, FUSION = 2, 1, 1
TYPES = dnnl.TYPES | {"bool": 8}


class LogicalTensor(ctypes.Structure):
    _fields_ = (
        ("id", c_size_t),
        ("ndims", c_int),
        ("dims", c_int64 * dnnl.MAX_RANK),
        ("data_type", c_int),
        ("property", c_int),
        ("layout_type", c_int),
        ("strides", c_int64 * dnnl.MAX_RANK),
    )


class Graph:
    def __init__(self) -> None:
        self.handle, self.numbers = dnnl.create("graph_graph", dnnl.CPU), itertools.count()
        self.inputs: list[tuple[LogicalTensor, np.ndarray]] = []

    def tensor(self, shape: Sequence[int], dtype: str) -> LogicalTensor:
        tensor, number = LogicalTensor(), c_size_t(next(self.numbers))
        settings = TYPES[dtype], len(shape), dnnl.dims(shape), STRIDED, VARIABLE
        dnnl.call("graph_logical_tensor_init_with_dims", byref(tensor), number, *settings)
        return tensor

    def input(self, array: np.ndarray) -> LogicalTensor:
        self.inputs.append((self.tensor(array.shape, dnnl.type_name(array)), array))
        return self.inputs[-1][0]

    def add(
        self, kind: str, inputs: Sequence[LogicalTensor], shape: Sequence[int], dtype: str, **attributes: int
    ) -> LogicalTensor:
        op = dnnl.create("graph_op", c_size_t(next(self.numbers)), KINDS[kind], c_char_p(kind.encode()))
        for tensor in inputs:
            dnnl.call("graph_op_add_input", op, byref(tensor))
        dnnl.call("graph_op_add_output", op, byref(result := self.tensor(shape, dtype)))
        if "axis" in attributes:
            dnnl.call("graph_op_set_attr_s64", op, AXIS, byref(c_int64(attributes["axis"])), c_size_t(1))
        if "transpose_b" in attributes:
            dnnl.call("graph_op_set_attr_bool", op, TRANSPOSE_B, byref(c_uint8(1)), c_size_t(1))
        dnnl.call("graph_add_op", self.handle, op)
        return result

    def bind(self, result: LogicalTensor, out: np.ndarray) -> functools.partial:
        """A call of the one partition that it must make."""
        dnnl.call("graph_graph_finalize", self.handle)
        dnnl.call("graph_graph_filter", self.handle, FUSION)
        dnnl.call("graph_graph_get_partition_num", self.handle, byref(count := c_size_t()))
        if count.value != 1:
            raise dnnl.Unimplemented(f"{count.value} partitions")
        dnnl.call("graph_graph_get_partitions", self.handle, count, byref(partition := c_void_p()))
        compiled, ports, tables = dnnl.create("graph_compiled_partition", partition), [], []
        for pairs in self.inputs, [(result, out)]:
            ports += [c_size_t(len(pairs)), (c_void_p * len(pairs))(*(ctypes.addressof(port) for port, _ in pairs))]
            tensors = [dnnl.create("graph_tensor", byref(p), dnnl.ENGINE, c_void_p(x.ctypes.data)) for p, x in pairs]
            tables += [c_size_t(len(pairs)), (c_void_p * len(pairs))(*tensors)]
            tables[-1].owners = tensors, pairs  # the table holds bare pointers
        dnnl.call("graph_partition_compile", partition, compiled, *ports, dnnl.ENGINE)
        return functools.partial(dnnl.library.dnnl_graph_compiled_partition_execute, compiled, dnnl.STREAM, *tables)


def sides(query: np.ndarray, key: np.ndarray, value: np.ndarray, causal: bool) -> list[Side]:
    """A causal mask can be made of indices or be given, and either may be the faster."""
    found = []
    for mask in ("implicit", "explicit") if causal else ("no",):
        with contextlib.suppress(dnnl.Unimplemented):  # as for bf16 on a processor without it
            found.append(_side(query, key, value, mask))
    return found


def _side(query: np.ndarray, key: np.ndarray, value: np.ndarray, mask: str) -> Side:
    graph, dtype, out = Graph(), dnnl.type_name(query), aligned(query.shape, query.dtype)
    if key.shape[1] != query.shape[1]:
        query, key, value = (x.reshape(*key.shape[:2], -1, *x.shape[2:]) for x in (query, key, value))
    shape, last = (*query.shape[:-1], key.shape[-2]), query.ndim - 1
    scores = graph.add("matmul", [graph.input(query), graph.input(key)], shape, "f32", transpose_b=True)
    scores = graph.add("multiply", [scores, graph.input(np.float32([key.shape[-1] ** -0.5]))], shape, "f32")
    if mask == "implicit":
        indices = [graph.add("gen_index", [scores], shape, "s32", axis=axis) for axis in (last - 1, last)]
        allowed = graph.add("greater_equal", indices, shape, "bool")
        scores = graph.add("select", [allowed, scores, graph.input(np.float32([-np.inf]))], shape, "f32")
    elif mask == "explicit":
        table = aligned((*[1] * (last - 1), *shape[-2:]), query.dtype)
        table[...] = np.where(np.tri(*shape[-2:]), 0, -np.inf)
        scores = graph.add("add", [scores, graph.input(table)], shape, "f32")
    weights = graph.add("softmax", [scores], shape, dtype, axis=last)
    result = graph.add("matmul", [weights, graph.input(value)], query.shape, dtype)
    return Side(f"oneDNN, {mask} mask", graph.bind(result, out), lambda: out, overhead=ctypes_cost())

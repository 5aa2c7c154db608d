"""oneDNN's own Graph API through ctypes, as an oracle. oneDNN must have been loaded before NumPy."""

import ctypes
import re
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint8, c_void_p

import numpy as np

import tilewright as tw
from benchmarks.backends import dnnl
from benchmarks.harness.peers import ONEDNN_PREFIX
from tilewright.graph.kinds import KINDS
from tilewright.graph.tensor import UNKNOWN

HEADER = (ONEDNN_PREFIX / "include/oneapi/dnnl/dnnl_graph_types.h").read_text()
TYPES = {**dnnl.TYPES, "bool": 8}
STRIDED, HOST_SCALAR, FUSION = 2, 3, 1


def enumerated(prefix, excluded="$^"):
    """By each name's letters alone."""
    found, number = {}, -1
    for name, value in re.findall(rf"^ +{prefix}(?!{excluded})(\w+)(?: = (\w+))?,", HEADER, re.MULTILINE):
        found[name.replace("_", "")] = number = int(value, 0) if value else number + 1
    return found


OPS, ATTRIBUTES = enumerated("dnnl_graph_op_", "attr"), enumerated("dnnl_graph_op_attr_")
OPS["batchnormtrainingbackward"] = OPS["batchnormbackward"]


class Tensor(ctypes.Structure):
    _fields_ = (
        *(("id", c_size_t), ("rank", c_int), ("shape", c_int64 * 12)),
        *(("dtype", c_int), ("property", c_int), ("layout", c_int), ("strides", c_int64 * 12)),
    )


def described(tensor):
    shape = tensor.shape or ()
    strides = dnnl.dims([UNKNOWN] * 12 if tensor.shape is None else tw.Desc(shape, "f32").strides)
    rank = -1 if tensor.shape is None else len(shape)
    return Tensor(
        tensor.id,
        rank,
        dnnl.dims(shape or [UNKNOWN] * 12),
        TYPES[tensor.dtype],
        HOST_SCALAR * (rank == 0),
        STRIDED,
        strides,
    )


def pointers(items):
    return c_size_t(len(items)), (c_void_p * len(items))(*items)


def built(op):
    handle = dnnl.create("graph_op", c_size_t(0), OPS[op.kind.lower()], b"op")
    for side, tensors in ("input", op.inputs), ("output", op.outputs):
        for tensor in tensors:
            dnnl.call(f"graph_op_add_{side}", handle, byref(described(tensor)))
    for name, value in op.attributes.items():
        attribute = KINDS[op.kind].attributes[name]
        if value == attribute.default:  # so that oneDNN's own defaults are the test
            continue
        element, is_list = attribute.type.removesuffix("[]"), attribute.type.endswith("[]")
        if element == "string":
            element, data, count = "str", value.encode(), len(value) + 1
        else:
            items = value if is_list else [value]
            data, count = ({"f32": c_float, "s64": c_int64, "bool": c_uint8}[element] * len(items))(*items), len(items)
            count *= is_list or element == "bool"
        dnnl.call(f"graph_op_set_attr_{element}", handle, ATTRIBUTES[name.replace("_", "")], data, c_size_t(count))
    return handle


def run(op, arrays):
    """The results of one op, in the shapes that oneDNN infers."""
    graph, handle, partition = dnnl.create("graph_graph", dnnl.CPU), built(op), c_void_p()
    dnnl.call("graph_add_op", graph, handle)
    dnnl.call("graph_graph_finalize", graph)
    dnnl.call("graph_graph_filter", graph, FUSION)
    dnnl.call("graph_graph_get_partitions", graph, c_size_t(1), byref(partition))
    compiled = dnnl.create("graph_compiled_partition", partition)
    inputs, outputs = ([*map(described, tensors)] for tensors in (op.inputs, op.outputs))
    ports = [part for side in (inputs, outputs) for part in pointers([*map(ctypes.addressof, side)])]
    dnnl.call("graph_partition_compile", partition, compiled, *ports, dnnl.ENGINE)
    results = []
    for tensor, port in zip(op.outputs, outputs):
        dnnl.call("graph_compiled_partition_query_logical_tensor", compiled, c_size_t(tensor.id), byref(port))
        desc = tw.Desc(port.shape[: port.rank], tensor.dtype, strides=port.strides[: port.rank])
        results.append(np.asarray(tw.Memory(desc)))
    held = [
        dnnl.create("graph_tensor", byref(port), dnnl.ENGINE, c_void_p(array.ctypes.data))
        if port.property != HOST_SCALAR
        else dnnl.create("graph_tensor", byref(port), c_void_p(array.ctypes.data), using="graph_tensor_create_scalar")
        for port, array in zip(inputs + outputs, [*arrays, *results])
    ]
    sides = (*pointers(held[: len(inputs)]), *pointers(held[len(inputs) :]))
    dnnl.call("graph_compiled_partition_execute", compiled, dnnl.STREAM, *sides)
    dnnl.call("stream_wait", dnnl.STREAM)
    return results

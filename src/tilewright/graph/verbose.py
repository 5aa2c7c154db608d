"""What graphs tell oneDNN's tools: their fields in the verbose log, and the files of ONEDNN_GRAPH_DUMP."""

import itertools
import zlib
from collections.abc import Iterable, Mapping, Sequence

from tilewright.core.settings import setting
from tilewright.engine.dumps import writing
from tilewright.graph import serialized
from tilewright.graph.op import Op
from tilewright.graph.tensor import LogicalTensor

graph_ids, partition_ids = itertools.count(100_001), itertools.count(100_001)


def fields(
    id: int, ops: Sequence[Op], inputs: Iterable[LogicalTensor], outputs: Iterable[LogicalTensor], fpmath: str
) -> str:
    """From the partition's id to its backend."""
    names = ";".join((op.name or op.kind).replace(",", "_").replace(";", "_") for op in ops)
    formats = " ".join(
        f"{label}:{';'.join(str(op.attributes.get(key, '')) for op in ops)};"
        for label, key in (("data", "data_format"), ("filter", "weights_format"))
        if any(key in op.attributes for op in ops)
    )
    sides = ("in", inputs), ("out", outputs)
    tensors = " ".join(f"{side}{n}_{_spelled(tensor)}" for side, each in sides for n, tensor in enumerate(each))
    return f"{id},misc_post_ops,{names},{formats},{tensors},fpm:{fpmath},tw_program,tilewright"


def _spelled(tensor: LogicalTensor) -> str:
    shape = tensor.shape or ()
    is_strided = tensor.layout != "any" and None not in shape
    strides = tensor.desc([size or 0 for size in shape], tensor.dtype or "f32").strides if is_strided else ()
    sizes = "x".join("*" if size is None else str(size) for size in shape)
    dtype, layout = "boolean" if tensor.dtype == "bool" else tensor.dtype or "undef", "strided" if is_strided else "any"
    return f"{dtype}:{tensor.id}:{layout}:{tensor.property}:{sizes}:{'s'.join(map(str, strides))}"


def dumps(what: str) -> bool:
    return what in (word.strip() for word in setting("GRAPH_DUMP").lower().split(","))


def dump(name: str, document: serialized.Document, partitions: Sequence[int] = ()) -> None:
    """`partitions` has each op's."""
    with writing("GRAPH_DUMP"):
        serialized.write(f"graph-{name}.json", document, partitions)


def dump_compiled(id: int, document: serialized.Document, tensors: Mapping[int, LogicalTensor]) -> None:
    """With the tensors that it was compiled for, which also tell its file from that of other shapes."""
    ops = []
    for op in document.ops:
        inputs, outputs = ([tensors[tensor.id] for tensor in side] for side in (op.inputs, op.outputs))
        ops.append(Op(op.kind, inputs, outputs, id=op.id, name=op.name, **op.attributes))
    dump(f"{id}-{zlib.crc32(repr([*tensors.values()]).encode())}", document._replace(ops=ops))

"""From an ONNX file to plain dataclasses and arrays."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from tilewright.core.arrays import Array, aligned_bytes
from tilewright.core.errors import InvalidArgument, Unsupported, invalid, invalid_kind
from tilewright.core.lifetimes import fewer_full_collections
from tilewright.engine.fingerprints import Fingerprint
from tilewright.onnx import limits
from tilewright.onnx.arguments import Argument, ModelMetadata, Source
from tilewright.onnx.external import ExternalData

_LARGE = 1 << 14  # bytes


class Reference(NamedTuple):
    """In a function's body, the attribute of this name that its caller has."""

    name: str


@dataclass(eq=False)
class Step:
    """A node. `kind` has its domain in front, unless that is the standard one."""

    kind: str
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    overload: str = ""

    @property
    def title(self) -> str:
        return f"node {self.name!r} ({self.kind})"

    @property
    def bodies(self) -> list["Body"]:
        return [value for value in self.attributes.values() if isinstance(value, Body)]


@dataclass(eq=False)
class Body:
    """A graph or a function. `steps` are those that the outputs need, in order, and `free` what they take outside."""

    inputs: list[str]
    outputs: list[str]
    constants: dict[str, Array]
    steps: list[Step]
    free: list[str]
    defaults: dict[str, Any]  # of a function's attributes, or None
    opset: int | None = None  # a function's own
    ranks: Sequence[int] = ()  # that a graph declares for its inputs, or 0


class File(NamedTuple):
    body: Body
    inputs: list[Argument]
    outputs: list[Argument]
    functions: dict[tuple[str, str], Body]  # by kind and overload
    external: Sequence[Fingerprint] = ()  # of the files beside it
    metadata: ModelMetadata | None = None


@fewer_full_collections()
def read(source: Source) -> File:
    proto, path = _parsed(source)
    reader, graph, name = Reader(ExternalData(path)), proto.graph, path or "the model"
    body = reader.graph(graph)
    body.opset = _opset(proto.opset_import)
    if not graph.output or not proto.opset_import:
        raise InvalidArgument(f"onnx.load: {name} is truncated or not ONNX: it lacks a graph or an opset")
    if body.free:
        raise InvalidArgument(f"onnx.load: {body.free[0]!r} is read, but it is no input, initializer or node's output")
    functions = {(_kind(each.domain, each.name), each.overload): reader.function(each) for each in proto.functions}
    inputs, outputs = ([*map(_argument, values)] for values in (graph.input, graph.output))
    return File(body, inputs, outputs, functions, [*reader.external.fingerprints.values()], _metadata(proto))


def element_type(code: int) -> np.dtype[Any]:
    if code not in onnx.helper.get_all_tensor_dtypes():
        raise invalid("onnx.load: element type", "one that ONNX defines", code)
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))


@dataclass
class Reader:
    external: ExternalData = field(default_factory=lambda: ExternalData(None))
    depth: int = 0

    def graph(self, graph: onnx.GraphProto) -> Body:
        if self.depth > limits.MAX_SUBGRAPHS:
            raise InvalidArgument(f"onnx.load: expected subgraphs nested at most {limits.MAX_SUBGRAPHS} deep")
        if graph.sparse_initializer:
            raise Unsupported("onnx.load: sparse initializers are not supported")
        constants = {_text(tensor.name): self._array(tensor) for tensor in graph.initializer}
        inputs, outputs = ([_text(value.name) for value in values] for values in (graph.input, graph.output))
        ranks = [len(value.type.tensor_type.shape.dim) for value in graph.input]
        return Body(
            inputs, outputs, constants, *self._steps(graph.node, [*inputs, *constants], outputs), {}, None, ranks
        )

    def function(self, function: onnx.FunctionProto) -> Body:
        inputs, outputs = _texts(function.input), _texts(function.output)
        defaults = dict.fromkeys(_texts(function.attribute)) | self._attributes(function.attribute_proto)
        steps, free = self._steps(function.node, inputs, outputs)
        return Body(inputs, outputs, {}, steps, free, defaults, _opset(function.opset_import))

    def attribute(self, attribute: onnx.AttributeProto) -> Any:
        if attribute.ref_attr_name:
            return Reference(_text(attribute.ref_attr_name))
        if attribute.type not in onnx.AttributeProto.AttributeType.values():
            raise invalid(f"onnx.load: attribute {attribute.name!r}", "a type that ONNX defines", attribute.type)
        return self._plain(onnx.helper.get_attribute_value(attribute))

    def _attributes(self, attributes: Iterable[onnx.AttributeProto]) -> dict[str, Any]:
        """ONNX leaves the names that start with two underscores to tools, for their own notes."""
        named = ((_text(attribute.name), attribute) for attribute in attributes)
        return {name: self.attribute(attribute) for name, attribute in named if not name.startswith("__")}

    def _plain(self, value: Any) -> Any:
        match value:
            case list():
                return [*map(self._plain, value)]
            case bytes():
                return _text(value)
            case onnx.TensorProto():
                return self._array(value)
            case onnx.GraphProto():
                return replace(self, depth=self.depth + 1).graph(value)
        return value

    def _steps(
        self, nodes: Sequence[onnx.NodeProto], given: list[str], outputs: list[str]
    ) -> tuple[list[Step], list[str]]:
        limits.check_nodes(len(nodes))
        producers = {}
        for node in nodes:
            attributes = self._attributes(node.attribute)
            kind, name = _kind(node.domain, node.op_type), _text(node.name or next(iter(node.output), ""))
            step = Step(kind, name, _texts(node.input), _texts(node.output), attributes, node.overload)
            producers.update(dict.fromkeys(step.outputs, step))
        return _needed(producers, {"", *given}, outputs)

    def _array(self, tensor: onnx.TensorProto) -> Array:
        dtype = element_type(tensor.data_type)
        limits.check_shape(list(tensor.dims), f"onnx.load: tensor {tensor.name!r}")
        try:
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                return _aligned(onnx.numpy_helper.to_array(tensor))
            data = self.external.bytes_of(tensor, dtype.itemsize)
            if data.size == math.prod(tensor.dims) * dtype.itemsize:
                return data.view(dtype).reshape(tensor.dims)
            packed = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes())
            return onnx.numpy_helper.to_array(packed)
        except (ValueError, TypeError, OSError) as error:
            raise InvalidArgument(f"onnx.load: the data of tensor {tensor.name!r} cannot be read: {error}") from None


def _aligned(array: Array) -> Array:
    """A trace shares such a copy, and the next tensor reuses the pages of protobuf's, where fresh ones would fault."""
    if array.dtype.hasobject or array.nbytes < _LARGE:
        return array
    copy = aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _parsed(source: Source) -> tuple[onnx.ModelProto, Path | None]:
    if isinstance(source, onnx.ModelProto):
        return source, None
    if not isinstance(source, str | os.PathLike | bytes):
        raise invalid_kind("onnx.load: path", "a path, a model's bytes or a ModelProto", source)
    path = None if isinstance(source, bytes) else Path(source)
    try:
        return onnx.ModelProto.FromString(source if isinstance(source, bytes) else _contents(Path(source))), path
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"onnx.load: cannot read {path}: {getattr(error, 'strerror', error)}") from None
    except DecodeError:
        faults = "truncated, damaged, nested too deep or not ONNX"
        raise InvalidArgument(f"onnx.load: {path or 'the model'} is {faults}") from None


def _contents(path: Path) -> Any:
    if path.stat().st_size > limits.MAX_BYTES or not path.is_file():
        raise ValueError("expected a regular file of less than 2 GB")
    return np.fromfile(path, np.uint8).data  # NumPy asks for huge pages


def _needed(producers: Mapping[str, Step], given: set[str], outputs: list[str]) -> tuple[list[Step], list[str]]:
    """Depth first from the outputs, since not every tool sorts its nodes."""
    done, free, entered = dict[Step, None](), dict[str, None](), set[Step]()
    pending = [(name, False) for name in reversed(outputs)]
    while pending:
        name, is_ready = pending.pop()
        if name in given:
            continue
        if (step := producers.get(name)) is None:
            free[name] = None
        elif is_ready:
            done[step] = None
        elif step not in done:
            if step in entered:
                raise InvalidArgument(f"onnx.load: node {step.name!r} depends on its own output")
            entered.add(step)
            read = [*step.inputs, *(outer for body in step.bodies for outer in body.free)]
            pending += [(name, True), *((each, False) for each in reversed(read))]
    return list(done), list(free)


def _kind(domain: str, name: str) -> str:
    return _text(name) if domain in ("", "ai.onnx") else f"{_text(domain)}.{_text(name)}"


def _text(name: str | bytes) -> str:
    """protobuf hands over a string that is not UTF-8 as bytes."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def _texts(names: Iterable[str | bytes]) -> list[str]:
    return [*map(_text, names)]


def _opset(imports: Iterable[onnx.OperatorSetIdProto]) -> int | None:
    version = next((entry.version for entry in imports if entry.domain in ("", "ai.onnx")), None)
    if version is not None and version < 0:
        raise InvalidArgument(f"onnx.load: there is no opset {version}")
    return version


def _metadata(proto: onnx.ModelProto) -> ModelMetadata:
    texts = proto.producer_name, proto.domain, proto.doc_string, proto.graph.name, proto.graph.doc_string
    custom = {_text(entry.key): _text(entry.value) for entry in proto.metadata_props}
    return ModelMetadata._make([*_texts(texts), proto.model_version, custom])


def _argument(value: onnx.ValueInfoProto) -> Argument:
    name, tensor = _text(value.name), value.type.tensor_type
    if not tensor.elem_type:
        return Argument(name, (value.type.WhichOneof("value") or "").removesuffix("_type"), None, None)
    dtype, kind = element_type(tensor.elem_type), onnx.TensorProto.DataType.Name(tensor.elem_type).lower()
    sizes = [
        n.dim_value if n.HasField("dim_value") and n.dim_value >= 0 else _text(n.dim_param) or None
        for n in tensor.shape.dim
    ]
    limits.check_shape(sizes, f"onnx.load: {name!r}")
    return Argument(name, f"tensor({kind})", sizes if tensor.HasField("shape") else None, dtype)

"""From an ONNX file to plain records and arrays."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from tilewright.core.arrays import Array
from tilewright.core.errors import InvalidArgument, Unsupported, invalid, invalid_kind

Source = str | os.PathLike[str] | bytes | onnx.ModelProto


class Argument(NamedTuple):
    """An input or output, with ONNX Runtime's attributes. A size is a number, a name or None, and so may `shape` be."""

    name: str
    type: str
    shape: list[int | str | None] | None
    dtype: np.dtype[Any] | None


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
    defaults: dict[str, Any]  # of a function's attributes
    opset: int | None = None  # a function's own


class File(NamedTuple):
    body: Body
    inputs: list[Argument]
    outputs: list[Argument]
    functions: dict[tuple[str, str], Body]  # by kind and overload


def read(source: Source) -> File:
    proto, path = _parsed(source)
    reader, graph = Reader(path), proto.graph
    body = reader.graph(graph)
    body.opset = _opset(proto.opset_import)
    if not graph.output or not proto.opset_import:
        raise InvalidArgument(
            f"onnx.load: {path or 'the model'} is truncated or not ONNX: it lacks a graph or an opset"
        )
    if body.free:
        raise InvalidArgument(f"onnx.load: {body.free[0]!r} is read, but it is no input, initializer or node's output")
    functions = {(_kind(each.domain, each.name), each.overload): reader.function(each) for each in proto.functions}
    return File(body, [*map(_argument, graph.input)], [*map(_argument, graph.output)], functions)


def element_type(code: int) -> np.dtype[Any]:
    if code not in onnx.helper.get_all_tensor_dtypes():
        raise invalid("onnx.load: element type", "one that ONNX defines", code)
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))


@dataclass
class Reader:
    path: Path | None = None

    def graph(self, graph: onnx.GraphProto) -> Body:
        if graph.sparse_initializer:
            raise Unsupported("onnx.load: sparse initializers are not supported")
        constants = {tensor.name: self._array(tensor) for tensor in graph.initializer}
        inputs, outputs = ([value.name for value in values] for values in (graph.input, graph.output))
        return Body(inputs, outputs, constants, *self._steps(graph.node, [*inputs, *constants], outputs), {})

    def function(self, function: onnx.FunctionProto) -> Body:
        inputs, outputs = list(function.input), list(function.output)
        defaults = {attribute.name: self.attribute(attribute) for attribute in function.attribute_proto}
        steps, free = self._steps(function.node, inputs, outputs)
        return Body(inputs, outputs, {}, steps, free, defaults, _opset(function.opset_import))

    def attribute(self, attribute: onnx.AttributeProto) -> Any:
        if attribute.ref_attr_name:
            return Reference(attribute.ref_attr_name)
        if attribute.type not in onnx.AttributeProto.AttributeType.values():
            raise invalid(f"onnx.load: attribute {attribute.name!r}", "a type that ONNX defines", attribute.type)
        return self._plain(onnx.helper.get_attribute_value(attribute))

    def _plain(self, value: Any) -> Any:
        match value:
            case list():
                return [*map(self._plain, value)]
            case bytes():
                return value.decode(errors="replace")
            case onnx.TensorProto():
                return self._array(value)
            case onnx.GraphProto():
                return self.graph(value)
        return value

    def _steps(
        self, nodes: Iterable[onnx.NodeProto], given: Sequence[str], outputs: Sequence[str]
    ) -> tuple[list[Step], list[str]]:
        makers = {}
        for node in nodes:
            attributes = {attribute.name: self.attribute(attribute) for attribute in node.attribute}
            kind, name = _kind(node.domain, node.op_type), node.name or next(iter(node.output), "")
            step = Step(kind, name, list(node.input), list(node.output), attributes, node.overload)
            makers.update(dict.fromkeys(step.outputs, step))
        return _ordered(makers, {"", *given}, outputs)

    def _array(self, tensor: onnx.TensorProto) -> Array:
        dtype = element_type(tensor.data_type)
        try:
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                return onnx.numpy_helper.to_array(tensor)
            data = self._external(tensor)
            if data.size >= math.prod(tensor.dims) * dtype.itemsize:
                return data[: math.prod(tensor.dims) * dtype.itemsize].view(dtype).reshape(tensor.dims)
            packed = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes())
            return onnx.numpy_helper.to_array(packed)
        except (ValueError, TypeError, OSError) as error:
            raise InvalidArgument(f"onnx.load: the data of tensor {tensor.name!r} cannot be read: {error}") from None

    def _external(self, tensor: onnx.TensorProto) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if self.path is None:
            raise ValueError(f"it is external data, in {location!r}, so the model must be loaded by its path")
        # A hub's cache holds the model and its data as links into one other folder.
        file, homes = (self.path.parent / location).resolve(), (self.path.parent.resolve(), self.path.resolve().parent)
        if Path(location).is_absolute() or not any(map(file.is_relative_to, homes)):
            raise ValueError(f"its external data, {location!r}, lies outside the model's folder")
        if not file.is_file():
            raise ValueError(f"its external data file {location!r} is missing from {self.path.parent}")
        size, offset = file.stat().st_size, int(entries.get("offset", 0))
        length = int(entries.get("length", size - offset))
        if min(offset, length) < 0 or offset + length > size:
            raise ValueError(f"its external data file {location!r} is truncated: {size} bytes, of {offset + length}")
        return np.fromfile(file, np.uint8, length, offset=offset)


def _parsed(source: Source) -> tuple[onnx.ModelProto, Path | None]:
    if isinstance(source, onnx.ModelProto):
        return source, None
    if not isinstance(source, str | os.PathLike | bytes):
        raise invalid_kind("onnx.load: path", "a path, a model's bytes or a ModelProto", source)
    path = None if isinstance(source, bytes) else Path(source)
    try:
        return onnx.ModelProto.FromString(source if isinstance(source, bytes) else Path(source).read_bytes()), path
    except OSError as error:
        raise InvalidArgument(f"onnx.load: cannot read {path}: {error.strerror}") from None
    except DecodeError:
        raise InvalidArgument(f"onnx.load: {path or 'the model'} is truncated, damaged or not ONNX") from None


def _ordered(makers: Mapping[str, Step], given: set[str], outputs: Sequence[str]) -> tuple[list[Step], list[str]]:
    """Depth first from the outputs, since not every tool sorts its nodes."""
    done, free, entered = dict[Step, None](), dict[str, None](), set[Step]()
    pending = [(name, False) for name in reversed(outputs)]
    while pending:
        name, is_ready = pending.pop()
        if name in given:
            continue
        if (step := makers.get(name)) is None:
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
    return name if domain in ("", "ai.onnx") else f"{domain}.{name}"


def _opset(imports: Iterable[onnx.OperatorSetIdProto]) -> int | None:
    return next((entry.version for entry in imports if entry.domain in ("", "ai.onnx")), None)


def _argument(value: onnx.ValueInfoProto) -> Argument:
    tensor = value.type.tensor_type
    if not tensor.elem_type:
        return Argument(value.name, (value.type.WhichOneof("value") or "").removesuffix("_type"), None, None)
    dtype, name = element_type(tensor.elem_type), onnx.TensorProto.DataType.Name(tensor.elem_type).lower()
    sizes = [
        n.dim_value if n.HasField("dim_value") and n.dim_value >= 0 else n.dim_param or None for n in tensor.shape.dim
    ]
    return Argument(value.name, f"tensor({name})", sizes if tensor.HasField("shape") else None, dtype)

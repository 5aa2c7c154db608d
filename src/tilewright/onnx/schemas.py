"""What ONNX says of its operators: their attributes, and the functions that define some of them."""

import functools
from typing import Any

import onnx

import tilewright as tw
from tilewright.onnx.node import Node
from tilewright.onnx.reading import Body, Reader, Step


def opset_of(body: Body, outer: int = onnx.defs.onnx_opset_version()) -> int:
    """At most the newest that the onnx package knows, since its look-ups take only what fits 32 bits."""
    return min(body.opset or outer, onnx.defs.onnx_opset_version())


@functools.lru_cache(1024)
def _schema(kind: str, opset: int) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(kind, opset, "") if onnx.defs.has(kind, opset, "") else None


@functools.lru_cache(1024)
def _attributes(kind: str, opset: int) -> dict[str, Any] | None:
    """Each one's default, or None."""
    if (schema := _schema(kind, opset)) is None:
        return None
    protos = {name: each.default_value for name, each in schema.attributes.items()}
    return {name: Reader().attribute(proto) if proto.type else None for name, proto in protos.items()}


@functools.lru_cache(1024)
def defaults(kind: str, opset: int) -> dict[str, Any]:
    return {name: value for name, value in (_attributes(kind, opset) or {}).items() if value is not None}


def check(step: Step, opset: int) -> None:
    """Operators that share a translation would otherwise take each other's attributes and inputs."""
    if (schema := _schema(step.kind, opset)) is None:
        return
    foreign = [f"attribute {name}" for name in step.attributes if name not in (_attributes(step.kind, opset) or ())]
    for noun, names, most in ("input", step.inputs, schema.max_input), ("output", step.outputs, schema.max_output):
        foreign += [f"{noun} {place}" for place in range(most, len(names)) if names[place]]
    if foreign:
        raise tw.Unsupported(f"{step.title}: in opset {opset} it has no {' and no '.join(foreign)}")


def definition(node: Node) -> Body:
    """The function of other operators that ONNX defines this one to be."""
    schema: Any = _schema(node.kind, node.opset)
    if schema is None:
        raise tw.InvalidArgument(f"opset {node.opset} has no such operator")
    node.ignore(*schema.attributes, *range(len(node.inputs)))  # those that it has no use for
    if not schema.has_context_dependent_function:
        text = schema.get_function_with_opset_version(max(schema.function_opset_versions))
        return Reader().function(onnx.FunctionProto.FromString(text))
    names, types = [], []
    for place, tensor in enumerate(node.inputs):
        names.append(f"input{place}" if tensor else "")
        shape = tensor and [size if isinstance(size, int) else None for size in tensor.data.shape]
        code = onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype) if tensor else 0
        types.append(onnx.helper.make_tensor_type_proto(code, shape).SerializeToString() if tensor else b"")
    proto = onnx.helper.make_node(node.kind, names, node.outputs, **node.attributes).SerializeToString()
    version = max(schema.context_dependent_function_opset_versions)
    text = schema.get_context_dependent_function_with_opset_version(version, proto, types)
    return Reader().function(onnx.FunctionProto.FromString(text))

"""oneDNN's JSON form of a graph, read and written."""

import difflib
import io
import itertools
import json
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilewright.core.errors import InvalidArgument, Unsupported, invalid, invalid_kind
from tilewright.graph.attributes import TYPES, Attribute, attribute_for
from tilewright.graph.kinds import KINDS
from tilewright.graph.op import Op, title
from tilewright.graph.tensor import UNKNOWN, LogicalTensor, read_id
from tilewright.ops.text import as_text

VERSION = "3.13.4"  # of oneDNN, whose format this is
MAX_BYTES = 64 << 20
MAX_NESTING = 16
MAX_OPS = 50_000
# JSON has no infinity, and oneDNN reads no number that overflows f32. To it this is the largest f32, which nobody
# would spell so.
INFINITY = 3.40282356e38

_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_NOTES = ("backend", "partition_id")  # oneDNN adds these attributes to its dumps of partitions
_PORTS = "input_ports", "output_ports"
_RESERVED = ("self", "kind", "inputs", "outputs", "id", "name")
_TOP_KEYS = "version engine_kind fpmath_mode fpmath_mode_apply_to_int input_ports output_ports graph"
_OP_KEYS, _TENSOR_KEYS = "id name kind attrs inputs outputs", "id dtype shape stride layout_type property_type"
_ATTRIBUTES = {name for kind in KINDS.values() for name in kind.attributes}
_NAMES: dict[type, str] = {dict: "an object", list: "a list", str: "a string"}


class Document(NamedTuple):
    ops: Sequence[Op]
    fpmath: str
    apply_to_int: bool
    input_ports: Sequence[int]
    output_ports: Sequence[int]


def check_count(ops: int) -> None:
    if ops > MAX_OPS:
        raise invalid("graph", f"at most {MAX_OPS} ops", ops)


def read(path: str | os.PathLike[str]) -> Document:
    top = _typed(_parse(_text(path)), dict, "the file")
    ops = _field(top, "graph", list, "the file")
    _check_keys(top, _TOP_KEYS, "the file")
    check_count(len(ops))
    ports = [[read_id(id, side) for id in _field(top, side, list, "the file", [])] for side in _PORTS]
    apply_to_int = str(top.get("fpmath_mode_apply_to_int", "false")).lower()
    if apply_to_int not in ("true", "false", "1", "0"):
        raise invalid("fpmath_mode_apply_to_int", "true or false", top["fpmath_mode_apply_to_int"])
    fpmath = _field(top, "fpmath_mode", str, "the file", "strict")
    return Document([*itertools.starmap(_read_op, enumerate(ops))], fpmath, apply_to_int in ("true", "1"), *ports)


def write(path: str | os.PathLike[str], document: Document, partitions: Sequence[int] = ()) -> None:
    """`partitions` has the id of each op's, for a dump."""
    if not isinstance(path, str | os.PathLike):
        raise invalid_kind("save: path", "a path", path)
    taken = {op.id for op in document.ops}
    free = (id for id in itertools.count() if id not in taken)
    top: dict[str, Any] = {
        "version": VERSION,
        "engine_kind": "cpu",
        "fpmath_mode": document.fpmath,
        "fpmath_mode_apply_to_int": str(document.apply_to_int).lower(),
        "input_ports": document.input_ports,
        "output_ports": document.output_ports,
        "graph": [_written_op(op, next(free) if op.id is None else op.id) for op in document.ops],
    }
    for op, id in zip(top["graph"], partitions):
        op["attrs"]["partition_id"] = {"type": "string", "value": str(id)}
    text = json.dumps(top, indent=1, allow_nan=False, ensure_ascii=False)  # oneDNN knows no \u
    Path(path).write_text(text + "\n", encoding="utf-8", errors="backslashreplace")


def _text(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike):
        raise invalid_kind("load: path", "a path", path)
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"cannot read it: {getattr(error, 'strerror', error)}") from None
    if len(data) > MAX_BYTES:
        raise InvalidArgument(f"expected a file of at most {MAX_BYTES >> 20} MB")
    try:
        return as_text(io.BytesIO(data), errors="strict").read()  # JSON has no comments, so the byte would be in a name
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidArgument(f"line {line}: expected JSON text in UTF-8: {error.reason}") from None


def _parse(text: str) -> Any:
    bare = np.frombuffer(_STRING.sub("", text).encode(errors="replace"), np.uint8)
    marks = bare[np.isin(bare, list(b"[]{}\n"), kind="table")]
    depths = np.cumsum(np.isin(marks, list(b"[{")).astype(np.int8) - np.isin(marks, list(b"]}")), dtype=np.int32)
    if depths.max(initial=0) > MAX_NESTING:  # the parser recurses
        line = int(np.count_nonzero(marks[: np.argmax(depths > MAX_NESTING)] == ord("\n"))) + 1
        raise InvalidArgument(f"line {line}: expected JSON nested at most {MAX_NESTING} deep")
    try:
        return json.loads(text, parse_float=_read_number, object_pairs_hook=_read_object)
    except json.JSONDecodeError as error:
        raise InvalidArgument(f"line {error.lineno}, column {error.colno}: broken JSON: {error.msg}") from None
    except InvalidArgument:
        raise
    except ValueError:  # Python refuses integers of thousands of digits
        line = text.count("\n", 0, max(re.finditer(r"\d+", text), key=lambda digits: len(digits[0])).start()) + 1
        raise InvalidArgument(f"line {line}: broken JSON: a number is too long") from None


def _read_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    for key, value in pairs:
        if found[key] is not value and found[key] != value:
            raise InvalidArgument(f"the key {key[:80]!r} comes twice in one object, with different values")
    return found


def _read_number(text: str) -> float:
    number = float(text)
    return math.copysign(math.inf, number) if abs(number) == INFINITY else number


def _typed(value: Any, kind: type, where: str) -> Any:
    if not isinstance(value, kind):
        raise invalid(where, _NAMES[kind], value)
    return value


def _field(fields: dict[str, Any], key: str, kind: type, where: str, default: Any = ...) -> Any:
    if key in fields:
        return _typed(fields[key], kind, f"{where}: {key}")
    if default is ...:
        raise InvalidArgument(f'{where}: expected the key "{key}"')
    return default


def _check_keys(fields: dict[str, Any], known: str, where: str) -> None:
    """Another key is a note, unless it was meant for something that would then get its default."""
    absent = [key for key in known.split() if key not in fields]
    for key in sorted(fields.keys() - known.split()):
        for meant in difflib.get_close_matches(key[:80].lower(), absent, 1):
            raise invalid(where, f'the key "{meant}"', key)
        if key in _ATTRIBUTES:
            raise InvalidArgument(f'{where}: expected "{key}" among the "attrs" of an op')


def _read_op(place: int, fields: Any) -> Op:
    where = f"op number {place + 1} of the file"
    id = read_id(_field(_typed(fields, dict, where), "id", object, where), f"{where}: id")
    where, attributes = f"op {id}", {}
    kind, name = _field(fields, "kind", str, where), _field(fields, "name", str, where, "")
    where = f"op {id} ({title(kind, name)})"
    _check_keys(fields, _OP_KEYS, where)
    for key, item in _field(fields, "attrs", dict, where, {}).items():
        at = f"{where}: attribute {key[:80]!r}"
        type_name = _field(_typed(item, dict, at), "type", str, at)
        if type_name not in TYPES:
            raise invalid(f"{at}: type", f"one of {', '.join(TYPES)}", type_name)
        if key in _RESERVED:
            raise Unsupported(f"{at}: an attribute cannot have this name")
        if key not in _NOTES:
            attributes[key] = Attribute(type_name).read(_field(item, "value", object, at), at)
    inputs, outputs = (
        [_read_tensor(tensor, f"{where}: {side}") for tensor in _field(fields, side, list, where)]
        for side in ("inputs", "outputs")
    )
    return Op(kind, inputs, outputs, id=id, name=name or None, **attributes)


def _read_tensor(fields: Any, where: str) -> LogicalTensor:
    id, dtype = _field(_typed(fields, dict, where), "id", object, where), _field(fields, "dtype", str, where)
    _check_keys(fields, _TENSOR_KEYS, where)
    shape, strides = (_field(fields, key, list, where, [UNKNOWN]) for key in ("shape", "stride"))
    shape = None if shape == [UNKNOWN] else shape
    layout, property = (_field(fields, key, str, where, "undef") for key in ("layout_type", "property_type"))
    if layout not in ("undef", "strided", "any", "opaque"):
        raise invalid(f"{where}: layout_type", "one of undef, strided, any, opaque", layout)
    # An opaque layout means something only to the library that chose it.
    layout, strides = ("any", None) if layout in ("any", "opaque") else (None, strides)
    try:
        return LogicalTensor(id, dtype, shape, layout, strides=strides, property=property)
    except InvalidArgument as error:
        raise InvalidArgument(f"{where}: {error}") from None


def _written_op(op: Op, id: int) -> dict[str, Any]:
    known = KINDS[op.kind].attributes if op.kind in KINDS else {}
    attributes = {
        key: {"type": (known.get(key) or attribute_for(value)).type, "value": _written(value, f"save: {op}: {key}")}
        for key, value in op.attributes.items()
    }
    inputs, outputs = ([*map(_written_tensor, tensors)] for tensors in (op.inputs, op.outputs))
    return {"id": id, "name": op.name or "", "kind": op.kind, "attrs": attributes, "inputs": inputs, "outputs": outputs}


def _written(value: Any, where: str) -> Any:
    if isinstance(value, tuple):
        return [_written(item, where) for item in value]
    if isinstance(value, float) and math.isnan(value):
        raise Unsupported(f"{where}: JSON cannot hold NaN")
    if isinstance(value, float) and math.isinf(value):
        return math.copysign(INFINITY, value)
    return int(value) if type(value) is bool else value


def _written_tensor(tensor: LogicalTensor) -> dict[str, Any]:
    # One unknown size alone is -1, to tell it from an unknown rank.
    sizes: Sequence[int | None] = [None] if tensor.shape is None else [-1] if tensor.shape == (None,) else tensor.shape
    layout, strides = "any" if tensor.layout == "any" else "strided", [UNKNOWN] * len(sizes)
    if layout != "any" and tensor.shape is not None and None not in tensor.shape:
        desc: Any = tensor.desc(sizes, "f32")
        layout, strides = ("opaque", strides) if desc.blocks else (layout, desc.strides)
    return {
        "id": tensor.id,
        "dtype": "boolean" if tensor.dtype == "bool" else tensor.dtype or "undef",
        "shape": [UNKNOWN if size is None else size for size in sizes],
        "stride": strides,
        "layout_type": layout,
        "property_type": tensor.property,
    }

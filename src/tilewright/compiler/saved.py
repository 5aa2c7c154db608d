"""The stored form of a Program: its traced operations as plain data, so that no class's name or place is part of it.

An entry is `(tag, contents)`. A field that an older form lacks takes its default, and an unknown one is refused. Early
releases pass over an unknown field, so one that changes results needs a new `VERSION`.
"""

import collections
import dataclasses
import functools
import pkgutil
from typing import Any

import numpy as np

from tilewright import primitives
from tilewright.compiler.tracing.signature import Signature
from tilewright.core.arrays import aligned_bytes, describe, strided
from tilewright.core.desc import Desc
from tilewright.core.dims import Call, Symbol, Symbolic
from tilewright.core.dtypes import DType, named
from tilewright.core.errors import Unsupported
from tilewright.core.locks import imported
from tilewright.core.memory import Memory
from tilewright.core.quantized import Quantized
from tilewright.core.sparse import Sparse
from tilewright.core.tree import Composite
from tilewright.primitives.attention.function import Function
from tilewright.primitives.base.dropout import Dropout
from tilewright.primitives.base.graph import Graph, Node, Requirement, Value
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.base.post import PostOp
from tilewright.primitives.control.blocks import Block
from tilewright.primitives.movement.indexing import Span

VERSION = 2

_CLASSES: dict[str, type] = {"node": Node, "requirement": Requirement, "span": Span, "symbol": Symbol, "call": Call}
_CLASSES |= {"graph": Graph, "desc": Desc, "quantized": Quantized, "dropout": Dropout, "sparse": Sparse}
_CLASSES |= {"function": Function, "block": Block}
_STORED_AS: dict[tuple[type, str], str] = {(Symbol, "hint"): "typical"}  # a renamed field keeps its stored name


@functools.cache
def _load_operations() -> None:
    for module in pkgutil.walk_packages(primitives.__path__, f"{primitives.__name__}."):
        imported(module.name)


def _tags() -> dict[str, Any]:
    _load_operations()

    def named_classes(base: type[Composite]) -> dict[str, Any]:
        tag = vars(base).get("tag", vars(base).get("name"))
        found = {tag: base} if tag else {}
        return found | {name: kind for child in base.__subclasses__() for name, kind in named_classes(child).items()}

    posts = {f"post {name}": kind for name, kind in named_classes(PostOp).items()}
    return _CLASSES | named_classes(Operation) | posts


def _fields(kind: Any) -> dict[str, str]:
    """The attribute for each stored name."""
    names = kind._fields if issubclass(kind, tuple) else [field.name for field in dataclasses.fields(kind)]
    return {_STORED_AS.get((kind, name), name): name for name in names}


def encode(signature: Signature) -> tuple[int, Any]:
    return VERSION, plain((signature.graph, signature.names, signature.inputs, signature.outputs))


def decode(version: int, stored: Any) -> Signature:
    if version > VERSION:
        raise Unsupported(f"pickle: this Program has format {version}, and this release reads up to {VERSION}")
    return Signature(*built(stored))


def plain(whole: Any) -> Any:
    tags, numbers = {kind: tag for tag, kind in _tags().items()}, dict[Value, int]()

    def plain(item: Any) -> Any:
        if isinstance(item, Value):
            return "value", (numbers.setdefault(item, len(numbers)), plain(item.shape), str(item.dtype), item.is_weak)
        if type(item) in tags:
            fields = item._asdict() if hasattr(item, "_asdict") else vars(item)
            return tags[type(item)], {_STORED_AS.get((type(item), n), n): plain(x) for n, x in fields.items()}
        if isinstance(item, np.ndarray | Memory):
            return "data", _logical(item)
        if isinstance(item, DType):
            return "dtype", str(item)
        if isinstance(item, Symbolic):
            return "symbolic", plain(dict(item.terms))
        if isinstance(item, dict):
            return "dict", [(plain(key), plain(value)) for key, value in item.items()]
        if isinstance(item, tuple | list):
            kind = type(item) if hasattr(item, "_make") else "tuple" if isinstance(item, tuple) else "list"
            return kind, [*map(plain, item)]
        return item

    return plain(whole)


def built(stored: Any) -> Any:
    """It also reads what has been through JSON: lists for tuples, and a named tuple's fields for its class."""
    tags, values = _tags(), dict[int, Value]()

    def built(item: Any) -> Any:
        if not isinstance(item, tuple | list):
            return item
        match item:
            case "value", (number, shape, dtype, is_weak):
                return values.setdefault(number, Value(built(shape), named(dtype), is_weak))
            case "data", (shape, dtype, data):
                return _constant(Desc.dense(shape, named(dtype)), data)
            case "dtype", name:
                return named(name)
            case "symbolic", terms:
                return Symbolic(built(terms))
            case "dict", pairs:
                return {built(key): built(value) for key, value in pairs}
            case "tuple", items:
                return tuple(map(built, items))
            case "list", items:
                return [*map(built, items)]
            case dict(fields), items:
                return collections.namedtuple(**fields)._make(map(built, items))  # type: ignore[attr-defined]
            case named_tuple, list(items):
                return named_tuple._make(map(built, items))
        tag, contents = item
        if tag not in tags:
            raise Unsupported(f"pickle: this Program uses {tag!r}, which this release lacks")
        kind, names = tags[tag], _fields(tags[tag])
        if unknown := contents.keys() - names.keys():
            raise Unsupported(f"pickle: this Program uses {min(unknown)!r} of {tag!r}, which this release lacks")
        fields = {names[name]: built(contents[name]) for name in names if name in contents}  # JSON has no order
        if issubclass(kind, tuple) or kind is Graph:
            return kind(**fields)
        instance = object.__new__(kind)
        vars(instance).update(fields)
        return instance

    return built(stored)


def _logical(data: Any) -> tuple[tuple[int, ...], str, bytes]:
    """Row-major and little-endian, with 4-bit values two to a byte."""
    array = np.asarray(data)
    dtype = describe(array, "constant").dtype.logical
    if dtype.bits == 4:
        packed = Memory(Desc.dense(array.shape, dtype))
        packed.assign(array)
        array = packed.buffer
    return data.shape, str(dtype), array.tobytes()


def _constant(desc: Desc, data: bytes) -> Any:
    buffer = aligned_bytes(len(data))
    buffer[:] = np.frombuffer(data, np.uint8)
    return strided(buffer, desc) if desc.is_array else Memory(desc, buffer)

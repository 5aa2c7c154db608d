"""Ops that move values, or only stand in the graph."""

from typing import Any

from tilewright.api import movement, operations
from tilewright.graph.attributes import Attribute
from tilewright.graph.kinds.kind import OpContext, kind

_MANY = (0, 1 << 16)


@kind("StaticReshape", shape=Attribute("s64[]"), special_zero=Attribute("bool"))
def _reshape(call: OpContext, src: Any) -> Any:
    copied = dict(enumerate(src.shape)) if call["special_zero"] else {}
    return src.reshape([size or copied.get(axis, 0) for axis, size in enumerate(call["shape"])])


@kind("StaticTranspose", order=Attribute("s64[]"))
def _transpose(call: OpContext, src: Any) -> Any:
    return src.transpose(call["order"])


@kind("Concat", (1, _MANY[1]), axis=Attribute("s64"))
def _concat(call: OpContext, *srcs: Any) -> Any:
    return movement.concat(srcs, call["axis"], dtype=call.dtype)


@kind("GenIndex", axis=Attribute("s64"))
def _gen_index(call: OpContext, src: Any) -> Any:
    call.pass_over(src)  # but for its shape
    return movement.iota(src.shape, call["axis"], dtype=call.dtype)


@kind("TypeCast")
def _type_cast(call: OpContext, src: Any) -> Any:
    return operations.reorder(src, dtype=call.dtype)


@kind("Reorder")
def _reorder(call: OpContext, src: Any) -> Any:
    """A layout shows only at an output, and every output is given the one that it declares."""
    return src


@kind("End", 1, 0)
def _end(call: OpContext, src: Any) -> Any:
    return src


kind("Wildcard", _MANY, _MANY, lambda *_: "it stands for an op of the caller's")(lambda *_: ())

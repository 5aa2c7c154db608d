"""Ops that move values, or only stand in the graph."""

from typing import Any

from tilewright.api import movement, operations
from tilewright.graph.attributes import Attribute
from tilewright.graph.kinds.kind import OpContext, kind

_MANY = (0, 1 << 16)


@kind("StaticReshape", shape=Attribute("s64[]"), special_zero=Attribute("bool"))
def _reshape(ctx: OpContext, src: Any) -> Any:
    copied = dict(enumerate(src.shape)) if ctx["special_zero"] else {}
    return src.reshape([size or copied.get(axis, 0) for axis, size in enumerate(ctx["shape"])])


@kind("StaticTranspose", order=Attribute("s64[]"))
def _transpose(ctx: OpContext, src: Any) -> Any:
    return src.transpose(ctx["order"])


@kind("Concat", (1, _MANY[1]), axis=Attribute("s64"))
def _concat(ctx: OpContext, *srcs: Any) -> Any:
    return movement.concat(srcs, ctx["axis"], dtype=ctx.dtype)


@kind("GenIndex", axis=Attribute("s64"))
def _gen_index(ctx: OpContext, src: Any) -> Any:
    ctx.ignore(src)  # but for its shape
    return movement.iota(src.shape, ctx["axis"], dtype=ctx.dtype)


@kind("TypeCast")
def _type_cast(ctx: OpContext, src: Any) -> Any:
    return operations.reorder(src, dtype=ctx.dtype)


@kind("End", 1, 0)
@kind("Reorder")
def _identity(ctx: OpContext, src: Any) -> Any:
    """A layout shows only at an output, and every output is given the one that it declares."""
    return src


kind("Wildcard", _MANY, _MANY, lambda *_: "it stands for an op of the caller's")(lambda *_: ())

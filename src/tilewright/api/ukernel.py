"""The batch-reduce GEMM and its packing routine, for people who write their own loops."""

import functools
from typing import Any, Unpack

from tilewright.api.keywords import Keywords
from tilewright.api.operations import gather, inner_product, reorder
from tilewright.api.post import binary
from tilewright.api.programs import compile
from tilewright.core.desc import Desc, transposed
from tilewright.core.devices import HOST
from tilewright.core.dims import Shape
from tilewright.core.dtypes import as_dtype
from tilewright.core.errors import invalid_kind
from tilewright.core.quantized import Quantized
from tilewright.core.settings import FPMATH_MODES
from tilewright.engine.machine import Machine, machine_for
from tilewright.primitives.base.checks import Checker

__all__ = ["brgemm", "pack", "packed_desc"]

# An inner product over channels and one spatial axis is this very sum. These are the axes that it sees.
_OF_A, _OF_B = (1, 2, 0), (2, 1, 0)


def brgemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: float = 1,
    bias: Any = None,
    pairs: Any = None,
    **keywords: Unpack[Keywords],
) -> Any:
    """Computes a batch-reduce GEMM: `alpha * sum(a[i] @ b[i]) + c + bias`.

    Args:
        a, b: (batch, M, K) and (batch, K, N). Their strides take the place of oneDNN's leading dimensions and offsets.
        c, bias: (M, N) and (N,).
        pairs: integers of shape (batch, 2), which say which block of `a` meets which of `b`. Those blocks are copied.
        keywords: the shared ones, in `help(tw)`. `out=c` accumulates.
    Returns: (M, N).
    """
    ask = Checker("brgemm", [])
    a_shape, b_shape = _shape(ask, "a", a, "(batch, M, K)"), _shape(ask, "b", b, "(batch, K, N)")
    ask.equal(b_shape[1], a_shape[2], "b", f"{a_shape[2]} rows in a block, as many as a {a_shape} has columns", b_shape)
    if pairs is None:
        ask.equal(b_shape[0], a_shape[0], "b", f"{a_shape[0]} blocks, as many as a {a_shape} has", b_shape)
    elif getattr(pairs, "shape", ())[1:] != (2,):
        raise ask.error("pairs", "an array of shape (batch, 2)", getattr(pairs, "shape", pairs))
    elif not hasattr(pairs, "__getitem__"):
        raise invalid_kind("brgemm: pairs", "an array", pairs)
    else:
        a, b = _picked(a, pairs[:, 0]), _picked(b, pairs[:, 1])
    steps = [] if c is None else [binary(c, "add")]
    if ask.number("alpha", alpha) != 1:
        steps, bias = [binary(float(alpha), "mul"), *steps, *[binary(bias, "add")] * (bias is not None)], None
    if steps:
        post = () if keywords.get("post") is None else keywords["post"]
        keywords["post"] = [*steps, *post] if isinstance(post, list | tuple) else post
    return inner_product(transposed(a, _OF_A), transposed(b, _OF_B), bias, **keywords)


def packed_desc(b: Any, a_dtype: object = None, *, fpmath: str | None = None) -> Desc:
    """Finds the layout in which `brgemm` reads `b` without packing it, on this processor.

    Args:
        b: an array, a `Quantized` or a `Desc`, of shape (batch, K, N).
        a_dtype, fpmath: the type of `a`, by default that of `b`, and the `fpmath` that `brgemm` will be given.
    Returns: a `tw.Desc`.
    """
    ask, b = Checker("pack", []), b.values if isinstance(b, Quantized) else b
    shape, dtype = _shape(ask, "b", b, "(batch, K, N)"), getattr(b, "desc", b).dtype
    fpmath = None if fpmath is None else ask.choice("fpmath", fpmath, FPMATH_MODES)
    types = as_dtype(dtype if a_dtype is None else a_dtype, "pack: a_dtype"), as_dtype(dtype, "pack: b")
    return _packed_desc(shape, *types, fpmath, machine_for(HOST))


def pack(b: Any, a_dtype: object = None, *, fpmath: str | None = None) -> Any:
    """Prepacks `b` for `brgemm`, in panels as wide as this processor's register tile.

    Returns a copy in the layout `packed_desc(b, a_dtype, fpmath=fpmath)`. Of a `Quantized`, the values are packed.
    """
    if isinstance(b, Quantized):
        return Quantized(pack(b.values, a_dtype, fpmath=fpmath), b.scale, b.zero_point, group=b.group)
    return reorder(b, packed_desc(b, a_dtype, fpmath=fpmath))


@functools.lru_cache(256)
def _packed_desc(shape: Shape, a_dtype: str, b_dtype: str, fpmath: str | None, _: Machine) -> Desc:
    batch, k, n = shape
    a, b = Desc((batch, "M", k), a_dtype).permuted(_OF_A), Desc((n, k, batch), b_dtype, "any")
    # The reference engine resolves layouts as the others do, and generates no code.
    weights: Desc = compile(functools.partial(inner_product, fpmath=fpmath), a, b, engine="reference").inputs[1]
    return weights.permuted(_OF_B)


def _shape(ask: Checker, name: str, operand: Any, expected: str) -> Shape:
    if not hasattr(operand, "shape"):
        raise invalid_kind(f"{ask.operation}: {name}", "an array", operand)
    if len(shape := tuple(operand.shape)) != 3:
        raise ask.error(name, f"a shape {expected}", shape)
    return shape


def _picked(blocks: Any, indices: Any) -> Any:
    """The blocks at `indices`. Quantized ones stay so, unless their scales differ from block to block."""
    parts = (blocks.scale, blocks.zero_point) if isinstance(blocks, Quantized) else ()
    if parts and all(getattr(part, "shape", ())[:1] in ((), (1,)) for part in parts):
        return Quantized(gather(blocks.values, indices), *parts, group=blocks.group)
    return gather(blocks, indices)

"""The keywords that mean the same on every operation. The package's docstring describes them to users."""

from collections.abc import Sequence
from typing import Any, TypedDict

from tilewright.core.dtypes import DType, as_dtype
from tilewright.core.errors import InvalidArgument, invalid
from tilewright.core.quantized import Quantized
from tilewright.core.settings import FPMATH_MODES
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.dropout import Dropout
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.base.post import PostEltwise, PostOp


class Keywords(TypedDict, total=False):
    post: Sequence[str | PostOp] | None
    dtype: object
    dst_scale: Any
    dst_zero_point: Any
    out: Any
    fpmath: str | None
    accumulation: str | None
    rounding: str | None
    seed: Any
    dropout: Dropout | None


_KNOWN = Keywords.__optional_keys__
_RARE = {"fpmath", "accumulation", "rounding", "seed", "dropout"}
ACCUMULATION_MODES = ("strict", "relaxed", "any", "f32", "f16", "s32")
_WITH_DROPOUT = ("matmul", "eltwise", "softmax", "log_softmax", "attention")


def apply_keywords(operation: Operation, keywords: Keywords) -> tuple[DType | None, Any]:
    """Stores them in the op, except for the result's type and the array to write, which it returns."""
    name = operation.name
    if not keywords.keys() <= _KNOWN:
        raise InvalidArgument(f"{name}: {min(keywords.keys() - _KNOWN)}: expected a keyword that it takes, got another")
    if not _RARE.isdisjoint(keywords):
        _apply_modes(operation, keywords)
    out, dtype, post = keywords.get("out"), keywords.get("dtype"), keywords.get("post")
    if post is not None:
        if not isinstance(post, list | tuple) or not all(isinstance(step, str | PostOp) for step in post):
            raise invalid(f"{name}: post", "a list of eltwise names and tw.post steps", post)
        operation.post = tuple(PostEltwise(step) if isinstance(step, str) else step for step in post)
    scale: Any = keywords.get("dst_scale")
    zero_point = keywords.get("dst_zero_point")
    if scale is not None or zero_point is not None:
        if isinstance(out, Quantized):
            raise InvalidArgument(f"{name}: dst_scale: expected none, since out is a Quantized and has its own")
        if dtype is None and out is None:
            raise InvalidArgument(f"{name}: dst_scale: expected dtype or out beside it, got neither")
        scale = 1.0 if scale is None else scale
        operation.dst_scale, operation.dst_zero_point = scale, zero_point
    if isinstance(out, Quantized):
        operation.dst_scale, operation.dst_zero_point, operation.dst_group = out.scale, out.zero_point, out.group
        out = out.values
    return None if dtype is None else as_dtype(dtype, f"{name}: dtype"), out


def _apply_modes(operation: Operation, keywords: Keywords) -> None:
    ask = Checker(operation.name, [])
    if (fpmath := keywords.get("fpmath")) is not None:
        operation.fpmath = ask.choice("fpmath", fpmath, FPMATH_MODES)
    if (accumulation := keywords.get("accumulation")) is not None:
        ask.choice("accumulation", accumulation, ACCUMULATION_MODES)  # each only permits, and a wide sum is as quick

    rounding, seed = keywords.get("rounding"), keywords.get("seed")
    if rounding is not None and ask.choice("rounding", rounding, ("environment", "stochastic")) == "stochastic":
        if seed is None:
            raise ask.error("seed", "an integer, for stochastic rounding", seed)
        operation.seed = seed
    elif seed is not None:
        raise ask.error("rounding", '"stochastic", since there is a seed', rounding)

    if (dropout := keywords.get("dropout")) is not None:
        if operation.name not in _WITH_DROPOUT:
            raise ask.error("dropout", f"none, since only {', '.join(_WITH_DROPOUT)} take it", dropout)
        if not isinstance(dropout, Dropout):
            raise ask.error("dropout", "a tw.Dropout", dropout)
        operation.dropout = dropout

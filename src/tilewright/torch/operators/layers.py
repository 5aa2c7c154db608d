"""Matrix products and attention."""

from typing import Any

import tilewright as tw
from tilewright.torch.operators.arithmetic import times
from tilewright.torch.operators.promotion import fitted, wide
from tilewright.torch.operators.rule import AtenContext, need, need_floats, rule


@rule("mm.default bmm.default mv dot vdot")
def _product(ctx: AtenContext, a: Any, b: Any, /) -> Any:
    need_floats(ctx, a, b)
    return tw.matmul(a, b, dtype=ctx.dtype)


@rule("addmm.default baddbmm.default")
def _product_and_sum(ctx: AtenContext, bias: Any, a: Any, b: Any, /, beta: Any, alpha: Any) -> Any:
    need_floats(ctx, bias, a, b)
    need(isinstance(alpha, int | float) and isinstance(beta, int | float), "a fixed alpha and beta")
    need(alpha != 0, "an alpha other than 0")  # whether a NaN then shows depends on which library torch calls
    alpha, beta = fitted(alpha, wide(ctx.dtype)), fitted(beta, wide(ctx.dtype))
    bias = None if beta == 0 else times(ctx, bias, beta)  # torch then ignores its NaNs
    if alpha == 1:
        return tw.matmul(a, b, bias, dtype=ctx.dtype)
    scaled = times(ctx, tw.matmul(a, b, dtype=wide(ctx.dtype)), alpha)
    return tw.binary(scaled, 0 if bias is None else bias, "add", dtype=ctx.dtype)


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(ctx: AtenContext, query: Any, key: Any, value: Any, is_causal: bool, attn_mask: Any, scale: Any) -> Any:
    return tw.attention(query, key, value, mask=attn_mask, causal=is_causal, scale=scale, return_stats=True)


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    ctx: AtenContext,
    grad_out: Any,
    query: Any,
    key: Any,
    value: Any,
    out: Any,
    logsumexp: Any,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Any,
    scale: Any,
) -> Any:
    need(dropout_p == 0, "attention without dropout")
    settings = {"mask": attn_mask, "causal": is_causal, "scale": scale}
    return tw.backward.attention(grad_out, query, key, value, **settings, dst=out, stats=logsumexp)[:3]

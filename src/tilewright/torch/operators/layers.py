"""Matrix products and attention."""

from typing import Any

import tilewright.api.operations as tw
from tilewright.api import backward
from tilewright.api.attention import attention
from tilewright.torch.operators.arithmetic import times
from tilewright.torch.operators.promotion import fitted, wide
from tilewright.torch.operators.rule import AtenContext, need, need_floats, rule


@rule("mm.default bmm.default mv dot")
def _product(call: AtenContext, a: Any, b: Any, /) -> Any:
    need_floats(call, a, b)
    return tw.matmul(a, b, dtype=call.dtype)


@rule("addmm.default baddbmm.default")
def _product_and_sum(call: AtenContext, bias: Any, a: Any, b: Any, /, beta: Any, alpha: Any) -> Any:
    need_floats(call, bias, a, b)
    need(isinstance(alpha, int | float) and isinstance(beta, int | float), "a fixed alpha and beta")
    need(alpha != 0, "an alpha other than 0")  # whether a NaN then shows depends on which library torch calls
    alpha, beta = fitted(alpha, wide(call.dtype)), fitted(beta, wide(call.dtype))
    bias = None if beta == 0 else times(call, bias, beta)  # torch then ignores its NaNs
    if alpha == 1:
        return tw.matmul(a, b, bias, dtype=call.dtype)
    scaled = times(call, tw.matmul(a, b, dtype=wide(call.dtype)), alpha)
    return tw.binary(scaled, 0 if bias is None else bias, "add", dtype=call.dtype)


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(call: AtenContext, query: Any, key: Any, value: Any, is_causal: bool, attn_mask: Any, scale: Any) -> Any:
    return attention(query, key, value, mask=attn_mask, causal=is_causal, scale=scale, return_stats=True)


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    call: AtenContext,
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
    return backward.attention(grad_out, query, key, value, **settings, dst=out, stats=logsumexp)[:3]

"""Matrix products and attention."""

from typing import Any

import tilewright.api.operations as tw
from tilewright.api import backward
from tilewright.api.attention import attention
from tilewright.torch.operators.pointwise import times
from tilewright.torch.operators.rule import Call, need, rule, wide


@rule("mm.default bmm.default mv dot")
def _product(call: Call, a: Any, b: Any, bias: Any = None) -> Any:
    need(call.dtype.is_float, "a product of floats")
    return tw.matmul(a, b, bias, dtype=call.dtype)


@rule("addmm.default baddbmm.default")
def _product_and_sum(call: Call, bias: Any, a: Any, b: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    need(isinstance(alpha, int | float) and isinstance(beta, int | float), "fixed factors")
    bias = None if beta == 0 else times(call, bias, beta)  # torch then ignores its NaNs
    if alpha == 1:
        return _product(call, a, b, bias)
    need(call.dtype.is_float, "a product of floats")
    scaled = times(call, tw.matmul(a, b, dtype=wide(call.dtype)), alpha)
    return tw.binary(scaled, 0 if bias is None else bias, "add", dtype=call.dtype)


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    call: Call, q: Any, k: Any, v: Any, p: float = 0, causal: bool = False, attn_mask: Any = None, scale: Any = None
) -> Any:
    need(p == 0, "attention without dropout")
    return attention(q, k, v, mask=attn_mask, causal=causal, scale=scale, return_stats=True)


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(call: Call, diff: Any, *arguments: Any, attn_mask: Any = None, scale: Any = None) -> Any:
    q, k, v, dst, stats, p, causal = arguments
    need(p == 0, "attention without dropout")
    return backward.attention(diff, q, k, v, mask=attn_mask, causal=causal, scale=scale, dst=dst, stats=stats)[:3]

"""The operators that torch spells out in others before we see them.

Only those whose parts we translate are listed: any other is better left whole, for torch's own kernel.
"""

import functools
from typing import Any

import torch
from torch._decomp import get_decompositions

aten, F = torch.ops.aten, torch.nn.functional
_SPELLED_OUT = """
    _euclidean_dist _fused_rms_norm _fused_rms_norm_backward _log_softmax_backward_data
    _prelu_kernel_backward _softmax_backward_data _weight_norm_interface addcdiv addcmul addmv addr aminmax
    binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits celu count_nonzero
    cudnn_batch_norm cudnn_batch_norm_backward elu_backward glu glu_backward hardshrink hardsigmoid_backward
    hardswish_backward hardtanh_backward huber_loss huber_loss_backward isinf isneginf isposinf leaky_relu_backward lerp
    linalg_vector_norm log_sigmoid_backward log_sigmoid_forward logit logsumexp mse_loss mse_loss_backward nan_to_num
    native_dropout_backward nll_loss2d_forward nll_loss_forward pixel_shuffle pixel_unshuffle sgn sigmoid_backward
    smooth_l1_loss smooth_l1_loss_backward softplus_backward softshrink tanh_backward threshold xlogy
"""


@functools.cache
def decompositions() -> dict[Any, Any]:
    table = get_decompositions([getattr(aten, name) for name in _SPELLED_OUT.split()])
    return table | {
        aten.native_dropout.default: _dropout,
        aten._native_multi_head_attention.default: _multi_head_attention,
        aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    }


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    """With eager mode's very draws. They need nothing of `x`, so they do not cut a program in two."""
    if train is False or not isinstance(p, float) or not 0 < p < 1:
        return NotImplemented
    kept = aten.bernoulli.p(torch.empty(x.shape, dtype=torch.bool, device=x.device), 1 - p)
    return x * kept * (1 / (1 - p)), kept


def _attended(sources: Any, heads: int, parameters: Any, mask: Any, mask_type: int | None) -> Any:
    """The result and the probabilities. A mask is true where it hides; of type 1, it has a row for each sequence."""
    weights, bias, *projection = parameters
    q, k, v = (
        torch.unflatten(F.linear(*operands), -1, (heads, -1)).transpose(1, 2)
        for operands in zip(sources, weights.chunk(3), bias.chunk(3))
    )
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask).bool(), -torch.inf)
    probabilities = scores.softmax(-1)
    return F.linear((probabilities @ v).transpose(1, 2).flatten(2), *projection), probabilities


def _multi_head_attention(q: Any, k: Any, v: Any, _: int, heads: int, *arguments: Any) -> Any:
    """What nn.MultiheadAttention runs as one operator in inference."""
    mask, needs_weights, averages, mask_type = arguments[4:] + (None, True, True, None)[len(arguments) - 4 :]
    result, weights = _attended((q, k, v), heads, arguments[:4], mask, mask_type)
    return result, (weights.mean(1) if averages else weights) if needs_weights else None


def _encoder_layer(x: Any, width: int, heads: int, *arguments: Any) -> Any:
    """Likewise for nn.TransformerEncoderLayer."""
    uses_gelu, is_norm_first, eps = arguments[4:7]
    first_norm, second_norm, up, down = (arguments[start : start + 2] for start in range(7, 15, 2))
    mask, mask_type = [*arguments[15:], None, None][:2]

    def attend(y: Any) -> Any:
        return _attended((y, y, y), heads, arguments[:4], mask, mask_type)[0]

    def feed(y: Any) -> Any:
        return F.linear((F.gelu if uses_gelu else F.relu)(F.linear(y, *up)), *down)

    for block, (scale, shift) in (attend, first_norm), (feed, second_norm):
        normalise = functools.partial(F.layer_norm, normalized_shape=(width,), weight=scale, bias=shift, eps=eps)
        x = x + block(normalise(x)) if is_norm_first else normalise(x + block(x))
    return x

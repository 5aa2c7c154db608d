"""The operators that torch decomposes into others before we see them.

Only those whose parts we translate are listed: any other is better left whole, for torch's own kernel.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions

from tilewright.torch.operators.promotion import cast, wide
from tilewright.torch.operators.rule import type_of
from tilewright.torch.sizes import example_of
from tilewright.torch.translation import FLOATS

aten, F = torch.ops.aten, torch.nn.functional
_DECOMPOSED = """
    _chunk_cat _euclidean_dist _fused_rms_norm _fused_rms_norm_backward _log_softmax_backward_data
    _prelu_kernel_backward _softmax_backward_data _unsafe_masked_index _unsafe_masked_index_put_accumulate
    _weight_norm_interface addcdiv addcmul addmv addr affine_grid_generator aminmax binary_cross_entropy_backward
    binary_cross_entropy_with_logits block_diag celu col2im count_nonzero cudnn_batch_norm cudnn_batch_norm_backward
    diag_embed diagonal_backward dist elu_backward frac glu glu_backward hardshrink hardsigmoid_backward
    hardswish_backward hardtanh_backward huber_loss huber_loss_backward im2col isinf isneginf isposinf
    leaky_relu_backward lerp linalg_cross linalg_vector_norm linspace log_sigmoid_backward log_sigmoid_forward logit
    logspace logsumexp mse_loss mse_loss_backward mvlgamma nan_to_num nansum narrow_copy native_dropout_backward
    nll_loss2d_forward nll_loss_forward norm pixel_shuffle pixel_unshuffle renorm rot90 sgn sigmoid_backward
    smooth_l1_loss soft_margin_loss softplus_backward softshrink special_entr special_xlog1py tanh_backward trace xlogy
"""


@functools.cache
def decompositions() -> dict[Any, Any]:
    table = get_decompositions([getattr(aten, name) for name in _DECOMPOSED.split()])
    patched: dict[Any, Any] = {aten.addmv.default: _addmv, aten.celu.default: _celu}
    patched[aten._weight_norm_interface.default] = _weight_norm
    patched |= dict.fromkeys((aten.huber_loss_backward.default, aten.mse_loss_backward.default), _loss_backward)
    patched |= dict.fromkeys(get_decompositions([aten.linspace, aten.logspace]), _spaced)
    table |= {target: functools.partial(function, table[target]) for target, function in patched.items()}
    return table | {
        aten.bernoulli.p: _bernoulli,
        aten.embedding_renorm.default: _renormed_rows,
        aten.native_dropout.default: _dropout,
        aten.smooth_l1_loss_backward.default: _smooth_l1_loss_backward,
        aten._native_multi_head_attention.default: _multi_head_attention,
        aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    }


def _addmv(usual: Callable[..., Any], *operands: torch.Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    """With an alpha of 0, torch's kernel hides the product's NaNs."""
    return NotImplemented if alpha == 0 else usual(*operands, beta=beta, alpha=alpha)


def _celu(usual: Callable[..., Any], x: torch.Tensor, alpha: Any = 1.0) -> Any:
    """With an alpha of 0, torch's kernel raises an error."""
    return NotImplemented if alpha == 0 else usual(x, alpha)


def _spaced(usual: Callable[..., Any], *arguments: Any, dtype: torch.dtype | None = None, **keywords: Any) -> Any:
    """Torch's kernels round the steps to integers otherwise, and take a negative base."""
    is_plain = dtype in (None, *FLOATS) and all(base > 0 for base in arguments[3:])
    return usual(*arguments, dtype=dtype, **keywords) if is_plain else NotImplemented


def _renormed_rows(weight: torch.Tensor, indices: torch.Tensor, max_norm: float, norm_type: float) -> Any:
    rows = weight[indices]
    norms = torch.linalg.vector_norm(rows, norm_type, -1, keepdim=True)
    return weight.index_put([indices], torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows))


def _weight_norm(usual: Callable[..., Any], v: torch.Tensor, g: torch.Tensor, dim: int = 0) -> Any:
    """The gradient's kernel wants the norms of f16 in f32, as those of bf16 are."""
    real = torch.promote_types(g.dtype, torch.float32)
    weights, norms = usual(v.to(real), g.to(real), dim)
    return weights.to(v.dtype), norms


def _loss_backward(usual: Callable[..., Any], diff: torch.Tensor, x: torch.Tensor, *arguments: Any) -> Any:
    """Torch's decompositions divide by the number of elements."""
    return torch.zeros_like(x) if x.numel() == 0 else usual(diff, x, *arguments)


def _bernoulli(x: torch.Tensor, p: float, **keywords: Any) -> Any:
    """It stands for `bernoulli_`, as in every dropout. That fills memory in order, and this one goes by the axes."""
    return NotImplemented if x.is_contiguous() else _drawn(x, p, x.dtype, **keywords)


def _drawn(like: torch.Tensor, p: float, dtype: torch.dtype, **keywords: Any) -> Any:
    """Ones and zeros, in the order of this tensor's memory."""
    order = example_of(like).order
    blank = torch.empty([like.shape[axis] for axis in order], dtype=dtype, device=like.device)
    drawn = aten.bernoulli.p(blank, p, **keywords)
    return drawn if order == tuple(range(like.ndim)) else drawn.permute([*map(order.index, range(like.ndim))])


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    """With eager mode's very draws. They need nothing of `x`, so they do not cut a program in two."""
    if train is False or not isinstance(p, int | float) or not 0 < p <= 1 or x.dtype not in FLOATS:
        return NotImplemented
    if p == 1:  # which draws nothing
        return x * 0, torch.zeros_like(x, dtype=torch.bool)
    kept, dtype = _drawn(torch.empty_like(x), 1 - p, torch.bool), type_of(x)
    return x * kept * cast(1 / cast(1 - p, wide(dtype)), dtype), kept


def _smooth_l1_loss_backward(diff: Any, x: torch.Tensor, target: torch.Tensor, reduction: int, beta: float) -> Any:
    """Torch's own decomposition gives 0 for NaN."""
    derivative = ((x - target) / beta).clamp(-1, 1)
    return derivative * (diff / x.numel() if reduction == 1 else diff)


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

"""The operators that torch spells out in others before we see them.

Only those whose parts we translate are listed: any other is better left whole, for torch's own kernel.
"""

import functools
from typing import Any

import torch
from torch._decomp import get_decompositions

aten = torch.ops.aten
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
    return table | {aten.native_dropout.default: _dropout}


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    """With eager mode's very draws. They need nothing of `x`, so they do not cut a program in two."""
    if train is False or not isinstance(p, float) or not 0 < p < 1:
        return NotImplemented
    kept = aten.bernoulli.p(torch.empty(x.shape, dtype=torch.bool, device=x.device), 1 - p)
    return x * kept * (1 / (1 - p)), kept

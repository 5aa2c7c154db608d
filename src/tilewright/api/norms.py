"""Reductions and normalisations."""

from collections.abc import Sequence
from typing import Any, Unpack

from tilewright.api.keywords import Keywords
from tilewright.api.submit import submit
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.reductions.lrn import Lrn
from tilewright.primitives.reductions.norm import BatchNorm, GroupNorm, LayerNorm, Norm, RmsNorm
from tilewright.primitives.reductions.reduce import ReduceOp

__all__ = ["batch_norm", "group_norm", "layer_norm", "lrn", "reduce", "rms_norm"]


def reduce(
    src: Any,
    algorithm: str,
    axis: int | Sequence[int] | None = None,
    *,
    keepdims: bool = False,
    p: float = 2,
    eps: float = 0,
    **keywords: Unpack[Keywords],
) -> Any:
    """`algorithm` is "sum", "mean", "mul", "max", "min", "argmax", "argmin", or one of oneDNN's four "norm_lp_...".

    `axis` is one axis, several, or None for all. `p` and `eps` are for the norms.
    """
    return submit(ReduceOp(src, algorithm, axis, keepdims, p, eps), keywords)


def layer_norm(
    src: Any,
    scale: Any = None,
    shift: Any = None,
    *,
    mean: Any = None,
    variance: Any = None,
    eps: float = 1e-5,
    return_stats: bool = False,
    **keywords: Unpack[Keywords],
) -> Any:
    """Over the last axis. `return_stats` gives `(dst, mean, variance)`; the statistics have the other axes."""
    return _normalise(LayerNorm(src, scale, shift, mean, variance, eps), return_stats, keywords)


def rms_norm(
    src: Any,
    scale: Any = None,
    *,
    mean_square: Any = None,
    eps: float = 1e-5,
    return_stats: bool = False,
    **keywords: Unpack[Keywords],
) -> Any:
    """Over the last axis, without centring. `return_stats` gives `(dst, mean_square)`."""
    return _normalise(RmsNorm(src, scale, variance=mean_square, eps=eps), return_stats, keywords)


def group_norm(
    src: Any,
    groups: int,
    scale: Any = None,
    shift: Any = None,
    *,
    mean: Any = None,
    variance: Any = None,
    eps: float = 1e-5,
    return_stats: bool = False,
    **keywords: Unpack[Keywords],
) -> Any:
    """Over each group of neighbouring channels of each image. The statistics are (N, groups)."""
    return _normalise(GroupNorm(src, scale, shift, mean, variance, eps, groups), return_stats, keywords)


def batch_norm(
    src: Any,
    scale: Any = None,
    shift: Any = None,
    *,
    mean: Any = None,
    variance: Any = None,
    eps: float = 1e-5,
    return_stats: bool = False,
    **keywords: Unpack[Keywords],
) -> Any:
    """Over every axis but the channels. Without `mean` and `variance` it computes them; the variance is biased."""
    return _normalise(BatchNorm(src, scale, shift, mean, variance, eps), return_stats, keywords)


def lrn(
    src: Any,
    size: int,
    *,
    alpha: float,
    beta: float,
    k: float,
    across_channels: bool = True,
    **keywords: Unpack[Keywords],
) -> Any:
    """`src * (k + alpha * mean of the squares) ** -beta`, over `size` channels, or else `size` on each spatial axis."""
    return submit(Lrn(src, size, alpha, beta, k, across_channels), keywords)


def _normalise(norm: Norm, return_stats: bool, keywords: Keywords) -> Any:
    wants_all = return_stats is not False and Checker(norm.name, []).flag("return_stats", return_stats)
    results = submit(norm, keywords)
    return results if wants_all else results[0]

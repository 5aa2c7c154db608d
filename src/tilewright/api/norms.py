"""Reductions and normalisations."""

from collections.abc import Sequence
from typing import Any, Unpack

from tilewright.api.keywords import Keywords
from tilewright.api.submit import submit
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.reductions.lrn import Lrn
from tilewright.primitives.reductions.norm import BatchNorm, GroupNorm, LayerNorm, Norm, RmsNorm
from tilewright.primitives.reductions.reduce import ReduceOp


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
    """Reduces `src` over some of its axes.

    Args:
        algorithm: "sum", "mean", "mul", "max", "min", "argmax", "argmin", or a norm of `T = sum(abs(src) ** p)`:
            "norm_lp_power_p_sum" is `T + eps`, "norm_lp_power_p_max" is `max(T, eps)`, and "norm_lp_sum" and
            "norm_lp_max" are their `p`-th roots.
        axis: one axis, several, or None for all.
        keywords: the shared ones, in `help(tw)`.
    Returns: an array without those axes, or with `keepdims` one in which they have size 1. "argmax" and "argmin" give
        the first best position in s64, counted in row-major order over the reduced axes.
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
    """Normalises over the last axis: `(src - mean) / sqrt(variance + eps) * scale + shift`.

    Args:
        scale, shift: vectors as long as the last axis.
        mean, variance: statistics to use in place of computed ones, with the shape `src.shape[:-1]`.
        keywords: the shared ones, in `help(tw)`.
    Returns: an array of `src`'s shape. With `return_stats`, `(dst, mean, variance)`; the variance is biased.
    """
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
    """Normalises over the last axis without centring: `src / sqrt(mean_square + eps) * scale`.

    Args:
        scale: a vector as long as the last axis.
        mean_square: the statistic to use in place of a computed one, with the shape `src.shape[:-1]`.
        keywords: the shared ones, in `help(tw)`.
    Returns: an array of `src`'s shape. With `return_stats`, `(dst, mean_square)`.
    """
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
    """Normalises each group of channels in each image: `(src - mean) / sqrt(variance + eps) * scale + shift`.

    Args:
        src, groups: (N, C, *spatial), and the number of groups of neighbouring channels, which divides C.
        scale, shift: (C,).
        mean, variance: statistics to use in place of computed ones, with the shape (N, groups).
        keywords: the shared ones, in `help(tw)`.
    Returns: an array of `src`'s shape. With `return_stats`, `(dst, mean, variance)`; the variance is biased.
    """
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
    """Normalises each channel over the whole batch: `(src - mean) / sqrt(variance + eps) * scale + shift`.

    Args:
        src: (N, C, *spatial).
        scale, shift: (C,).
        mean, variance: (C,), as in inference. Without them the batch's own are computed.
        keywords: the shared ones, in `help(tw)`.
    Returns: an array of `src`'s shape. With `return_stats`, `(dst, mean, variance)`; the variance is biased.
    """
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
    """Computes local response normalisation: `src * (k + alpha * m) ** -beta`, where `m` is a window's mean square.

    Args:
        src: (N, C, *spatial).
        size: the window's length, padding included. An even one spans one less, as in oneDNN.
        across_channels: whether the window runs over the channels, or else over each spatial axis.
        keywords: the shared ones, in `help(tw)`.
    Returns: an array of `src`'s shape.
    """
    return submit(Lrn(src, size, alpha, beta, k, across_channels), keywords)


def _normalise(norm: Norm, return_stats: bool, keywords: Keywords) -> Any:
    wants_all = return_stats is not False and Checker(norm.name, []).flag("return_stats", return_stats)
    results = submit(norm, keywords)
    return results if wants_all else results[0]

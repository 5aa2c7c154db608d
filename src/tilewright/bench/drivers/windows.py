"""pool, resampling and lrn, whose results each read a neighbourhood."""

from dataclasses import replace
from functools import partial
from typing import Any

import tilewright as tw
from tilewright.bench import values
from tilewright.bench.check import EPSILON, Tolerance
from tilewright.bench.data import Tensor, small, uniform
from tilewright.bench.drivers import common
from tilewright.bench.problem import Case, Driver, Option, Problem
from tilewright.bench.shapes import Axis, descriptor, windows

_POOL_ALGORITHMS = {"max": "max", "avg_np": "avg_exclude_padding", "avg_p": "avg_include_padding"}
_POOL_ALGORITHMS |= {name: name for name in _POOL_ALGORITHMS.values()}


def _parse_pool(text: str) -> tuple[dict[str, int], list[Axis]]:
    keys, axes = descriptor(text, {"mb": 2, "ic": None}, "iokspd")
    return keys, windows(axes)


def _pool(problem: Problem) -> Case:
    (keys, axes), algorithm, (src_type, dst_type) = problem.shape, problem["alg"], problem["dt"]
    # Post-ops run in f32, which rounds the lowest s32: the maximum of a window that lies wholly in the padding.
    of_max = EPSILON if src_type == "s32" and problem["attr-post-ops"] else 0
    outer, kernel = common.batched(problem, (keys["mb"], keys["ic"])), tuple(axis.kernel for axis in axes)
    keywords = {"algorithm": algorithm, "kernel": kernel, **common.window_keywords(axes)}
    src = Tensor((*outer, *(axis.size for axis in axes)), src_type, problem["tag"], small(src_type, 120))
    dst = Tensor((*outer, *(axis.out for axis in axes)), dst_type, "any")
    relative = of_max if algorithm == "max" else 10 * EPSILON
    if not common.is_backward(problem):
        return Case(partial(tw.pool, **keywords), {"src": src}, dst, Tolerance(relative, zeros=0.8))
    # A window's gradient may go to one of its taps, and some lie in no window.
    inputs = {"diff_dst": replace(dst, tag=src.tag, fill=uniform(1, 8)), "src": src}
    call = common.backward(lambda *xs, **modes: tw.backward.pool(*map(common.differentiable, xs), **keywords, **modes))
    return Case(call, inputs, src, Tolerance(relative, zeros=1))


_POOL_OPTIONS = common.ONE_TENSOR | {
    "dt": common.TYPE_PAIR,
    "alg": Option(values.lookup(_POOL_ALGORITHMS, "pooling_"), "max"),
    "mb": common.BATCH,
}
POOL = Driver("pool", _POOL_OPTIONS, _parse_pool, _pool)


def _parse_resampling(text: str) -> tuple[dict[str, int], list[dict[str, int]]]:
    keys, axes = descriptor(text, {"mb": 2, "ic": None}, "io")
    if not axes or any(len(axis) != 2 for axis in axes):
        raise ValueError("each spatial axis needs its input and output sizes, as in ih4oh8")
    return keys, axes


def _resampling(problem: Problem) -> Case:
    fill = uniform(1, 20)  # of one sign, so that no blend cancels
    src = Tensor(common.image_shape(problem), problem["sdt"], problem["tag"], fill)
    dst = Tensor(common.image_shape(problem, "o"), problem["ddt"], problem["tag"], fill)
    keywords = {"size": dst.shape[2:], "algorithm": problem["alg"]}
    tolerance = Tolerance(7 * EPSILON if problem["alg"] == "linear" else 0)
    if not common.is_backward(problem):
        return Case(partial(tw.resample, **keywords), {"src": src}, dst, tolerance)

    def gradients(diff_dst: Any, src: Any) -> Any:
        diff_dst = common.differentiable(diff_dst)
        return tw.backward.resample(diff_dst, common.differentiable(src), dtype=diff_dst.dtype, **keywords)

    # Shrinking skips part of the source.
    return Case(common.backward(gradients), {"diff_dst": dst, "src": src}, src, replace(tolerance, zeros=0.9))


_RESAMPLING_OPTIONS = {
    "dir": common.DIRECTION,
    "sdt": common.TYPE,
    "ddt": common.TYPE,
    "tag": common.PLAIN_TAG,
    "alg": Option(values.choice("nearest linear", "resampling_"), "nearest"),
    "mb": common.BATCH,
}
RESAMPLING = Driver("resampling", _RESAMPLING_OPTIONS, _parse_resampling, _resampling)

_LRN_KEYS = {"mb": 2, "ic": None, "ls": 5, "alpha": 1 / 8192, "beta": 0.75, "k": 1.0}
_ACROSS = {"across": True, "across_channels": True, "within": False, "within_channel": False}


def _lrn(problem: Problem) -> Case:
    keys = problem.shape[0]
    keywords = {name: keys[name] for name in ("alpha", "beta", "k")}
    keywords |= {"size": keys["ls"], "across_channels": problem["alg"]}
    # Large enough for the default alpha to matter.
    src = Tensor(common.image_shape(problem), problem["dt"], problem["tag"], uniform(-120, 120))
    if not common.is_backward(problem):
        return Case(partial(tw.lrn, **keywords), {"src": src}, src, Tolerance(16 * EPSILON))
    inputs = {"diff_dst": replace(src, fill=uniform(-4, 4, 0.25)), "src": src}
    tolerance = Tolerance(16 * EPSILON, of_largest=16 * EPSILON)
    return Case(common.backward(partial(tw.backward.lrn, **keywords)), inputs, src, tolerance)


_LRN_OPTIONS = common.ONE_TENSOR | {"alg": Option(values.lookup(_ACROSS, "lrn_"), "across"), "mb": common.BATCH}
LRN = Driver("lrn", _LRN_OPTIONS, lambda text: descriptor(text, _LRN_KEYS, "i"), _lrn)

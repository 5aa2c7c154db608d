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

_ALGORITHMS = {"max": "max", "avg_np": "avg_exclude_padding", "avg_p": "avg_include_padding"}
_ALGORITHMS |= {name: name for name in _ALGORITHMS.values()}


def _parse(text: str) -> tuple[dict[str, int], list[Axis]]:
    keys, axes = descriptor(text, {"mb": 2, "ic": None}, "iokspd")
    return keys, windows(axes)


def _case(problem: Problem) -> Case:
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

    def gradients(*operands: Any, **modes: Any) -> Any:
        return tw.backward.pool(*map(common.differentiable, operands), **keywords, **modes)

    return Case(
        common.backward(gradients),
        {"diff_dst": replace(dst, tag=src.tag, fill=uniform(1, 8)), "src": src},
        src,
        Tolerance(relative, zeros=1),  # a window's gradient may go to one of its taps, and some lie in no window
    )


_OPTIONS = {
    "dir": common.DIRECTION,
    "dt": Option(values.several(values.dtype, 2), "f32"),
    "tag": common.PLAIN_TAG,
    "alg": Option(values.lookup(_ALGORITHMS, "pooling_"), "max"),
    "mb": common.BATCH,
}
DRIVER = Driver("pool", _OPTIONS, _parse, _case)

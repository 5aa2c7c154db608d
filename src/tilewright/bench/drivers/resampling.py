from dataclasses import replace
from functools import partial
from typing import Any

import tilewright as tw
from tilewright.bench import values
from tilewright.bench.check import EPSILON, Tolerance
from tilewright.bench.data import Tensor, uniform
from tilewright.bench.drivers import common
from tilewright.bench.problem import Case, Driver, Option, Problem
from tilewright.bench.shapes import descriptor


def _parse(text: str) -> tuple[dict[str, int], list[dict[str, int]]]:
    keys, axes = descriptor(text, {"mb": 2, "ic": None}, "io")
    if not axes or any(len(axis) != 2 for axis in axes):
        raise ValueError("each spatial axis needs its input and output sizes, as in ih4oh8")
    return keys, axes


def _case(problem: Problem) -> Case:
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


_OPTIONS = {
    "dir": common.DIRECTION,
    "sdt": common.TYPE,
    "ddt": common.TYPE,
    "tag": common.PLAIN_TAG,
    "alg": Option(values.choice("nearest linear", "resampling_"), "nearest"),
    "mb": common.BATCH,
}
DRIVER = Driver("resampling", _OPTIONS, _parse, _case)

from math import prod

import tilewright as tw
from tilewright.bench import values
from tilewright.bench.check import Tolerance
from tilewright.bench.drivers import common
from tilewright.bench.problem import Case, Driver, Option, Problem
from tilewright.bench.shapes import descriptor


def _case(problem: Problem) -> Case:
    keys, axes = problem.shape
    batch, channels, inner = problem["mb"] or keys["mb"], keys["oc"], (keys["ic"], *(axis["i"] for axis in axes))
    shapes = (batch, *inner), (channels, *inner), (batch, channels)
    src, weights, dst = common.product_tensors(problem, shapes, prod(inner))
    operations = 2 * batch * channels * prod(inner)
    if common.is_backward(problem):
        return common.product_gradients(problem, "inner_product", (src, weights, dst), operations, {})
    return Case(
        tw.inner_product,
        {"src": src, "wei": weights, **common.channel_bias(problem, channels)},
        dst,
        Tolerance(zeros=0.8),
        operations,
        masks={"wei": {"per_oc": 1}},
    )


_OPTIONS = {"dir": Option(values.direction, "FWD_B"), **common.PRODUCT_OPTIONS, "mb": common.BATCH}
DRIVER = Driver("ip", _OPTIONS, lambda text: descriptor(text, {"mb": 2, "ic": None, "oc": None}, "i"), _case)

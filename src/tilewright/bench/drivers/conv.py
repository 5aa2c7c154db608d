from dataclasses import replace
from functools import partial
from math import prod

import tilewright as tw
from tilewright.bench import values
from tilewright.bench.attributes import Mask
from tilewright.bench.check import Tolerance
from tilewright.bench.drivers import common
from tilewright.bench.problem import Case, Driver, Option, Problem
from tilewright.bench.shapes import Axis, descriptor, windows

_ALGORITHMS = {"direct": "direct", "wino": "winograd", "winograd": "winograd", "auto": "auto"}


def _parse(text: str) -> tuple[dict[str, int], list[Axis], bool]:
    keys, axes = descriptor(text, {"g": 1, "mb": 2, "ic": None, "oc": None}, "iokspd")
    if not keys["g"] or keys["ic"] % keys["g"] or keys["oc"] % keys["g"]:
        raise ValueError(f"g must divide ic and oc, got g{keys['g']}, ic{keys['ic']} and oc{keys['oc']}")
    return keys, windows(axes), "g" in text


def _case(problem: Problem) -> Case:
    keys, axes, grouped = problem.shape
    batch, groups, channels = problem["mb"] or keys["mb"], keys["g"], keys["oc"]
    kernel = keys["ic"] // groups, *(axis.kernel for axis in axes)
    shapes = (
        (batch, keys["ic"], *(a.size for a in axes)),
        (channels, *kernel),
        (batch, channels, *(a.out for a in axes)),
    )
    src, weights, dst = common.product_tensors(problem, shapes, prod(kernel))
    if grouped and not weights.any_layout:
        weights = replace(weights, stored=(groups, channels // groups, *kernel))
    # oneDNN's groups axis and its output channels are one axis here.
    masks: dict[Mask, int] = {"per_oc": 1, "per_dim_01": 1, 3: 1} if grouped else {"per_oc": 1}
    return Case(
        partial(tw.conv, groups=groups, algorithm=problem["alg"], **common.window_keywords(axes)),
        {"src": src, "wei": weights, **common.channel_bias(problem, channels)},
        dst,
        Tolerance(of_largest=0 if problem["alg"] == "direct" else 2e-5, zeros=0.85),
        operations=2 * batch * channels * kernel[0] * prod(sum(axis.taps()) for axis in axes),
        masks={"wei": masks},
    )


_OPTIONS = {
    "dir": Option(values.direction, "FWD_B"),
    **common.PRODUCT_OPTIONS,
    "strides": common.strides_option(3),
    "alg": Option(values.lookup(_ALGORITHMS, "convolution_"), "direct"),
    "mb": common.BATCH,
}
DRIVER = Driver("conv", _OPTIONS, _parse, _case)

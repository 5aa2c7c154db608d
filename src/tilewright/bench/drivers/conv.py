from dataclasses import replace
from functools import partial
from math import prod

import tilewright as tw
from tilewright.bench import values
from tilewright.bench.attributes import Mask
from tilewright.bench.check import Tolerance
from tilewright.bench.data import Tensor
from tilewright.bench.drivers import common
from tilewright.bench.problem import Case, Driver, Option, Problem
from tilewright.bench.shapes import Axis, descriptor, windows

_ALGORITHMS = {"direct": "direct", "wino": "winograd", "winograd": "winograd", "auto": "auto"}


def _parse(text: str, transposed: bool = False) -> tuple[dict[str, int], list[Axis], bool]:
    keys, axes = descriptor(text, {"g": 1, "mb": 2, "ic": None, "oc": None}, "iokspd")
    if not keys["g"] or keys["ic"] % keys["g"] or keys["oc"] % keys["g"]:
        raise ValueError(f"g must divide ic and oc, got g{keys['g']}, ic{keys['ic']} and oc{keys['oc']}")
    return keys, windows(axes, transposed), "g" in text


def _tensors(problem: Problem, transposed: bool) -> list[Tensor]:
    keys, axes, grouped = problem.shape
    batch, groups, inward, outward = problem["mb"] or keys["mb"], keys["g"], keys["ic"], keys["oc"]
    kernel, sizes, outs = (tuple(getattr(axis, name) for axis in axes) for name in ("kernel", "size", "out"))
    if transposed:
        shapes = (batch, inward, *outs), (inward, outward // groups, *kernel), (batch, outward, *sizes)
    else:
        shapes = (batch, inward, *sizes), (outward, inward // groups, *kernel), (batch, outward, *outs)
    src, weights, dst = common.product_tensors(problem, shapes, inward // groups * prod(kernel))
    if (grouped or transposed) and not weights.any_layout:
        weights = replace(weights, stored=(groups, outward // groups, inward // groups, *kernel)[not grouped :])
    if transposed:
        weights = replace(weights, swapped=int(grouped), shares=max(inward // groups, 1))
    return [src, weights, dst]


def _case(problem: Problem) -> Case:
    (keys, axes, grouped), name = problem.shape, problem.driver.name
    src, weights, dst = tensors = _tensors(problem, transposed := name == "deconv")
    keywords = {"groups": keys["g"], **common.window_keywords(axes)}
    operations = 2 * src.shape[0] * prod(weights.shape[:2]) * prod(axis.taps() for axis in axes)
    keywords |= {} if transposed else {"algorithm": problem["alg"]}
    tolerance = Tolerance(of_largest=0 if problem["alg"] == "direct" else 2e-5, zeros=0.85)
    if common.is_backward(problem):
        return replace(common.product_gradients(problem, name, tensors, operations, keywords), tolerance=tolerance)
    # oneDNN's groups axis and its output channels: one axis of a convolution's weights here, two of a deconvolution's.
    policies: list[Mask] = ["per_oc", *(["per_dim_01", 3] if grouped else [1])]
    return Case(
        partial(tw.deconv if transposed else tw.conv, **keywords),
        {"src": src, "wei": weights, **common.channel_bias(problem, keys["oc"])},
        dst,
        tolerance,
        operations,
        masks={"wei": dict.fromkeys(policies, 3 if transposed else 1)},
    )


_OPTIONS = {
    "dir": Option(values.direction, "FWD_B"),
    **common.PRODUCT_OPTIONS,
    "strides": common.strides_option(3),
    "alg": Option(values.lookup(_ALGORITHMS, "convolution_"), "direct"),
    "mb": common.BATCH,
}
DRIVER = Driver("conv", _OPTIONS, _parse, _case)

_DECONV_OPTIONS = _OPTIONS | {"alg": Option(values.lookup(_ALGORITHMS, "deconvolution_"), "direct")}
DECONV_DRIVER = Driver("deconv", _DECONV_OPTIONS, partial(_parse, transposed=True), _case)

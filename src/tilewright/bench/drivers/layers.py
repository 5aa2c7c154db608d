"""conv, deconv and ip: a source times weights, in every direction."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import tilewright as tw
from tilewright.bench import values
from tilewright.bench.attributes import Mask
from tilewright.bench.check import Tolerance
from tilewright.bench.data import Tensor, small
from tilewright.bench.drivers import common
from tilewright.bench.problem import Case, Driver, Option, Problem
from tilewright.bench.shapes import Axis, descriptor, windows

_CONV_ALGORITHMS = {"direct": "direct", "wino": "winograd", "winograd": "winograd", "auto": "auto"}


def _bias(problem: Problem, channels: int) -> dict[str, Tensor]:
    forced = "f64" if problem["dt"][1] == "f64" else "f32"
    dtype = forced if problem["dir"] in ("FWD_B", "BWD_WB") else problem["bia-dt"]
    return {"bias": Tensor((channels,), dtype)} if dtype else {}


def _backward(
    problem: Problem, name: str, tensors: Sequence[Tensor], operations: int, keywords: Mapping[str, Any]
) -> Case:
    """The backward pass of conv, deconv or inner_product, from the forward one's source, weights and result."""
    (src, weights, dst), parts = tensors, problem["dir"].removeprefix("BWD_")
    k = max(prod(weights.shape) // max(src.shape[1], 1), prod(dst.shape) // max(dst.shape[1], 1), 1)
    inputs, results = {"diff_dst": replace(dst, fill=small(dst.dtype, 2, density=2**16 / k))}, {}
    if "D" in parts:
        inputs["wei"], results["diff_src"] = weights, src
    if "W" in parts:
        inputs["src"] = src
        results["diff_wei"] = replace(weights, shape=weights.stored or weights.shape, stored=None)
        results |= {f"diff_{key}": bias for key, bias in _bias(problem, dst.shape[1]).items()}

    def gradients(diff_dst: Any, *others: Any, **modes: Any) -> list[Any]:
        of_data, of_weights, of_bias = (getattr(tw.backward, f"{name}_{part}") for part in ("data", "weights", "bias"))
        diff_dst, found = common.differentiable(diff_dst), []
        if "diff_src" in results:
            found.append(of_data(diff_dst, common.stand_in(src), others[0], **keywords, **modes))
        if "diff_wei" in results:
            found.append(weights.store(of_weights(diff_dst, others[-1], common.stand_in(weights), **keywords, **modes)))
        if "diff_bias" in results:
            found.append(of_bias(diff_dst, dtype=results["diff_bias"].dtype))
        return found

    exact, (first, *others) = Tolerance(zeros=0.85), results
    extras = {other: (results[other], exact) for other in others}
    operations *= len(inputs) - 1
    return Case(common.backward(gradients), inputs, results[first], exact, operations, extras=extras)


def _parse_conv(text: str, transposed: bool = False) -> tuple[dict[str, int], list[Axis], bool]:
    keys, axes = descriptor(text, {"g": 1, "mb": 2, "ic": None, "oc": None}, "iokspd")
    if not keys["g"] or keys["ic"] % keys["g"] or keys["oc"] % keys["g"]:
        raise ValueError(f"g must divide ic and oc, got g{keys['g']}, ic{keys['ic']} and oc{keys['oc']}")
    return keys, windows(axes, transposed), "g" in text


def _conv_tensors(problem: Problem, transposed: bool) -> list[Tensor]:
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


def _conv(problem: Problem) -> Case:
    (keys, axes, grouped), name = problem.shape, problem.driver.name
    src, weights, dst = tensors = _conv_tensors(problem, transposed := name == "deconv")
    keywords = {"groups": keys["g"], **common.window_keywords(axes)}
    operations = 2 * src.shape[0] * prod(weights.shape[:2]) * prod(axis.taps() for axis in axes)
    keywords |= {} if transposed else {"algorithm": problem["alg"]}
    tolerance = Tolerance(of_largest=0 if problem["alg"] == "direct" else 2e-5, zeros=0.85)
    if common.is_backward(problem):
        return replace(_backward(problem, name, tensors, operations, keywords), tolerance=tolerance)
    # oneDNN's groups axis and its output channels: one axis of a convolution's weights here, two of a deconvolution's.
    policies: list[Mask] = ["per_oc", *(["per_dim_01", 3] if grouped else [1])]
    masks = {"wei": dict.fromkeys(policies, 3 if transposed else 1)}
    inputs = {"src": src, "wei": weights, **_bias(problem, keys["oc"])}
    return Case(partial(tw.deconv if transposed else tw.conv, **keywords), inputs, dst, tolerance, operations, masks)


_CONV_OPTIONS = {
    "dir": Option(values.direction, "FWD_B"),
    **common.PRODUCT_OPTIONS,
    "strides": common.strides_option(3),
    "alg": Option(values.lookup(_CONV_ALGORITHMS, "convolution_"), "direct"),
    "mb": common.BATCH,
}
CONV = Driver("conv", _CONV_OPTIONS, _parse_conv, _conv)

_DECONV_OPTIONS = _CONV_OPTIONS | {"alg": Option(values.lookup(_CONV_ALGORITHMS, "deconvolution_"), "direct")}
DECONV = Driver("deconv", _DECONV_OPTIONS, partial(_parse_conv, transposed=True), _conv)


def _ip(problem: Problem) -> Case:
    keys, axes = problem.shape
    batch, channels, inner = problem["mb"] or keys["mb"], keys["oc"], (keys["ic"], *(axis["i"] for axis in axes))
    shapes = (batch, *inner), (channels, *inner), (batch, channels)
    src, weights, dst = common.product_tensors(problem, shapes, prod(inner))
    operations = 2 * batch * channels * prod(inner)
    if common.is_backward(problem):
        return _backward(problem, "inner_product", (src, weights, dst), operations, {})
    inputs = {"src": src, "wei": weights, **_bias(problem, channels)}
    return Case(tw.inner_product, inputs, dst, Tolerance(zeros=0.8), operations, masks={"wei": {"per_oc": 1}})


_IP_OPTIONS = {"dir": Option(values.direction, "FWD_B"), **common.PRODUCT_OPTIONS, "mb": common.BATCH}
IP = Driver("ip", _IP_OPTIONS, lambda text: descriptor(text, {"mb": 2, "ic": None, "oc": None}, "i"), _ip)

"""bnorm, gnorm and lnorm, which differ in the values that share their statistics."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from math import prod
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.bench import values
from tilewright.bench.check import EPSILON, Tolerance
from tilewright.bench.data import Array, Tensor, among, is_integer, small, uniform
from tilewright.bench.drivers import common
from tilewright.bench.problem import Case, Driver, Option, Problem
from tilewright.bench.shapes import descriptor
from tilewright.bench.values import Shape

_EPS = 1 / 16
# Given statistics are not the data's own, so that ignoring them shows. No value equals such a mean, and no such
# variance has a rational root, so no result is exactly 0, where rounding would decide a ReLU's derivative.
_MEANS, _VARIANCES = among(-1.875, -0.375, 0.125, 1.625), among(1, 2, 4, 7, 11)
# A value near the mean keeps few digits, and so does a sum whose terms have both signs.
_FORWARD = Tolerance(4 * EPSILON, of_largest=4 * EPSILON)
_BACKWARD = Tolerance(4 * EPSILON, absolute=2e-6, of_largest=16 * EPSILON)


@dataclass(frozen=True)
class _Norm:
    operation: str
    keywords: Mapping[str, Any]
    src: Tensor
    dst: Tensor
    parameter: Tensor  # the scale or the shift
    statistic: Tensor


def _statistics(norm: _Norm, source: Callable[[], Array]) -> dict[str, Tensor]:
    def of(formula: Callable[..., Array]) -> Tensor:
        def fill(rng: np.random.Generator, shape: Shape) -> Array:
            x = source().swapaxes(0, 1) if norm.operation == "batch_norm" else source()
            return formula(x.reshape(prod(shape), -1), axis=1).reshape(shape) if x.size else np.zeros(shape)

        return replace(norm.statistic, fill=fill)

    if norm.operation == "rms_norm":
        return {"mean_square": of(lambda rows, axis: np.mean(rows**2, axis))}
    return {"mean": of(np.mean), "variance": of(np.var)}


def _case(problem: Problem, norm: _Norm) -> Case:
    flags, dtype = problem["flags"], norm.src.dtype
    spread = replace(norm.src, fill=small(dtype, 8) if is_integer(dtype) else uniform(-5, 8, 0.25))
    source = cache(lambda: spread.values(np.random.default_rng(0)).astype(np.float64))
    inputs = {"src": replace(norm.src, fill=lambda *_: source())}
    if "C" in flags:
        inputs["scale"] = replace(norm.parameter, fill=among(-1.5, 0.5, 1, 2))
    if "H" in flags:
        inputs["shift"] = replace(norm.parameter, fill=uniform(-0.5 if {"R", "A"} & flags else -2, 2, 0.25))
    if "A" in flags:
        inputs["src1"] = replace(norm.src, fill=small(dtype, 2, 0.25))
    statistics = _statistics(norm, source)
    if "G" in flags:
        statistics = {name: replace(t, fill=_MEANS if name == "mean" else _VARIANCES) for name, t in statistics.items()}
    # Few values to a statistic often equal their mean, and so do those rounded to integers.
    is_sparse = is_integer(norm.dst.dtype) or prod(norm.src.shape) < 3 * prod(norm.statistic.shape)
    zeros = 1 if is_sparse else 0.75 if {"R", "A"} & flags else 0.3
    build = _backward if common.is_backward(problem) else _forward
    return build(problem, norm, inputs, statistics, zeros)


def _arguments(norm: _Norm, flags: frozenset[str], arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The operation's keywords. RMS norm takes no shift, which becomes a post-op."""
    keywords, post = {**norm.keywords, **arrays}, []
    for name in ("shift", "src1") if norm.operation == "rms_norm" else ("src1",):
        if name in keywords:
            post.append(tw.post.binary(keywords.pop(name), "add"))
    return keywords | {"post": [*post, "relu"] if {"R", "A"} & flags else post}


def _forward(problem: Problem, norm: _Norm, inputs: dict[str, Tensor], stats: dict[str, Tensor], zeros: float) -> Case:
    flags = problem["flags"]
    inputs, returned = (inputs | stats, {}) if "G" in flags else (inputs, {} if problem["dir"] == "FWD_I" else stats)

    def call(*arrays: Any, post: list[Any], **keywords: Any) -> Any:
        arguments = _arguments(norm, flags, dict(zip(inputs, arrays)))
        arguments["post"] += post
        return getattr(tw, norm.operation)(**arguments, return_stats=bool(returned), **keywords)

    return Case(
        call,
        inputs,
        norm.dst,
        replace(_FORWARD, zeros=zeros),
        masks={"post": {"per_oc": 1 << len(norm.dst.shape) - 1}} if problem.driver.name == "lnorm" else {},
        scales_result=True,
        extras={name: (tensor, _FORWARD) for name, tensor in returned.items()},
    )


def _backward(problem: Problem, norm: _Norm, inputs: dict[str, Tensor], stats: dict[str, Tensor], zeros: float) -> Case:
    flags = problem["flags"]
    common.require_floats(norm.src.dtype, norm.dst.dtype)
    wanted = [name for name in inputs if problem["dir"] != "BWD_D" or name in ("src", "src1")]

    def gradients(diff_dst: Any, *arrays: Any, **modes: Any) -> list[Any]:
        operands, saved = dict(zip(inputs, arrays)), dict(zip(stats, arrays[len(inputs) :]))
        keywords = {"dtype": norm.dst.dtype, **modes, **(saved if "G" in flags else {})}

        def forward(operands: dict[str, Any]) -> Any:
            return getattr(tw, norm.operation)(**_arguments(norm, flags, operands), **keywords)

        if (arguments := _arguments(norm, flags, operands)).keys() >= operands.keys():
            stats_keyword = {} if "G" in flags else {"stats": tuple(saved.values())}
            results = getattr(tw.backward, norm.operation)(diff_dst, **arguments, **keywords, **stats_keyword)
            found = dict(zip(operands, results))
        else:  # only vjp gives the gradient of a post-op's operand
            (found,) = tw.vjp(forward, operands)[1](diff_dst)
        return [found[name] for name in wanted]

    tag = norm.src.tag if norm.dst.any_layout else norm.dst.tag
    return Case(
        common.backward(gradients),
        {"diff_dst": replace(norm.dst, tag=tag, fill=uniform(-3, 4, 0.25)), **inputs, **stats},
        replace(norm.dst, dtype=norm.src.dtype, tag=tag),
        replace(_BACKWARD, zeros=zeros),
        extras={f"diff_{name}": (replace(inputs[name], fill=None), _BACKWARD) for name in wanted[1:]},
    )


def _batch_case(problem: Problem) -> Case:
    shape = common.image_shape(problem)
    src, dst = (Tensor(shape, problem["dt"], problem["tag"], strides=strides) for strides in problem["strides"])
    channels, keywords = Tensor(shape[1:2], "f32"), {"eps": problem.shape[0]["eps"]}
    return _case(problem, _Norm("batch_norm", keywords, src, dst, channels, channels))


def _group_case(problem: Problem) -> Case:
    shape, keys = common.image_shape(problem), problem.shape[0]
    src, dst = (Tensor(shape, dtype, tag) for dtype, tag in zip(problem["dt"], problem["tag"]))
    keywords, statistic = {"groups": keys["g"], "eps": keys["eps"]}, Tensor((shape[0], keys["g"]), "f32")
    return _case(problem, _Norm("group_norm", keywords, src, dst, Tensor(shape[1:2], "f32"), statistic))


def _layer_case(problem: Problem) -> Case:
    shape, operation = problem.shape, "rms_norm" if "M" in problem["flags"] else "layer_norm"
    src, dst = (Tensor(shape, dtype, tag) for dtype, tag in zip(problem["dt"], problem["tag"]))
    parameter, statistic = Tensor(shape[-1:], problem["ss_dt"]), Tensor(shape[:-1], "f32", problem["stat_tag"])
    return _case(problem, _Norm(operation, {"eps": _EPS}, src, dst, parameter, statistic))


def _flags(letters: str) -> Option:
    def parse(text: str) -> frozenset[str]:
        if not set(text) <= set(letters):
            raise ValueError(f"expected letters out of {letters}, got {text!r}")
        return frozenset(text)

    return Option(parse)


def _layer_tags(text: str) -> tuple[str, ...]:
    return tuple(values.fields(text, (values.tag, ...), (values.tag, "any")))


_KEYS = {"mb": 2, "ic": None, "eps": _EPS}
_SHARED = {"dir": common.DIRECTION, "inplace": common.FALSE}
_BATCH_OPTIONS = _SHARED | {
    "dt": common.TYPE,
    "tag": common.PLAIN_TAG,
    "strides": common.strides_option(2),
    "flags": _flags("GCHRA"),
    "mb": common.BATCH,
    "check-alg": Option(str),  # these two steer benchdnn's own data and checks
    "debug-check-ws": common.FALSE,
}
_GROUP_OPTIONS = _SHARED | {"dt": common.TYPE_PAIR, "tag": common.TAG_PAIR, "flags": _flags("GCH"), "mb": common.BATCH}
_LAYER_OPTIONS = _SHARED | {
    "dt": common.TYPE_PAIR,
    "tag": Option(_layer_tags, "abx:any"),
    "stat_tag": common.ANY_TAG,
    "ss_dt": common.TYPE,
    "flags": _flags("GCHM"),
}
BNORM = Driver("bnorm", _BATCH_OPTIONS, lambda text: descriptor(text, _KEYS, "i"), _batch_case)
GNORM = Driver("gnorm", _GROUP_OPTIONS, lambda text: descriptor(text, _KEYS | {"g": None}, "i"), _group_case)
LNORM = Driver("lnorm", _LAYER_OPTIONS, common.one_shape, _layer_case)

"""eltwise, prelu, binary and sum."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.bench import attributes, values
from tilewright.bench.check import EPSILON, Tolerance
from tilewright.bench.computation import eltwise_arguments
from tilewright.bench.data import Array, Fill, Tensor, among, is_integer, small, uniform
from tilewright.bench.drivers import common
from tilewright.bench.problem import Case, Driver, Option, Problem
from tilewright.bench.shapes import broadcast, dims
from tilewright.bench.values import Shape

_LONG_FORMULAS = {"elu", "gelu_tanh", "log", "mish", "soft_relu", "swish", "tanh"}
_CANCELLING = _LONG_FORMULAS - {"swish"} | {"gelu_erf", "hardsigmoid", "hardswish", "linear"}
_SATURATING = {"logistic", "swish"}  # only their derivatives cancel


def _many_magnitudes(rng: np.random.Generator, shape: Shape) -> Array:
    """Values from near zero to where `exp` overflows, with halves among them for ties and corners."""
    spread = rng.uniform(-1, 1, shape) * rng.choice([0.01, 1, 4, 10, 100], shape)
    return np.where(rng.random(shape) < 0.2, rng.integers(-8, 9, shape) / 2, spread)


def _clear_of_corners(src: Tensor, alpha: float, beta: float) -> Fill:
    """The derivative jumps where `alpha * x + beta` is 0 or 1. Zeros replace what rounding could take across."""

    def fill(rng: np.random.Generator, shape: Shape) -> Array:
        x = src.values(rng).astype(np.float64)
        distance = np.minimum(abs(alpha * x + beta), abs(alpha * x + beta - 1))
        return np.where((distance > 0) & (distance < 4 * EPSILON * (1 + abs(beta))), 0, x)

    return fill


def _eltwise(problem: Problem) -> Case:
    arguments = eltwise_arguments(problem["alg"], problem["alpha"], problem["beta"])
    name, shape, dtype = arguments[0], common.batched(problem, problem.shape), problem["dt"]
    flat = name.startswith("clip") or (name in ("linear", "pow") and not problem["alpha"])
    src = Tensor(shape, dtype, problem["tag"], small(dtype, 100) if is_integer(dtype) else _many_magnitudes)
    dst, relative = Tensor(shape, dtype, "any"), 4e-5 if name in _LONG_FORMULAS else 4e-6
    if not common.is_backward(problem):
        tolerance = Tolerance(relative, cancels=name in _CANCELLING, zeros=1 if flat else 0.65)
        return Case(lambda src, **keywords: tw.eltwise(src, *arguments, **keywords), {"src": src}, dst, tolerance)
    common.require_floats(dtype)
    flat = flat or name == "round" or (name == "pow" and not problem["beta"])
    if name == "hardsigmoid" and problem["alpha"]:  # around the short interval where its derivative is not 0
        levels = np.r_[-4:13, [4] * 4] / 8  # the coarsest types hold only the middle
        src = replace(src, fill=among(*(levels - problem["beta"]) / problem["alpha"]))
    if name in ("hardsigmoid", "hardswish"):
        src = replace(src, fill=_clear_of_corners(src, problem["alpha"], problem["beta"]))
    return Case(
        common.backward(lambda diff_dst, src, **modes: tw.backward.eltwise(diff_dst, src, *arguments, **modes)),
        {"diff_dst": replace(src, fill=among(-2, -1, 1, 2)), "src": src},
        dst,
        Tolerance(relative, absolute=4e-6 if name in _CANCELLING | _SATURATING else 0, zeros=1 if flat else 0.75),
    )


_ELTWISE_OPTIONS = common.ONE_TENSOR | {
    "alg": Option(attributes.eltwise_algorithm, "relu"),
    "alpha": Option(values.real, "0"),
    "beta": Option(values.real, "0"),
    "inplace": common.FALSE,
    "mb": common.BATCH,
}
ELTWISE = Driver("eltwise", _ELTWISE_OPTIONS, common.one_shape, _eltwise)


def _prelu(problem: Problem) -> Case:
    types = problem["sdt"]
    fills = small(types[0], 8, 0.25), among(1, 2, 3) if is_integer(types[1]) else among(-0.5, 0.25, 0.75, 2)
    src, weights = (Tensor(*parts) for parts in zip(problem.shape, types, problem["stag"], fills))
    inputs, tolerance = {"src": src, "wei": weights}, Tolerance(2 * EPSILON)
    if not common.is_backward(problem):
        return Case(tw.prelu, inputs, src, tolerance)
    inputs = {"diff_dst": replace(src, fill=among(-2, -1, 1, 2)), **inputs}
    call = common.backward(lambda *operands: tw.backward.prelu(*map(common.differentiable, operands)))
    return Case(call, inputs, src, tolerance, extras={"diff_wei": (weights, tolerance)})


_PRELU_OPTIONS = {"dir": common.DIRECTION, "sdt": common.TYPE_PAIR, "stag": common.TAG_PAIR}
PRELU = Driver("prelu", _PRELU_OPTIONS, lambda text: dims(text, 2), _prelu)

_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}


def _parse_binary(text: str) -> tuple[Shape, ...]:
    shapes = dims(text, 2)
    return *shapes, broadcast(*shapes)


def _select(a: Any, b: Any, condition: Any, **keywords: Any) -> Any:
    return tw.select(condition != 0, a, b, **keywords)


def _binary(problem: Problem) -> Case:
    algorithm, types = problem["alg"], (*problem["sdt"], problem["ddt"])
    reach = 2 if algorithm in _COMPARISONS else 16  # so that equal pairs occur
    fills = [small(types[0], reach, 0.25), small(types[1], reach, 0.25), None]
    is_unsigned = types[2].startswith("u") and algorithm not in _COMPARISONS  # negative results would all be 0
    if is_unsigned and not types[0].startswith("u"):
        fills[0] = uniform(-4, 24, 1 if is_integer(types[0]) else 0.25)
    if is_unsigned or algorithm == "div":
        fills[1] = uniform(1, 7)
    tags = *problem["stag"], problem["dtag"]
    a, b, dst = (Tensor(*parts) for parts in zip(problem.shape, types, tags, fills, problem["strides"]))
    tolerance = Tolerance(EPSILON, zeros=1 if algorithm in _COMPARISONS else 0.8)
    if algorithm == "select":
        return Case(_select, {"src": a, "src1": b, "src2": Tensor(a.shape, "s8", "any", among(0, 1))}, dst, tolerance)
    return Case(partial(tw.binary, algorithm=algorithm), {"src": a, "src1": b}, dst, tolerance)


_BINARY_OPTIONS = common.SRC_AND_DST | {
    "sdt": Option(values.several(values.dtype, 2, shared=False), "f32:f32"),
    "stag": common.TAG_PAIR,
    "strides": common.strides_option(3),
    "alg": Option(attributes.binary_algorithm, "add"),
    "inplace": common.FALSE,
}
BINARY = Driver("binary", _BINARY_OPTIONS, _parse_binary, _binary)

_SUM_REACH = 32


def _sum(problem: Problem) -> Case:
    types = problem["sdt"]
    tags, scales = (common.for_each_input(problem, name, len(types)) for name in ("stag", "scales"))
    sources = (Tensor(problem.shape, dtype, tag, small(dtype, _SUM_REACH, 0.25)) for dtype, tag in zip(types, tags))
    relative = len(types) * EPSILON
    return Case(
        lambda *srcs, **keywords: tw.sum(list(srcs), list(scales), **keywords),
        {f"msrc{index}": tensor for index, tensor in enumerate(sources)},
        Tensor(problem.shape, problem["ddt"], problem["dtag"]),
        Tolerance(relative, absolute=relative * _SUM_REACH * max(map(abs, scales)), zeros=0.6),  # terms may cancel
    )


_SUM_OPTIONS = common.MANY_SOURCES | {
    "sdt": Option(values.any_number(values.dtype), "f32:f32"),
    "scales": Option(values.any_number(values.real), "1"),
    "inplace": common.FALSE,
}
SUM = Driver("sum", _SUM_OPTIONS, common.one_shape, _sum)

from dataclasses import replace

import numpy as np

import tilewright as tw
from tilewright.bench import attributes, values
from tilewright.bench.check import EPSILON, Tolerance
from tilewright.bench.computation import eltwise_arguments
from tilewright.bench.data import Array, Fill, Tensor, among, is_integer, small
from tilewright.bench.drivers import common
from tilewright.bench.problem import Case, Driver, Option, Problem
from tilewright.bench.values import Shape

_LONG_FORMULAS = {"elu", "gelu_tanh", "log", "mish", "soft_relu", "swish", "tanh"}
_CANCELLING = _LONG_FORMULAS - {"swish"} | {"gelu_erf", "hardsigmoid", "hardswish", "linear"}
_SATURATING = {"logistic", "swish"}  # only their slopes cancel


def _many_magnitudes(rng: np.random.Generator, shape: Shape) -> Array:
    """Values from near zero to where `exp` overflows, with halves among them for ties and corners."""
    spread = rng.uniform(-1, 1, shape) * rng.choice([0.01, 1, 4, 10, 100], shape)
    return np.where(rng.random(shape) < 0.2, rng.integers(-8, 9, shape) / 2, spread)


def _clear_of_corners(src: Tensor, alpha: float, beta: float) -> Fill:
    """The slope jumps where `alpha * x + beta` is 0 or 1. Zeros replace the values that rounding could take across."""

    def fill(rng: np.random.Generator, shape: Shape) -> Array:
        x = src.values(rng).astype(np.float64)
        distance = np.minimum(abs(alpha * x + beta), abs(alpha * x + beta - 1))
        return np.where((distance > 0) & (distance < 4 * EPSILON * (1 + abs(beta))), 0, x)

    return fill


def _case(problem: Problem) -> Case:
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
    if name == "hardsigmoid" and problem["alpha"]:  # around the short stretch where it has a slope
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


_OPTIONS = {
    "dir": common.DIRECTION,
    "dt": common.TYPE,
    "tag": common.PLAIN_TAG,
    "alg": Option(attributes.eltwise_algorithm, "relu"),
    "alpha": Option(values.real, "0"),
    "beta": Option(values.real, "0"),
    "inplace": common.INPLACE,
    "mb": common.BATCH,
}
DRIVER = Driver("eltwise", _OPTIONS, common.one_shape, _case)

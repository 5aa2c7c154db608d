"""softmax and reduction."""

from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.bench import values
from tilewright.bench.check import EPSILON, Tolerance
from tilewright.bench.data import Array, Fill, Tensor, is_integer, limits, small, uniform
from tilewright.bench.drivers import common
from tilewright.bench.problem import Case, Driver, Option, Problem, SkipProblem
from tilewright.bench.shapes import dims
from tilewright.bench.values import Shape

_SOFTMAX_ALGORITHMS = {
    **dict.fromkeys(["softmax", "softmax_accurate"], "softmax"),
    **dict.fromkeys(["logsoftmax", "softmax_log"], "log"),
    **dict.fromkeys(["softmax_inf_as_zero", "softmax_accurate_inf_as_zero"], "inf_as_zero"),
}


def _softmax_backward(problem: Problem, shape: Shape) -> Case:
    axis, log = problem["axis"], problem["alg"] == "log"
    common.require_floats(problem["sdt"], problem["ddt"])
    if problem["attr-dropout"]:
        raise SkipProblem("only softmax's forward pass has dropout")

    def result(rng: np.random.Generator, shape: Shape) -> Array:
        weights = uniform(1, 8)(rng, shape)
        shares = weights / weights.sum(axis, keepdims=True)
        return np.asarray(np.log(shares) if log else shares)

    def gradients(diff_dst: Any, dst: Any, **modes: Any) -> Any:
        operation = tw.backward.log_softmax if log else tw.backward.softmax
        return operation(diff_dst, common.stand_in(src), axis, dst=dst, dtype=problem["ddt"], **modes)

    src = Tensor(shape, problem["sdt"], problem["stag"])
    dst = Tensor(shape, problem["ddt"], src.tag if problem["dtag"] == "any" else problem["dtag"], result)
    inputs = {"diff_dst": replace(dst, fill=uniform(-4, 4, 0.25)), "forward_dst": dst}
    tolerance = Tolerance(10 * EPSILON, of_largest=10 * EPSILON, zeros=1 if shape[axis] == 1 else 0.3)
    return Case(common.backward(gradients), inputs, src, tolerance)


def _softmax(problem: Problem) -> Case:
    shape, axis, algorithm = common.batched(problem, problem.shape), problem["axis"], problem["alg"]
    common.require_axis(shape, axis)
    if common.is_backward(problem):
        return _softmax_backward(problem, shape)
    plain = small(problem["sdt"], 2, 0.125)

    def peaked(rng: np.random.Generator, shape: Shape) -> Array:
        """About one value a row stands out, so that even an 8-bit result is not all zeros."""
        peaks = rng.random(shape) * shape[axis] < 1
        return np.asarray(plain(rng, shape) + 6 * peaks)

    log = algorithm == "log"
    operation = tw.log_softmax if log else partial(tw.softmax, inf_as_zero=algorithm == "inf_as_zero")
    mostly_zeros = limits(problem["ddt"]).bits <= 8 or problem["ddt"] == "s32" or shape[axis] == 1
    return Case(
        partial(operation, axis=axis),
        # A lone peak's logarithm is so near 0 that no sum in f32 gives it to a relative threshold.
        {"src": Tensor(shape, problem["sdt"], problem["stag"], plain if log else peaked)},
        Tensor(shape, problem["ddt"], problem["dtag"]),
        Tolerance((50 if log else 10) * EPSILON, zeros=1 if mostly_zeros else 0.3),
        scales_result=True,
    )


_SOFTMAX_OPTIONS = {
    "dir": common.DIRECTION,
    **common.SRC_AND_DST,
    "alg": Option(values.lookup(_SOFTMAX_ALGORITHMS), "softmax"),
    "axis": common.AXIS,
    "inplace": common.FALSE,
    "mb": common.BATCH,
}
SOFTMAX = Driver("softmax", _SOFTMAX_OPTIONS, common.one_shape, _softmax)

_REDUCTION_ALGORITHMS = "sum max min mul mean norm_lp_max norm_lp_sum norm_lp_power_p_max norm_lp_power_p_sum"


def _parse_reduction(text: str) -> tuple[Shape, ...]:
    src, dst = dims(text, 2)
    if any(kept not in (1, size) for size, kept in zip(src, dst)):
        raise ValueError(f"each of the result's sizes must be 1 or the source's, got {text!r}")
    return src, dst


def _reduction_fill(algorithm: str, dtype: str, length: int) -> Fill:
    """A neutral background and about six values a result that matter, so that it stays within every type."""
    if algorithm == "mean" or algorithm.startswith("norm"):
        return uniform(1, 8) if algorithm == "mean" else small(dtype, 4)
    if algorithm == "mul":
        neutral, others = 1, [2] if dtype.startswith("u") else [-1, 2] if is_integer(dtype) else [-1, 0.5, 2]
    elif algorithm == "sum":
        neutral, others = 0, list(range(1, 16) if dtype.startswith("u") else range(-9, 16))
    else:
        neutral, others = 50, list(range(1, 100))

    def fill(rng: np.random.Generator, shape: Shape) -> Array:
        return np.where(rng.random(shape) * length < 6, rng.choice(others, shape), neutral)

    return fill


def _reduction(problem: Problem) -> Case:
    (src, dst), algorithm = problem.shape, problem["alg"]
    axes = tuple(axis for axis, kept in enumerate(dst) if kept == 1)
    is_norm = algorithm.startswith("norm")
    keywords = {"p": problem["p"], "eps": problem["eps"]} if is_norm else {}
    fill = _reduction_fill(algorithm, problem["sdt"], prod(src[axis] for axis in axes))
    return Case(
        partial(tw.reduce, algorithm=algorithm, axis=axes, keepdims=True, **keywords),
        {"src": Tensor(src, problem["sdt"], problem["stag"], fill)},
        Tensor(dst, problem["ddt"], problem["dtag"]),
        Tolerance((5 if is_norm else 1) * EPSILON),
    )


_REDUCTION_OPTIONS = common.SRC_AND_DST | {
    "alg": Option(values.choice(_REDUCTION_ALGORITHMS, "reduction_"), "sum"),
    "p": Option(values.real, "1"),
    "eps": Option(values.real, "0"),
}
REDUCTION = Driver("reduction", _REDUCTION_OPTIONS, _parse_reduction, _reduction)

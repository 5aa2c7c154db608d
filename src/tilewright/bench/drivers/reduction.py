from functools import partial
from math import prod

import numpy as np

import tilewright as tw
from tilewright.bench import values
from tilewright.bench.check import EPSILON, Tolerance
from tilewright.bench.data import Array, Fill, Tensor, is_integer, small, uniform
from tilewright.bench.drivers import common
from tilewright.bench.problem import Case, Driver, Option, Problem
from tilewright.bench.shapes import dims
from tilewright.bench.values import Shape

_ALGORITHMS = "sum max min mul mean norm_lp_max norm_lp_sum norm_lp_power_p_max norm_lp_power_p_sum"


def _parse(text: str) -> tuple[Shape, ...]:
    src, dst = dims(text, 2)
    if any(kept not in (1, size) for size, kept in zip(src, dst)):
        raise ValueError(f"each of the result's sizes must be 1 or the source's, got {text!r}")
    return src, dst


def _fill(algorithm: str, dtype: str, length: int) -> Fill:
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


def _case(problem: Problem) -> Case:
    (src, dst), algorithm = problem.shape, problem["alg"]
    axes = tuple(axis for axis, kept in enumerate(dst) if kept == 1)
    is_norm = algorithm.startswith("norm")
    keywords = {"p": problem["p"], "eps": problem["eps"]} if is_norm else {}
    fill = _fill(algorithm, problem["sdt"], prod(src[axis] for axis in axes))
    return Case(
        partial(tw.reduce, algorithm=algorithm, axis=axes, keepdims=True, **keywords),
        {"src": Tensor(src, problem["sdt"], problem["stag"], fill)},
        Tensor(dst, problem["ddt"], problem["dtag"]),
        Tolerance((5 if is_norm else 1) * EPSILON),
    )


_OPTIONS = {
    "sdt": common.TYPE,
    "ddt": common.TYPE,
    "stag": common.PLAIN_TAG,
    "dtag": common.ANY_TAG,
    "alg": Option(values.choice(_ALGORITHMS, "reduction_"), "sum"),
    "p": Option(values.real, "1"),
    "eps": Option(values.real, "0"),
}
DRIVER = Driver("reduction", _OPTIONS, _parse, _case)

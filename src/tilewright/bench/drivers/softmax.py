from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.bench import values
from tilewright.bench.check import EPSILON, Tolerance
from tilewright.bench.data import Array, Tensor, limits, small, uniform
from tilewright.bench.drivers import common
from tilewright.bench.problem import Case, Driver, Option, Problem, Senseless
from tilewright.bench.values import Shape

_ALGORITHMS = {
    **dict.fromkeys(["softmax", "softmax_accurate"], "softmax"),
    **dict.fromkeys(["logsoftmax", "softmax_log"], "log"),
    **dict.fromkeys(["softmax_inf_as_zero", "softmax_accurate_inf_as_zero"], "inf_as_zero"),
}


def _backward(problem: Problem, shape: Shape) -> Case:
    axis, log = problem["axis"], problem["alg"] == "log"
    common.require_floats(problem["sdt"], problem["ddt"])
    if problem["attr-dropout"]:
        raise Senseless("only softmax's forward pass has dropout")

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


def _case(problem: Problem) -> Case:
    shape, axis, algorithm = common.batched(problem, problem.shape), problem["axis"], problem["alg"]
    common.require_axis(shape, axis)
    if common.is_backward(problem):
        return _backward(problem, shape)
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


_OPTIONS = {
    "dir": common.DIRECTION,
    "sdt": common.TYPE,
    "ddt": common.TYPE,
    "stag": common.PLAIN_TAG,
    "dtag": common.ANY_TAG,
    "alg": Option(values.lookup(_ALGORITHMS), "softmax"),
    "axis": common.AXIS,
    "inplace": common.INPLACE,
    "mb": common.BATCH,
}
DRIVER = Driver("softmax", _OPTIONS, common.one_shape, _case)

from dataclasses import replace

import tilewright as tw
from tilewright.bench import values
from tilewright.bench.check import EPSILON, Tolerance
from tilewright.bench.data import Tensor, among, is_integer, small
from tilewright.bench.drivers import common
from tilewright.bench.problem import Case, Driver, Option, Problem
from tilewright.bench.shapes import dims


def _case(problem: Problem) -> Case:
    types = problem["sdt"]
    fills = small(types[0], 8, 0.25), among(1, 2, 3) if is_integer(types[1]) else among(-0.5, 0.25, 0.75, 2)
    src, weights = (Tensor(*parts) for parts in zip(problem.shape, types, problem["stag"], fills))
    inputs, tolerance = {"src": src, "wei": weights}, Tolerance(2 * EPSILON)
    if not common.is_backward(problem):
        return Case(tw.prelu, inputs, src, tolerance)
    inputs = {"diff_dst": replace(src, fill=among(-2, -1, 1, 2)), **inputs}
    call = common.backward(lambda *operands: tw.backward.prelu(*map(common.differentiable, operands)))
    return Case(call, inputs, src, tolerance, extras={"diff_wei": (weights, tolerance)})


_OPTIONS = {
    "dir": common.DIRECTION,
    "sdt": Option(values.several(values.dtype, 2), "f32"),
    "stag": Option(values.several(values.tag, 2), "abx:any"),
}
DRIVER = Driver("prelu", _OPTIONS, lambda text: dims(text, 2), _case)

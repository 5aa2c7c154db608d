from functools import partial
from typing import Any

import tilewright as tw
from tilewright.bench import attributes, values
from tilewright.bench.check import EPSILON, Tolerance
from tilewright.bench.data import Tensor, among, is_integer, small, uniform
from tilewright.bench.drivers import common
from tilewright.bench.problem import Case, Driver, Option, Problem
from tilewright.bench.shapes import broadcast, dims
from tilewright.bench.values import Shape

_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}


def _parse(text: str) -> tuple[Shape, ...]:
    shapes = dims(text, 2)
    return *shapes, broadcast(*shapes)


def _select(a: Any, b: Any, condition: Any, **keywords: Any) -> Any:
    return tw.select(condition != 0, a, b, **keywords)


def _case(problem: Problem) -> Case:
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


_OPTIONS = {
    "sdt": Option(values.several(values.dtype, 2, shared=False), "f32:f32"),
    "ddt": common.TYPE,
    "stag": Option(values.several(values.tag, 2), "abx:any"),
    "dtag": common.ANY_TAG,
    "strides": common.strides_option(3),
    "alg": Option(attributes.binary_algorithm, "add"),
    "inplace": common.INPLACE,
}
DRIVER = Driver("binary", _OPTIONS, _parse, _case)

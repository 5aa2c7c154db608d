from functools import partial
from typing import Any

import tilewright as tw
from tilewright.bench import values
from tilewright.bench.check import Tolerance
from tilewright.bench.data import Tensor, is_integer, small
from tilewright.bench.drivers import common
from tilewright.bench.problem import Case, Driver, Option, Problem


def _case(problem: Problem) -> Case:
    shape, axis, size = problem.shape, problem["axis"], problem["group"]
    common.require_axis(shape, axis)
    if shape[axis] % size:
        raise tw.InvalidArgument(f"shuffle: group: expected a divisor of {shape[axis]}, got {size}")
    data, groups = Tensor(shape, problem["dt"], problem["tag"], small(problem["dt"], 120)), max(shape[axis] // size, 1)
    if not common.is_backward(problem):
        return Case(partial(tw.shuffle, groups=groups, axis=axis), {"src": data}, data, Tolerance())

    def gradients(diff_dst: Any) -> Any:
        if is_integer(data.dtype):  # they have no gradient, so what oneDNN calls one is the inverse shuffle
            return (tw.shuffle(diff_dst, size, axis),)
        return tw.backward.shuffle(diff_dst, common.stand_in(data), groups, axis)

    return Case(common.backward(gradients), {"diff_dst": data}, data, Tolerance())


_OPTIONS = {
    "dir": common.DIRECTION,
    "dt": common.TYPE,
    "tag": common.PLAIN_TAG,
    "axis": common.AXIS,
    "group": Option(values.positive, "1"),
}
DRIVER = Driver("shuffle", _OPTIONS, common.one_shape, _case)

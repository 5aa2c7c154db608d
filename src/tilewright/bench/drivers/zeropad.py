"""oneDNN clears a blocked layout's padding in a step of its own. Here that is part of writing the result."""

import tilewright as tw
from tilewright.bench.check import Tolerance
from tilewright.bench.data import Tensor, uniform
from tilewright.bench.drivers import common
from tilewright.bench.problem import Case, Driver, Problem


def _case(problem: Problem) -> Case:
    src = Tensor(problem.shape, problem["dt"], fill=uniform(1, 6), repeats=True)
    return Case(tw.reorder, {"src": src}, Tensor(problem.shape, problem["dt"], problem["tag"]), Tolerance())


DRIVER = Driver("zeropad", {"dt": common.TYPE, "tag": common.PLAIN_TAG}, common.one_shape, _case)

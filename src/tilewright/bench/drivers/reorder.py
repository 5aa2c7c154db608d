import numpy as np

import tilewright as tw
from tilewright.bench import values
from tilewright.bench.check import Tolerance
from tilewright.bench.data import Array, Tensor, small
from tilewright.bench.drivers import common
from tilewright.bench.problem import Case, Driver, Option, Problem
from tilewright.bench.values import Shape


def _case(problem: Problem) -> Case:
    if problem["oflag"]:
        raise tw.Unsupported("oneDNN's compensation buffers")

    def fill(rng: np.random.Generator, shape: Shape) -> Array:
        """Ties within the narrowest types, and values that saturate the 8-bit ones."""
        near, far = (small(problem["sdt"], reach, 0.25)(rng, shape) for reach in (8, 300))
        return np.where(rng.random(shape) < 0.7, near, far)

    shape, (src_strides, dst_strides) = problem.shape, problem["strides"]
    hidden = {axis: f"dim{axis}" for axis in range(len(shape)) if problem["runtime-dim-mask"] >> axis & 1}
    src = Tensor(shape, problem["sdt"], problem["stag"], fill, src_strides, hidden)
    dst = Tensor(shape, problem["ddt"], problem["dtag"], None, dst_strides, hidden)
    return Case(tw.reorder, {"src": src}, dst, Tolerance(zeros=0.8))


_OPTIONS = {
    "sdt": common.TYPE,
    "ddt": common.TYPE,
    "stag": common.PLAIN_TAG,
    "dtag": common.PLAIN_TAG,
    "strides": common.strides_option(2),
    "oflag": Option(str),
    "runtime-dim-mask": Option(values.natural, "0"),
    "cross-engine": Option(values.choice("none cpu2gpu gpu2cpu"), "none"),
}
DRIVER = Driver("reorder", _OPTIONS, common.one_shape, _case)

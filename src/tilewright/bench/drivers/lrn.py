from dataclasses import replace
from functools import partial

import tilewright as tw
from tilewright.bench import values
from tilewright.bench.check import EPSILON, Tolerance
from tilewright.bench.data import Tensor, uniform
from tilewright.bench.drivers import common
from tilewright.bench.problem import Case, Driver, Option, Problem
from tilewright.bench.shapes import descriptor

_KEYS = {"mb": 2, "ic": None, "ls": 5, "alpha": 1 / 8192, "beta": 0.75, "k": 1.0}
_ACROSS = {"across": True, "across_channels": True, "within": False, "within_channel": False}


def _case(problem: Problem) -> Case:
    keys = problem.shape[0]
    keywords = {name: keys[name] for name in ("alpha", "beta", "k")}
    keywords |= {"size": keys["ls"], "across_channels": problem["alg"]}
    # Large enough for the default alpha to matter.
    src = Tensor(common.image_shape(problem), problem["dt"], problem["tag"], uniform(-120, 120))
    if not common.is_backward(problem):
        return Case(partial(tw.lrn, **keywords), {"src": src}, src, Tolerance(16 * EPSILON))
    inputs = {"diff_dst": replace(src, fill=uniform(-4, 4, 0.25)), "src": src}
    tolerance = Tolerance(16 * EPSILON, of_largest=16 * EPSILON)
    return Case(common.backward(partial(tw.backward.lrn, **keywords)), inputs, src, tolerance)


_OPTIONS = {
    "dir": common.DIRECTION,
    "dt": common.TYPE,
    "tag": common.PLAIN_TAG,
    "alg": Option(values.lookup(_ACROSS, "lrn_"), "across"),
    "mb": common.BATCH,
}
DRIVER = Driver("lrn", _OPTIONS, lambda text: descriptor(text, _KEYS, "i"), _case)

import tilewright as tw
from tilewright.bench import values
from tilewright.bench.check import EPSILON, Tolerance
from tilewright.bench.data import Tensor, small
from tilewright.bench.drivers import common
from tilewright.bench.problem import Case, Driver, Option, Problem

_REACH = 32


def _case(problem: Problem) -> Case:
    types = problem["sdt"]
    tags, scales = (common.for_each_input(problem, name, len(types)) for name in ("stag", "scales"))
    sources = (Tensor(problem.shape, dtype, tag, small(dtype, _REACH, 0.25)) for dtype, tag in zip(types, tags))
    relative = len(types) * EPSILON
    return Case(
        lambda *srcs, **keywords: tw.sum(list(srcs), list(scales), **keywords),
        {f"msrc{index}": tensor for index, tensor in enumerate(sources)},
        Tensor(problem.shape, problem["ddt"], problem["dtag"]),
        Tolerance(relative, absolute=relative * _REACH * max(map(abs, scales)), zeros=0.6),  # terms may cancel
    )


_OPTIONS = {
    "sdt": Option(values.any_number(values.dtype), "f32:f32"),
    "ddt": common.TYPE,
    "stag": Option(values.any_number(values.tag), "abx"),
    "dtag": Option(values.tag, "undef"),
    "scales": Option(values.any_number(values.real), "1"),
    "inplace": common.INPLACE,
}
DRIVER = Driver("sum", _OPTIONS, common.one_shape, _case)

import tilewright as tw
from tilewright.bench import values
from tilewright.bench.check import Tolerance
from tilewright.bench.data import Tensor, small
from tilewright.bench.drivers import common
from tilewright.bench.problem import Case, Driver, Option, Problem
from tilewright.bench.shapes import dims


def _case(problem: Problem) -> Case:
    shapes, axis, dtype = problem.shape, problem["axis"], problem["sdt"]
    common.require_axis(shapes[0], axis)
    tags = common.for_each_input(problem, "stag", len(shapes))
    sources = (Tensor(shape, dtype, tag, small(dtype, 60, 0.5)) for shape, tag in zip(shapes, tags))
    joined = *shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :]
    return Case(
        lambda *srcs, **keywords: tw.concat(list(srcs), axis, **keywords),
        {f"msrc{index}": tensor for index, tensor in enumerate(sources)},
        Tensor(joined, problem["ddt"], problem["dtag"]),
        Tolerance(zeros=0.6),  # u8 holds no negative value
    )


_OPTIONS = {
    "sdt": common.TYPE,
    "ddt": common.TYPE,
    "stag": Option(values.any_number(values.tag), "abx"),
    "dtag": Option(values.tag, "undef"),
    "axis": common.AXIS,
}
DRIVER = Driver("concat", _OPTIONS, dims, _case)

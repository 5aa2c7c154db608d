"""The ways in which a user can run a problem. Each takes its operands and then, if it has one, `out`."""

import functools

import tilewright as tw
from tests.support.layouts import Placed, anywhere
from tests.support.problems import generate


def directly(problem, arrays, *out):
    return problem(arrays, *out)


def with_constants(problem, arrays, *out):
    src, *constants = arrays
    return tw.compile(lambda src, *out: problem([src, *constants], *out), src, *out)(src, *out)


def in_chosen_layouts(problem, arrays, *out):
    descs = [tw.Desc(array.shape, array.dtype, "any") for array in problem.arrays]
    return tw.compile(problem, descs, *out)(arrays, *out)


def with_run_time_dimensions(problem, arrays, *out):
    src = problem.operands[0]
    shape = [n if n == 1 or axis in problem.fixed_axes else f"axis{axis}" for axis, n in enumerate(src.shape)]
    return tw.compile(problem, [tw.Desc(shape, src.dtype), *arrays[1:]], *out)(arrays, *out)


WAYS = [directly, with_constants, directly, in_chosen_layouts, with_constants, with_run_time_dimensions]


def check_against_reference(kind, seed, allocate=None, **choices):
    """One random problem, in random layouts. The seed also picks the way to run it."""
    problem, draw = generate(kind, seed, **choices)
    allocate = allocate or functools.partial(anywhere, draw)
    arrays = [Placed(draw, array, allocate).operand for array in problem.arrays]
    run = functools.partial(WAYS[seed % len(WAYS)], problem, arrays)
    if problem.held is None:
        problem.check(run(), problem.expected())
    else:
        out = Placed(draw, problem.held, allocate, writable=True)
        run(out.operand)
        problem.check(out.operand, problem.expected())
        out.assert_only_elements_were_written()

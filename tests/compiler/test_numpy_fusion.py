"""Common forms of NumPy code, such as a function of every pair of points, store no large intermediate value."""

import itertools
import random

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, f32, integers
from tests.support.layouts import against_fence
from tilewright.compiler.passes import planned
from tilewright.compiler.passes.kernel import dead_stores
from tilewright.compiler.tracing.tracer import trace
from tilewright.core.dims import evaluate, product
from tilewright.kernels.plan import TargetInfo


def distances(x, y):
    return ((x[:, None] - y) ** 2).sum(-1)


def nearest(x, y):
    return distances(x, y).min(1)


def forces(x, y):
    offsets = y - x[:, None]
    return (offsets * (offsets**2).sum(-1, keepdims=True)).sum(1)


def weighted(x, y):
    return abs(x[:, None, 0] - y[:, 0]) @ y[:, 1]


def two_readers(x, y):
    gaps = x[:, None, 0] - y[:, 0]
    return (gaps * gaps).sum(0).max() + np.maximum(gaps, 0).sum(1)


@pytest.mark.parametrize(
    "function, width", [(distances, 3), (distances, 20), (nearest, 2), (forces, 3), (weighted, 2), (two_readers, 2)]
)
def test_no_intermediate_value_has_an_element_for_each_pair(function, width):
    x, y = integers(150, width), integers(130, width)
    assert_same(tw.compile(function, x, y)(x, y), function(x, y))
    plan = planned(trace(function, (x, y)).graph, TargetInfo((), lambda dtype, n: 16))
    scratch = {buffer for kernel in plan.kernels for buffer in kernel.writes()} - {plan.outputs[0].buffer}
    assert max(evaluate(buffer.nbytes) for buffer in scratch) < len(x) * len(y)


def test_run_time_sizes_and_a_constant_operand(isa):
    y = integers(130, 3)
    program = tw.compile(lambda x, z: (distances(x, y), distances(x, z), forces(x, y)), f32("n", 3), f32("m", 3))
    for n, m in (37, 50), (0, 5), (5, 0), (1, 1):
        x, z = integers(n, 3), integers(m, 3, seed=1)
        for got, expected in zip(program(x, z), (distances(x, y), distances(x, z), forces(x, y))):
            assert_same(got, expected)


def test_an_operand_that_is_written_between_two_readers_of_its_differences():
    def function(x, y):
        gaps = x[:, None] - y
        first = gaps.sum(0)
        y += 1
        return first, gaps.sum(1)

    x, y = integers(150), integers(130)
    for got, expected in zip(tw.compile(function, x, y)(x, y.copy()), function(x, y.copy())):
        assert_same(got, expected)


def test_short_reductions_keep_nan_and_the_first_of_equal_values():
    x = integers(9000, 3)
    x[::7, 1] = np.nan
    results = tw.compile(lambda x: [tw.reduce(x, name, 1) for name in ("argmax", "min", "mul", "sum")], x)(x)
    for got, expected in zip(results, (x.argmax(1), x.min(1), x.prod(1), x.sum(1))):
        assert_same(got, expected)


def test_a_formula_goes_into_each_part_of_a_split_reduction():
    program = tw.compile(lambda x: abs(x[1:] - x[:-1]).sum(), f32("n"))
    assert {kernel.name for kernel in program.kernels} == {"reduce"}
    for x in map(integers, (0, 1, 100, 16385, 40_000)):
        assert_same(program(x), abs(np.diff(x)).sum())


def periodic(u):
    return np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -3, 1) - 4 * np.roll(u, 0, 0)


def test_a_periodic_stencil_is_one_kernel_that_stays_inside_its_operand(isa):
    for declared, shapes in (f32(130, 131), [(130, 131)]), (f32("n", "m"), [(5, 37), (1, 1), (0, 3), (2, 0), (3, 2)]):
        program = tw.compile(periodic, declared)
        assert len(program.kernels) == 1
        for u, side in itertools.product((integers(*shape) for shape in shapes), ("start", "end")):
            assert_same(program(against_fence(u, side)), periodic(u))


def heat(u):
    new = u.copy()
    new[1:-1, 1:-1] += u[2:, 1:-1] + u[:-2, 1:-1] - u[1:-1, 2:]
    return new


def framed(u):
    new = np.zeros_like(u)
    new[3:, :-2] = u[:-3, 2:]
    return new


@pytest.mark.parametrize("function", [heat, framed])
def test_a_fill_or_a_copy_spares_the_inside_that_is_overwritten(function, isa):
    u = integers(400, 401)
    assert_same(tw.compile(function, u)(u), function(u))
    plan = planned(trace(function, (u,)).graph, TargetInfo((), lambda dtype, n: 16))
    assert sum(product(kernel.sizes) for kernel in plan.kernels if plan.outputs[0].buffer in kernel.writes()) == u.size


def test_any_write_over_any_first_value(seed, monkeypatch):
    monkeypatch.setattr(dead_stores, "LEAST_POINTS", 32)
    draw = random.Random(seed)
    shape = [draw.randint(3, 6) for _ in range(draw.randint(0, 2))] + [draw.randint(36, 50)]
    part = tuple(slice(draw.choice([None, 1]), draw.choice([None, -1]), draw.choice([1, 1, 1, 2])) for _ in shape)
    first = draw.choice([np.copy, np.ones_like, lambda x: x + x[..., :1], lambda x: np.flip(x).copy(), np.square])
    between, update = draw.choice(["", "", "", "read", "write"]), draw.choice(["set", "add", "mirror"])

    def function(x):
        y = first(x)
        total = (y if between == "read" else x).sum(0)
        if between == "write":
            x += 1
        y[part] = x[part] * 2 + {"set": 0, "add": y[part], "mirror": np.flip(y)[part]}[update]
        return y, total

    x = integers(*shape, seed=seed)
    for got, expected in zip(tw.compile(function, x)(x.copy()), function(x.copy())):
        assert_same(got, expected)

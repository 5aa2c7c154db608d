"""How a long reduction is split into partial reductions."""

import math

import numpy as np
import pytest

import tilewright as tw
from tests.support import f32
from tests.unit.primitives.plans import lowered
from tilewright.core.dtypes import F32, F64
from tilewright.primitives.base.space import LEAST_TERMS, PARTIAL_SIZE, strip_mined


@pytest.mark.parametrize("length", [-1, 1, 4, 7])
def test_strip_mining_visits_each_position_once_and_numbers_the_groups_in_order(length):
    for extent in range(1, 16):
        groups = {
            part.first + n: [*range(part.start + n * part.length, part.start + (n + 1) * part.length)]
            for part in strip_mined(extent, length)
            for n in range(part.groups)
        }
        step = extent if length == -1 else length
        assert groups == dict(enumerate([*range(extent)][start : start + step] for start in range(0, extent, step)))


def offsets(load, sizes):
    """Of the element at each point of the loops."""
    points = np.indices(sizes, sparse=True)
    return np.broadcast_to(load.offset + sum(points[a] // d * stride for a, d, stride in load.terms), sizes)


def sum_over(shape, axis):
    return lowered(lambda x: tw.reduce(x, "sum", axis), f32(*shape)).kernels


@pytest.mark.parametrize(
    ("shape", "axis"), [((70001,), 0), ((3, 40009), 1), ((1031, 70), 0), ((301, 5, 7), (0, 2)), ((67, 3, 521), (0, 2))]
)
def test_the_partial_reductions_read_each_element_once_and_their_merge_is_in_f64(shape, axis):
    *partials, merge = sum_over(shape, axis)
    read = [offsets(kernel.loads()[0], kernel.sizes).ravel() for kernel in partials]
    written = [offsets(kernel.stores[0].place, kernel.sizes[: kernel.kept]).ravel() for kernel in partials]
    np.testing.assert_array_equal(np.sort(np.concatenate(read)), range(math.prod(shape)))
    np.testing.assert_array_equal(np.sort(np.concatenate(written)), np.sort(offsets(*merge.loads(), merge.sizes), None))
    assert LEAST_TERMS / 2 < math.prod(partials[0].sizes[partials[0].kept :]) <= PARTIAL_SIZE
    assert [kernel.reductions[0].term.dtype for kernel in (partials[0], merge)] == [F32, F64]


@pytest.mark.parametrize(("shape", "axis"), [((1000,), 0), ((64, 100_000), 1), ((100, 70), 0), ((0, 100_000), 1)])
def test_short_reductions_and_those_with_many_results_are_one_kernel(shape, axis):
    assert len(sum_over(shape, axis)) == 1


def test_a_length_that_divides_the_axis_spares_the_tail():
    partial, _ = sum_over((100_000,), 0)
    assert partial.sizes == (8, 12_500)

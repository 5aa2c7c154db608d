"""A sum of integer products runs in 32 bits only where its worst case, worked out here, fits them."""

import itertools

import numpy as np
import pytest

import tilewright as tw
from tests.unit.primitives.plans import lowered
from tilewright.core.dtypes import S32


def product(k, src, zero_point=None, weights=None, dtype="f32"):
    def function(a, b):
        a = a if zero_point is None else tw.Quantized(a, 1.0, zero_point)
        return tw.matmul(a, b if weights is None else weights, dtype=dtype)

    return lowered(function, tw.Desc((2, k), src), tw.Desc((k, 3), "s8"))


def is_in_32_bits(plan):
    return plan.kernels[-1].dot.acc is S32


def longest_sum(a, b):
    return (2**31 - 1) // max(abs(x * y) for x, y in itertools.product(a, b))


@pytest.mark.parametrize(
    ("src", "zero_point", "centred"),
    [("u8", None, (0, 255)), ("s8", None, (-128, 127)), ("u4", None, (0, 15)), ("s8", 100, (-228, 27))],
)
def test_the_longest_sum_that_fits(src, zero_point, centred):
    k = longest_sum(centred, (-128, 127))
    assert is_in_32_bits(product(k, src, zero_point))
    assert not is_in_32_bits(product(k + 1, src, zero_point))


def test_constant_weights_are_judged_by_their_values_and_not_by_their_type():
    k = longest_sum((0, 255), (-100, 7))
    for count, fits in (k, True), (k + 1, False):
        weights = np.resize(np.int8([-100, 7]), (count, 3))
        assert is_in_32_bits(product(count, "u8", weights=weights)) == fits


def test_a_plain_result_of_32_bits_may_wrap():
    assert is_in_32_bits(product(1 << 20, "u8", dtype="s32"))
    assert not is_in_32_bits(product(1 << 20, "u8", dtype="s64"))


def test_a_run_time_length_is_required_to_fit():
    plan = product("k", "u8")
    assert is_in_32_bits(plan)
    assert [(low, high) for low, high, _ in plan.requirements] == [("k", longest_sum((0, 255), (-128, 127)))]
    assert not is_in_32_bits(product("k", "s32"))


@pytest.mark.parametrize(("dtype", "is_checked"), [("u8", False), ("s32", True)])
def test_a_run_time_zero_point_is_checked_unless_its_type_bounds_it(dtype, is_checked):
    descs = tw.Desc((2, 64), "u8"), tw.Desc((), dtype), tw.Desc((64, 3), "s8")
    plan = lowered(lambda a, zero_point, b: tw.matmul(tw.Quantized(a, 1.0, zero_point), b), *descs)
    assert any(kernel.fault for kernel in plan.kernels) == is_checked

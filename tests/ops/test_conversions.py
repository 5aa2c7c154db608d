"""Conversions, bit for bit against ml_dtypes, on each instruction set."""

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, every_value, numpy_type

pytestmark = [pytest.mark.usefixtures("isa"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]

FLOATS = ["bf16", "f16", "f8_e5m2", "f8_e4m3", "f4_e2m1"]
INTEGERS = ["s8", "u8", "s4", "u4"]
EVERY_BINADE = np.arange(0, 1 << 32, 65_521).astype(np.uint32).view(np.float32)
SPECIAL = np.float32([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan])


def every_code(name):
    dtype = numpy_type(name)
    return np.arange(1 << tw.Desc((), name).dtype.bits).astype(f"u{dtype.itemsize}").view(dtype)


def hard_cases(name, dtype):
    """Each value of a low-precision type, each tie between two, the one beyond the largest, and their neighbours."""
    grid = every_value(name)
    grid = np.r_[2 * grid[0] - grid[1], grid, 2 * grid[-1] - grid[-2]]
    points = np.r_[grid, (grid[:-1] + grid[1:]) / 2, SPECIAL, EVERY_BINADE].astype(dtype)
    return np.r_[points, np.nextafter(points, dtype(np.inf)), np.nextafter(points, dtype(-np.inf))]


def converted(x, name):
    return np.asarray(tw.reorder(x, dtype=name))


def assert_same_bits(got, expected, x):
    """A NaN's payload aside."""
    assert got.dtype == expected.dtype
    bits, wanted = (array.view(f"u{array.itemsize}") for array in (got, expected))
    agree = (bits == wanted) | (np.isnan(np.float64(got)) & np.isnan(np.float64(expected)))
    assert agree.all(), f"{got[~agree]} for {expected[~agree]}, from {x[~agree]}"


@pytest.mark.parametrize("name", [*FLOATS, "e8m0", *INTEGERS])
def test_every_code_widens_exactly(name):
    x = every_code(name)
    packed = tw.Memory(tw.Desc(x.shape, name))
    packed.assign(x)
    for src, wide in (x, np.float32), (packed, np.float32), (packed, np.float64):
        assert_same_bits(converted(src, wide), x.astype(wide), x)


@pytest.mark.parametrize("name", FLOATS)
def test_f32_narrows_as_ml_dtypes_does(name):
    x = hard_cases(name, np.float32)
    assert_same_bits(converted(x, name), x.astype(numpy_type(name)), x)
    assert converted(SPECIAL, name).tobytes() == SPECIAL.astype(numpy_type(name)).tobytes()


@pytest.mark.parametrize("name", [*FLOATS, "f32"])
def test_f64_narrows_as_ml_dtypes_does(name):
    x = np.r_[hard_cases(name.replace("f32", "f16"), np.float64), 1e300, -1e300, 1e-300, 1 + 2.0**-24]
    assert_same_bits(converted(x, name), x.astype(numpy_type(name)), x)


# For a NaN, f4 has a zero of the other sign, and a GPU's arithmetic drops that sign.
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.cpu] * (n == "f4_e2m1")) for n in FLOATS])
def test_every_code_converts_to_each_low_precision_float(name):
    for other in [*FLOATS, "s8", "u4"]:
        x = every_code(other)
        expected = x if other == name else np.float32(x).astype(numpy_type(name))
        assert_same_bits(converted(x, name), expected, x)


def test_e8m0_rounds_down_and_has_no_zero_or_sign():
    x = hard_cases("e8m0", np.float32)
    expected = np.where(x > 0, x.view(np.uint32) >> 23, 255)
    assert_same(converted(x, "e8m0").view(np.uint8), np.uint8(expected))


@pytest.mark.parametrize("name", [*INTEGERS, "s32", "s64"])
def test_integers_round_to_even_and_saturate(name):
    low, high = tw.Desc((), name).dtype.limits
    edges = [sign * 2.0**power + step for sign in (1, -1) for power in (31, 63) for step in (-128, -0.5, 0)]
    floats = np.r_[np.arange(-300, 300, 0.25), SPECIAL, EVERY_BINADE[::64], edges]
    for x in floats, np.float32(floats), np.int64([-(2**63), 2**63 - 1, 2**31, -9, 200]), every_code("u8"):
        expected = [0 if n != n else round(min(max(n, low), high)) for n in x.tolist()]
        assert converted(x, name).astype(np.int64).tolist() == expected


def test_bool_is_whether_a_value_is_not_zero():
    assert_same(converted(np.r_[SPECIAL, np.float32(1e-45)], "bool"), np.array([0, 0, 1, 1, 1, 1, 1], bool))
    assert_same(converted(np.uint8([0, 1, 2]).view(bool), "f32"), np.float32([0, 1, 1]))


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(("dtype", "zero_point"), [(np.uint8, 7), (np.int8, -3)])
def test_rounding_before_a_zero_point_decides_ties_as_it_is_written(dtype, zero_point):
    x = np.float32([*np.arange(-300, 300, 0.5), 0.50000006, 2**22 + 1, -(2**23) - 2**22, 1e30, -np.inf, np.nan])
    got = tw.eltwise(x, "round", post=[tw.post.binary(dtype(zero_point), "add")], dtype=dtype)
    expected = np.nan_to_num(np.rint(x) + zero_point).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    np.testing.assert_array_equal(got, expected.astype(dtype), strict=True)

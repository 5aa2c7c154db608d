"""Quantized and integer values whose sums leave 32 bits, and scales whose sign only a call can tell."""

import numpy as np
import pytest
import scipy.sparse

import tilewright as tw
from tests.support import assert_same, integers, refused

K = 66_312
TOTAL = 255 * 127 * K


def close(got, expected, rtol=2e-7):
    np.testing.assert_allclose(got, np.broadcast_to(float(expected), got.shape), rtol=rtol)


def bytes_of(k, rows=2, columns=3):
    return np.full((rows, k), 255, np.uint8), np.full((k, columns), 127, np.int8)


@pytest.mark.large
def test_a_long_quantized_product_is_right(isa):
    a, b = bytes_of(K)
    close(tw.matmul(tw.Quantized(a, 1.0), tw.Quantized(b, 1.0)), TOTAL)


PRODUCTS = {
    "plain to f32": lambda a, b: tw.matmul(a, b, dtype="f32"),
    "plain to s64": lambda a, b: tw.matmul(a, b, dtype="s64"),
    "to f64": lambda a, b: tw.matmul(tw.Quantized(a, 1.0), b, dtype="f64"),
    "to s32": lambda a, b: tw.matmul(tw.Quantized(a, 0.5), b, dtype="s32") * 2.0,
    "constant weights": lambda a, _: tw.matmul(tw.Quantized(a, 1.0), bytes_of(K)[1]),
    "inner product": lambda a, b: tw.inner_product(tw.Quantized(a, 1.0), b.T),
    "conv": lambda a, b: tw.conv(tw.Quantized(a.reshape(2, -1, 3, 3), 1.0), b.T.reshape(3, -1, 3, 3)),
    "depthwise": lambda a, b: tw.conv(tw.Quantized(a[None], 1.0), b.T[:2, None], groups=2),
    "grouped": lambda a, b: tw.matmul(tw.Quantized(a, 1.0), b[None], group_ends=np.array([2])),
    "grouped k": lambda a, b: tw.matmul(tw.Quantized(a, 1.0), b, group_ends=np.array([K])),
    "sparse": lambda _, b: tw.matmul(scipy.sparse.csr_array(bytes_of(K)[0]), b, dtype="f32"),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_every_product_holds_a_sum_beyond_32_bits(name):
    a, b = bytes_of(K)
    close(tw.compile(PRODUCTS[name], a, b)(a, b), TOTAL)


def test_a_long_group_of_one_scale_is_right():
    a, b = bytes_of(2 * 66_320)
    weights = tw.Quantized(b, np.ones((2, 3), np.float32))
    for src in a, tw.Quantized(a, np.ones((2, 2), np.float32)):
        close(tw.matmul(src, weights), 255 * 127 * 2 * 66_320, rtol=1e-3)  # the groups' scaled sums add up in f32


def test_zero_points_count_towards_the_sum():
    a, b = bytes_of(40_000)
    close(tw.matmul(tw.Quantized(a, 1.0, np.uint8(0)), tw.Quantized(b, 1.0, np.int8(-128))), 255 * 255 * 40_000)
    a, b = bytes_of(4)
    far = tw.compile(lambda a, b: tw.matmul(tw.Quantized(a, 1.0, -(2**24)), tw.Quantized(b, 1.0, 2**33)), a, b)
    close(far(a, b), (255 + 2**24) * (127 - 2**33) * 4)


def test_a_run_time_zero_point_that_is_too_far_off_is_refused():
    a, b = bytes_of(4)
    close(tw.matmul(tw.Quantized(a, 1.0, -(2**20)), b), (255 + 2**20) * 127 * 4)
    with refused("matmul: src.zero_point: expected one near enough to the values"):
        tw.matmul(tw.Quantized(a, 1.0, -(2**24)), b)
    with refused("matmul: weights.zero_point: expected one near enough"):
        tw.matmul(tw.Quantized(a, 1.0, 0), tw.Quantized(b, 1.0, np.int32([[0, 2**22, 0]])))


def test_a_run_time_k_that_32_bits_may_not_hold_is_refused():
    descs = tw.Desc((2, "k"), "u8"), tw.Desc(("k", 3), "s8")
    program = tw.compile(lambda a, b: tw.matmul(tw.Quantized(a, 1.0), b), *descs)
    close(program(*bytes_of(65_793)), 255 * 127 * 65_793)
    with refused("matmul: src: expected at most 65793 products in a sum of run-time length"):
        program(*bytes_of(K))


def test_wide_values_are_multiplied_without_wrapping():
    a = np.full((2, 4), 2**31 - 1, np.int32)
    close(tw.matmul(tw.Quantized(a, 1.0), tw.Quantized(a.T, 1.0)), 4 * (2**31 - 1) ** 2)
    assert (tw.matmul(a[:, :1], a.T[:1], dtype="s64") == (2**31 - 1) ** 2).all()
    assert_same(tw.matmul(a, a.T), a @ a.T)
    close(tw.matmul(np.ones((1, 2), np.float32), tw.Quantized(a, 1.0, 2**31 - 4)), 6)


def test_the_integer_gemm_holds_a_long_sum():
    (a, b), c = bytes_of(K, 1, 1), np.zeros(1, np.int32)
    tw.blas.gemm_u8s8s32("N", "N", "F", 1, 1, K, 0.5, a, K, 0, b, 1, 0, 0, c, 1, np.zeros(1, np.int32))
    assert c[0] == TOTAL // 2


@pytest.mark.parametrize(
    "values, zero_point",
    [(np.int32([2**31 - 1, -(2**31)]), np.int32(-5)), (np.int32([2**30 + 1]), 2**30), (np.uint8([255]), -(2**40))],
)
def test_a_zero_point_is_taken_off_without_wrapping(values, zero_point):
    assert_same(tw.dequantize(tw.Quantized(values, 1.0, zero_point)), np.float32(values.astype(float) - zero_point))


@pytest.mark.parametrize("value", [np.uint8(255), np.int64(2**62), np.float32(0.1)])
def test_the_average_of_a_large_window_neither_wraps_nor_stalls(value):
    x = np.broadcast_to(value, (1, 1, 3000, 3000))
    close(tw.pool(x, "avg_include_padding", 3000, dtype="f32"), value)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16])
def test_max_pooling_follows_the_sign_of_a_run_time_scale(dtype):
    def function(values, scale):
        result, winners = tw.pool(tw.Quantized(values, scale, 3), "max", 2, return_stats=True)
        assert result.values.dtype == dtype
        return tw.dequantize(result), winners

    values = (integers(2, 4, 6) * 32).clip(max=127).astype(np.int8).astype(dtype)
    scale = np.float32([-1, 2, -0.5, np.nan]).reshape(1, 4, 1)
    windows = ((values.astype(np.float32) - 3) * scale).reshape(2, 4, 3, 2)
    for engine in None, "reference":
        result, winners = tw.compile(function, values, scale, engine=engine)(values, scale)
        assert_same(result, windows.max(-1))
        assert (winners == windows.argmax(-1))[:, :3].all()


def test_max_pooling_under_scales_that_only_a_kernel_reads():
    values, expected = np.int8([[[1, 2]]]), np.float32([[[-1]]])
    in_memory = tw.Memory(tw.Desc((1, 1, 1), "f32"), np.float32([-1]))
    for scale in in_memory, tw.Quantized(np.int8([[[-2]]]), 0.5):
        assert_same(tw.dequantize(tw.pool(tw.Quantized(values, scale), "max", 2)), expected)
    program = tw.compile(lambda q: tw.pool(q, "max", 2, padding=[(0, 2)]), tw.Quantized(values, 1.0))
    assert program(tw.Quantized(values, -1.0)).values.tolist() == [[[1, 127]]]

"""Every type on every operation. The values are small and the scales are powers of two, so results are exact."""

import functools

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, channels_last, integers, numpy_type, reference, threads
from tests.support.layouts import against_fence
from tests.support.problems import GENERATORS, generate

FLOATS = ["f64", "bf16", "f16", "f8_e5m2", "f8_e4m3"]
TYPES = [*FLOATS, "f4_e2m1", "e8m0", "s64", "s32", "s8", "u8", "s4", "u4", "bool"]
LOW_PRECISION = ["bf16", "f16", "f8_e4m3", "f4_e2m1", "s8", "u4"]
SHAPE = (2, 19, 4, 7)

OPERATIONS = {
    "eltwise": lambda x, **out: tw.eltwise(x, "linear", -0.5, 1, **out),
    "binary": lambda x, **out: tw.binary(x, x, "mul", post=[tw.post.binary(x, "sub")], **out),
    "select": lambda x, **out: tw.select(x, x, 2, **out),
    "prelu": lambda x, **out: tw.prelu(x, x, **out),
    "max_pool": lambda x, **out: tw.pool(x, "max", 3, stride=2, padding=1, **out),
    "average_pool": lambda x, **out: tw.pool(x, "avg_include_padding", 2, padding=1, **out),
    "softmax": lambda x, **out: tw.softmax(x, 1, post=[tw.post.binary(0.3, "gt")], **out),
    "reorder": lambda x, **out: tw.reorder(x, tw.Desc(SHAPE, out.pop("dtype", "f32"), "cBda4b"), **out),
    "gather": lambda x, **out: tw.gather(x, np.int8([3, -1, 0]), 1, **out),
    "inner_product": lambda x, **out: tw.inner_product(x, x, **out),
    "depthwise": lambda x, **out: tw.conv(x, np.int8(integers(19, 1, 3, 3)), padding=1, groups=19, **out),
}


def typed(name, *shape, seed=0):
    """Whole numbers that the type holds. 4-bit values come two to a byte."""
    desc, whole = tw.Desc(shape, name), integers(*shape, seed=seed)
    whole = 2 ** (whole // 2) if name == "e8m0" else abs(whole) if name[0] == "u" else whole
    if desc.is_array:
        return whole.astype(numpy_type(name))
    memory = tw.Memory(desc)
    memory.assign(whole.astype(numpy_type(name)))
    return memory


def parts(result):
    return [result.values, result.scale] if isinstance(result, tw.Quantized) else [result]


def assert_equal(result, expected):
    for got, wanted in zip(*(map(np.asarray, parts(each)) for each in (result, expected)), strict=True):
        assert got.dtype == wanted.dtype
        assert_same(got.astype(np.float64), wanted.astype(np.float64))


def check(function, *arrays):
    assert_equal(function(*arrays), reference(function, *arrays))


# These are a Map, as eltwise and binary are, so one type of each kind will do.
PAIRS = [(op, name) for op in ("select", "prelu") for name in ("f64", "bf16", "s64", "s8", "u4", "bool")]
PAIRS += [(op, name) for op in OPERATIONS if op not in ("select", "prelu") for name in TYPES]


@pytest.mark.parametrize(("op", "name"), PAIRS)
def test_each_type_in_and_out(op, name):
    check(OPERATIONS[op], typed(name, *SHAPE))
    check(lambda x: OPERATIONS[op](x, dtype=name), channels_last(integers(*SHAPE)))


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("kind", GENERATORS)
def test_random_problems_keep_the_precision_of_f64(kind):
    for seed in range(2):
        problem, _ = generate(kind, seed, "f64")
        out = [] if problem.held is None else [problem.held.copy()]
        problem.check(problem(problem.arrays, *out), problem.expected())


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
@pytest.mark.parametrize(("name", "group"), [("u8", (-1, -1, -1, -1)), ("s8", (-1, 1, -1, -1)), ("u4", (1, 8, -1, 2))])
def test_quantized_in_and_out(operation, name, group):
    counts = [1 if size == -1 else -(-n // size) for n, size in zip(SHAPE, group)]
    scale, zero_point = 2 ** integers(*counts).clip(-1, 1), typed(name, *counts, seed=1)
    values = typed(name, *SHAPE)
    q = tw.Quantized(channels_last(values) if name == "u8" else values, scale, zero_point, group=group)
    check(lambda q: operation(q, dtype=name, dst_scale=0.5, dst_zero_point=3), q)


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_a_quantized_operand_gives_f32_and_what_it_stands_for(operation):
    q = tw.Quantized(typed("s8", *SHAPE), 2 ** integers(2, 1, 4, 1).clip(-1, 1), -1)
    assert_same(operation(q), operation((q.values + np.float32(1)) * q.scale))


def test_a_quantized_out_is_written_and_returned():
    out = tw.Quantized(np.zeros((3, 4), np.uint8), np.float32([[0.5], [1], [0.25]]), 16)
    assert tw.reorder(integers(3, 4), out=out) is out
    assert_same(tw.dequantize(out), integers(3, 4))


@pytest.mark.parametrize("name", ["u8", "s4"])
def test_max_pooling_and_views_keep_a_quantized_as_it_is(name):
    def function(q):
        return tw.pool(q, "max", 2, fpmath="any"), q.transpose(0, 3, 1, 2), q.T

    q = tw.Quantized(typed(name, *SHAPE), 2 ** integers(1, 3, 1, 1), 2, group=(-1, 8, -1, -1))
    real = tw.dequantize(q)
    expected = tw.pool(real, "max", 2), real.transpose(0, 3, 1, 2), real.T
    for results in function(q), tw.compile(function, q)(q):
        for result, values in zip(results, expected, strict=True):
            assert np.asarray(result.values).dtype == numpy_type(name)
            assert_same(tw.dequantize(result), values)
    assert function(q)[0].scale is q.scale and np.shares_memory(q.T.scale, q.scale)


@pytest.mark.parametrize("scale", [-2.0, np.float32(-2), np.float32([[[1], [-2]]])])
def test_max_pooling_under_a_negative_scale(scale):
    values = integers(1, 2, 8)
    expected = (values * scale).reshape(1, 2, 4, 2).max(-1)
    assert_same(tw.pool(tw.Quantized(np.int8(values), scale), "max", 2), expected)


@pytest.mark.parametrize("name", ["s4", "f4_e2m1"])
def test_a_slice_of_4_bit_values_is_read_and_written_without_its_neighbours(name):
    def function(x):
        x[1:, 1:6:2] = x[:2, 3:6]
        return x.T[1:].reshape(-1)

    x = typed(name, 3, 7)
    twin = np.array(x)
    assert_equal(tw.compile(function, x)(x), function(twin))
    assert_equal(x, twin)


def test_plain_integers_never_pass_through_float():
    for x in (
        np.int32([[[2**31 - 1, 2**24 + 1, -(2**24) - 1, 5]]]),
        np.int64([[[2**63 - 1, 2**53 + 1, -(2**53) - 1, 5]]]),
    ):
        assert_same(tw.relu(x), np.maximum(x, 0))
        assert_same(tw.binary(x, 1, "sub"), x - 1)
        assert_same(tw.pool(x, "max", 2), x[..., [0, 3]])
        assert_same(tw.gather(x, np.array([1, 2]), 2), x[..., 1:3])
        assert_same(tw.matmul(x, np.eye(4, dtype=np.int8)), x)


@pytest.mark.parametrize("run", [lambda function, x: function(x), reference], ids=["direct", "reference"])
@pytest.mark.parametrize(("dtype", "odd"), [(np.int32, 2**24 + 1), (np.int64, 2**60 + 1)])
def test_a_large_or_float_setting_keeps_integers_exact(run, dtype, odd):
    x = dtype([odd, -odd, 5])
    for settings, expected in [
        (("clip", 0, np.inf), [odd, 0, 5]),
        (("clip", -1e30, 2**24), [2**24, -odd, 5]),
        (("clip_v2", 2**25, 2**62), [max(odd, 2**25), 2**25, 2**25]),
        (("clip", 1e30, np.inf), [np.iinfo(dtype).max] * 3),
        (("linear", 1, 2**24), [odd + 2**24, 2**24 - odd, 2**24 + 5]),
        (("abs", 0.5, 0.5), [odd, odd, 5]),
    ]:
        assert_same(run(lambda x, settings=settings: tw.eltwise(x, *settings), x), dtype(expected))
    for value in 1.0, np.True_, dtype(odd):
        assert_same(run(lambda x, value=value: tw.pad(x, [(1, 0)], value=value), x), dtype([value, odd, -odd, 5]))


def test_a_padding_value_beyond_the_integers():
    assert tw.pad(np.int32([2**24 + 1]), [(1, 0)], value=-np.inf).tolist() == [-(2**31), 2**24 + 1]
    assert_same(tw.pad(np.float32([1]), [(1, 0)], value=2**70), np.float32([2.0**70, 1]))
    assert_same(tw.pad(np.float32([1]), [(1, 0)], value=np.float32("nan")), np.float32([np.nan, 1]))


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("name", FLOATS)
def test_nan_in_nan_out(name):
    x = typed(name, 1, 19, 4)
    x[0, 18, 1] = np.nan
    for result in (
        tw.relu(x),
        tw.eltwise(x, "clip"),
        tw.binary(0, x, "max"),
        tw.pool(x, "max", 2),
        tw.matmul(x, typed("s8", 4, 1), post=["relu"]),
    ):
        assert np.isnan(np.float32(result)).sum((0, 2)).tolist() == [0] * 18 + [1]


@pytest.mark.parametrize("name", ["bf16", "f16", "f8_e4m3", "f4_e2m1", "u8"])
def test_long_sums_do_not_stall(name):
    x = np.full((1, 3, 4096), 3, numpy_type(name))
    assert_equal(tw.pool(x, "avg_exclude_padding", 4096), x[..., :1])
    assert_same(tw.softmax(x, dtype="f32"), np.full(x.shape, 2.0**-12, np.float32))


@pytest.mark.parametrize("name", ["bf16", "s8", "u4"])
def test_the_same_bits_for_any_number_of_threads(name):
    x, results = np.random.default_rng(0).standard_normal((301, 1001), np.float32), set()
    for count in 1, 2, 5:
        with threads(count):
            q = tw.quantize(x, name, scale=0.25)
            results.add(np.asarray(q.values).tobytes() + tw.matmul(q, q.T).tobytes())
    assert len(results) == 1


def fenced_like(operand, side):
    if isinstance(operand, tw.Quantized):
        fence = functools.partial(against_fence, side=side)
        zero_point = None if operand.zero_point is None else fence(operand.zero_point)
        return tw.Quantized(fence(operand.values), fence(operand.scale), zero_point, group=operand.group)
    return against_fence(operand, side)


def check_inside_fences(function, *operands):
    expected = reference(lambda *operands: function(*operands), *operands)
    for side in "start", "end":
        out = against_fence(expected, side)
        (out.buffer if isinstance(out, tw.Memory) else out)[...] = 0
        assert_equal(function(*(fenced_like(operand, side) for operand in operands), out=out), expected)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("name", LOW_PRECISION)
def test_low_precision_tails_stay_inside_their_operands(name):
    for n in 1, 3, 17, 32, 67:
        check_inside_fences(tw.relu, typed(name, n))
        check_inside_fences(tw.reorder, typed(name, n, 17).transpose())
        check_inside_fences(functools.partial(tw.pool, algorithm="max", kernel=2, padding=1), typed(name, 1, n, 3))
        scale = typed("e8m0", 3, -(-n // 16))
        check_inside_fences(tw.relu, tw.Quantized(typed(name, 3, n), scale, group=(1, 16)))


PRODUCTS = [("u8", "s8"), ("s8", "u4"), ("bf16", "bf16"), ("bf16", "s4"), ("f32", "u4"), ("f16", "f8_e4m3")]


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(("src_type", "name"), PRODUCTS)
@pytest.mark.parametrize("size", [None, -1, 16], ids=["plain", "per_column", "groups"])
def test_sums_of_low_precision_products_stay_inside_their_operands(src_type, name, size):
    for rows, k, columns, is_transposed in (1, 35, 67, False), (7, 33, 17, True), (7, 18, 3, False):
        src = typed(src_type, rows, k)
        weights = typed(name, columns, k).transpose() if is_transposed else typed(name, k, columns)
        if size:
            counts = 1 if size == -1 else -(-k // size), columns
            zero_point = None if name in FLOATS else typed(name, *counts, seed=1)
            weights = tw.Quantized(weights, typed("e8m0", *counts), zero_point, group=(size, 1))
            if src_type not in [*FLOATS, "f32"]:
                src = tw.Quantized(src, typed("e8m0", rows, 1), typed(src_type, rows, 1))
        check_inside_fences(tw.matmul, src, weights, typed(src_type, columns))


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(("src_type", "name"), [("u8", "s8"), ("s8", "s4"), ("bf16", "bf16")])
@pytest.mark.parametrize("layout", [np.asarray, channels_last])
def test_low_precision_convolutions_stay_inside_their_operands(src_type, name, layout):
    def layer(src, weights, **out):
        return tw.conv(src.transpose(np.argsort(order)), weights, padding=1, **out)

    order = [0, 2, 1] if layout is channels_last else [0, 1, 2]
    for inputs, outputs in (3, 17), (18, 5):
        src, weights = typed(src_type, 1, inputs, 9).transpose(order), typed(name, outputs, inputs, 3)
        if name != "bf16":
            src = tw.Quantized(src, np.float32([[[0.5]]]), typed(src_type, 1, 1, 1))
            weights = tw.Quantized(weights, typed("e8m0", outputs, 1, 1), typed(name, outputs, 1, 1))
        check_inside_fences(layer, src, weights)

"""Sums of products in every type, with every arrangement of scales and zero points, against the reference.

The values are small and the scales are powers of two, so every result is exact and no tolerance is needed.
"""

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, channels_last, reference, threads
from tests.support.layouts import against_fence

pytestmark = pytest.mark.usefixtures("isa")

RANGES = {"u8": (0, 256), "s8": (-128, 128), "u4": (0, 16), "s4": (-8, 8), "s32": (-100, 100)}
SMALL_FLOATS = ["bf16", "f16", "f8_e4m3", "f8_e5m2", "f4_e2m1"]
PAIRS = [
    *[(a, b) for a in ("u8", "s8") for b in ("s8", "u8", "u4", "s4")],
    *[(a, b) for a in ("f32", "bf16", "f16") for b in ("s8", "u8", "u4", "s4", "f8_e4m3", "f4_e2m1")],
    *[(a, a) for a in ("f64", "s32", *SMALL_FLOATS)],
    ("f32", "bf16"),
    ("bf16", "f32"),
    ("f8_e5m2", "f8_e4m3"),
]


def values(rng, shape, name, small=False):
    dtype = tw.Desc((), name).dtype.numpy
    if name not in RANGES:
        return rng.choice([-3, -1.5, -1, 0, 0.5, 1, 2, 4], shape).astype(dtype)
    low, high = RANGES[name]
    return rng.integers(*((max(low, -8), min(high, 16)) if small else (low, high)), shape).astype(dtype)


def placed(rng, array):
    """In a random order of axes, and with 4-bit values sometimes two to a byte."""
    order = rng.permutation(array.ndim) if rng.random() < 0.5 else np.arange(array.ndim)
    if tw.Desc((), array.dtype).dtype.bits == 4 and rng.random() < 0.8:
        memory = tw.Memory(tw.Desc(array.shape, array.dtype, "".join("abcdef"[axis] for axis in order)))
        memory.assign(array)
        return memory
    return array.transpose(order).copy().transpose(np.argsort(order))


def operand(rng, shape, name, groups, is_plain):
    """`groups` are the shapes that may share a scale."""
    data = placed(rng, values(rng, shape, name, small=not is_plain))
    if is_plain:
        return data
    group = groups[rng.integers(len(groups))]
    counts = [1 if size == -1 else -(-n // size) for n, size in zip(shape, group)]
    scale = (2.0 ** rng.integers(-2, 2, counts)).astype(rng.choice([np.float32, ml_dtypes.bfloat16]))
    zero_points = [None, 3, values(rng, counts, name, True), values(rng, counts, "s32", True)]
    return tw.Quantized(data, scale, zero_points[rng.integers(4 if name in RANGES else 1)], group=group)


def run(way, function, src, weights):
    if way == 0:
        return function(src, weights)
    if way == 1:
        return tw.compile(lambda src: function(src, weights), src)(src)
    stored = getattr(weights, "values", weights)
    open_layout = tw.Desc(stored.shape, np.asarray(stored).dtype, "any")
    if isinstance(weights, tw.Quantized):
        open_layout = tw.Quantized(open_layout, weights.scale, weights.zero_point, group=weights.group)
    return tw.compile(function, src, open_layout)(src, weights)


@pytest.mark.parametrize("pair", PAIRS, ids="x".join)
@pytest.mark.parametrize("way", range(3), ids=["direct", "constant", "any"])
def test_matmul(pair, way, isa, request):
    for seed in range(request.config.getoption("seeds") // 16):
        rng = np.random.default_rng([seed, way, PAIRS.index(pair), *isa.encode()])
        rows, k = rng.choice([1, 2, 5, 13, 40]), rng.choice([1, 3, 16, 33, 64, 130, 256])
        columns, is_plain = rng.choice([1, 7, 48, 64, 150]), rng.random() < 0.25
        src_groups = [(-1, -1), (-1, -1), (1, -1), (1, 32)]
        src = operand(rng, (rows, k), pair[0], src_groups, is_plain or pair[0] not in RANGES)
        weights = operand(rng, (k, columns), pair[1], [(-1, -1), (-1, 1), (16, 1), (32, 1), (32, 16), (5, 1)], is_plain)
        dtype = "s32" if is_plain and set(pair) <= RANGES.keys() else "f32"

        def layer(src, weights, dtype=dtype):
            return tw.matmul(src, weights, dtype=dtype)

        assert_same(run(way, layer, src, weights), reference(layer, src, weights))


@pytest.mark.parametrize("pair", [pair for pair in PAIRS if pair[0] in ("u8", "s8", "bf16")], ids="x".join)
def test_conv(pair, isa, request):
    for seed in range(request.config.getoption("seeds") // 16):
        rng = np.random.default_rng([seed, PAIRS.index(pair), *isa.encode()])
        axes, groups, is_plain = rng.integers(1, 3), rng.choice([1, 1, 1, 2, 5]), rng.random() < 0.2
        inputs, outputs = rng.choice([1, 3, 4, 16, 18]), rng.choice([1, 8, 20, 64])
        taps, sizes = rng.choice([1, 1, 2, 3], axes), rng.integers(5, 19, axes)
        window = {"stride": int(rng.choice([1, 1, 2])), "dilation": int(rng.choice([1, 1, 2])), "groups": int(groups)}
        window["padding"] = rng.choice([0, 0, 1, 3], (axes, 2)).tolist() if rng.random() < 0.7 else 0
        whole = (-1,) * (axes + 2)
        by_channel = (-1, 1, *whole[2:])
        src = operand(
            rng, (2, groups * inputs, *sizes), pair[0], [whole, whole, by_channel], is_plain or pair[0] == "bf16"
        )
        weights = operand(rng, (groups * outputs, inputs, *taps), pair[1], [whole, (1, *whole[1:])], is_plain)
        bias = values(rng, groups * outputs, "f32")
        result = [{"dtype": "f32"}, {"dtype": "bf16"}, {"dtype": "u8", "dst_scale": 4.0, "dst_zero_point": 9}][
            rng.integers(3)
        ]

        def layer(src, weights, bias=bias, keywords=window | result):
            dst = tw.conv(src, weights, bias, **keywords)
            return getattr(dst, "values", dst)

        assert_same(run(rng.integers(3), layer, src, weights), reference(layer, src, weights))


@pytest.mark.parametrize("pair", [(255, -128), (-128, -128), (255, 255), (-128, 255)], ids=str)
@pytest.mark.parametrize("rows", [1, 13])
def test_integer_products_are_exact_at_the_extremes(pair, rows):
    k = 32_001
    a, b = (np.full(shape, n, np.uint8 if n > 0 else np.int8) for shape, n in zip([(rows, k), (k, 70)], pair))
    expected = np.full((rows, 70), pair[0] * pair[1] * k, np.int32)
    assert_same(tw.matmul(a, b), expected)
    assert_same(tw.compile(lambda a: tw.matmul(a, b), a)(a), expected)


@pytest.mark.parametrize(
    ("dtype", "value", "zero_point"), [(np.uint8, 255, 7), (np.int8, -128, 0), (np.int8, -128, 127)]
)
def test_padding_counts_as_a_real_zero(dtype, value, zero_point):
    weights = np.full((20, 70, 3, 3), -128, np.int8)
    program = tw.compile(
        lambda x: tw.conv(tw.Quantized(x, 1.0, zero_point), weights, padding=1, dtype="f64"),
        tw.Desc((1, 70, "height", "width"), dtype, "nhwc"),
    )
    for height, width in (6, 9), (1, 2):
        inside = [np.convolve(np.ones(size), np.ones(3))[1:-1] for size in (height, width)]
        expected = np.broadcast_to(np.outer(*inside) * 70 * -128 * (value - zero_point), (1, 20, height, width))
        src = np.full((1, 70, height, width), value, dtype)
        assert_same(program(src), expected)
        direct = tw.conv(tw.Quantized(src, 1.0, zero_point), weights, padding=1, dtype="s32")
        assert_same(direct, expected.astype(np.float32).astype(np.int32))


@pytest.mark.large
@pytest.mark.parametrize("src_type", ["f32", "bf16", "u8"])
def test_compressed_weights_serve_any_number_of_rows_on_any_number_of_threads(src_type):
    rng = np.random.default_rng(0)
    scale, zero_point = (2.0 ** rng.integers(-2, 1, (17, 330))).astype(np.float32), values(rng, (17, 330), "u4")
    weights = tw.Quantized(values(rng, (2100, 330), "u4"), scale, zero_point, group=(128, 1))

    def layer(src):
        return tw.matmul(src, weights, dtype="f32")

    program = tw.compile(layer, tw.Desc(("rows", 2100), src_type))
    for rows, count in (1, 1), (1, 3), (5, 2), (45, 3):
        src = values(rng, (rows, 2100), src_type, small=True)
        with threads(count):
            assert_same(program(src), reference(layer, src))


@pytest.mark.parametrize("name", ["bf16", "f16", "f8_e4m3", "f8_e5m2"])
def test_long_sums_of_small_floats_do_not_stall(name):
    ones = np.ones((7, 5001), tw.Desc((), name).dtype.numpy)
    assert_same(tw.matmul(ones, ones.T, dtype="f32"), np.full((7, 7), 5001, np.float32))


def test_a_long_sum_along_a_strided_axis_keeps_its_precision():
    x = np.full((4096, 20), -9, np.float32)
    x[0] = 0
    powers = np.exp(x.astype(np.float64))
    np.testing.assert_allclose(tw.softmax(x, 0), powers / powers.sum(0), rtol=4 * 2.0**-23)


@pytest.mark.parametrize("source", ["u8", "s8"])
@pytest.mark.parametrize("weight", [63, 64, -64, 65, -65, -128])
def test_constant_weights_at_the_edge_of_what_pairs_of_bytes_can_sum(source, weight):
    low, high = RANGES[source]
    src = np.repeat([[low], [high - 1]], 37, 1).astype(tw.Desc((), source).dtype.numpy)
    weights = np.full((19, 37), weight, np.int8)
    assert_same(tw.compile(lambda x: tw.matmul(x, weights.T), src)(src), np.int32(src) @ np.int32(weights).T)


def same_as_the_reference(rng, layer, src, weights):
    """With run-time sizes too, whose tiles and blocks no one has foreseen."""
    assert_same(run(rng.integers(3), layer, src, weights), reference(layer, src, weights))
    program = tw.compile(
        layer, tw.Desc(("rows", *src.shape[1:]), src.dtype, "nhwc" if src.ndim == 4 else None), weights
    )
    for part in src, src[:1]:
        assert_same(program(part, weights), reference(layer, part, weights))


@pytest.mark.parametrize("name", ["f32", "f64", "f16"])
@pytest.mark.parametrize("columns", [1, 2, 3, 4, 7, 11, 21])
def test_few_columns_of_a_matmul(name, columns):
    rng = np.random.default_rng(columns)
    for rows, k in (37, 64), (33, 16_400):  # the second is summed in several blocks
        src, weights, bias = (values(rng, shape, name) for shape in [(rows, k), (k, columns), columns])
        same_as_the_reference(rng, lambda x, w, b=bias: tw.matmul(x, w, b, post=["relu"]), src, placed(rng, weights))


@pytest.mark.parametrize("operation", [tw.conv, tw.deconv])
@pytest.mark.parametrize(("outputs", "groups"), [(1, 1), (2, 2), (3, 1), (4, 1)])
def test_few_output_channels(operation, outputs, groups):
    rng = np.random.default_rng(outputs)
    shape = (outputs * groups, 32) if operation is tw.conv else (32 * groups, outputs)
    src, weights = values(rng, (2, 32 * groups, 11, 10), "f32"), values(rng, (*shape, 3, 4), "f32")
    same_as_the_reference(rng, lambda x, w: operation(x, w, stride=2, padding=1, groups=groups), src, weights)


@pytest.mark.parametrize(("outputs", "taps"), [(1, (2, 2)), (5, (1, 3)), (9, (4,)), (3, (2, 1, 2))])
def test_a_deconvolution_whose_windows_tile_its_result(outputs, taps):
    rng = np.random.default_rng(outputs)
    weights, bias = values(rng, (13, outputs, *taps), "f32"), values(rng, outputs, "f32")

    def layer(x):
        return tw.deconv(x, weights, bias, stride=taps, post=["relu"])

    x = channels_last(values(rng, (2, 13, *(3, 7, 5)[: len(taps)]), "f32"))
    layout = ["nwc", "nhwc", "ndhwc"][len(taps) - 1]
    program = tw.compile(layer, tw.Desc(("n", 13, *"abc"[: len(taps)]), "f32", layout))
    assert_same(program(x), reference(layer, x))
    same_as_the_reference(rng, lambda x, w: tw.deconv(x, w, stride=taps), x, weights)


@pytest.mark.parametrize("pair", [("f32", "f32"), ("bf16", "bf16"), ("u8", "s8"), ("f64", "f64")], ids="x".join)
@pytest.mark.parametrize(("inputs", "taps"), [(3, 3), (40, 1)])
def test_a_short_sum_with_many_results_adds_to_what_it_overwrites(pair, inputs, taps):
    rng = np.random.default_rng(inputs)
    src, held = (
        values(rng, (2, 17, 17, n), name).transpose(0, 3, 1, 2) for n, name in [(inputs, pair[0]), (150, "f32")]
    )
    weights, bias = values(rng, (150, inputs, taps, taps), pair[1], small=True), values(rng, 150, "f32")

    def layer(src, out):
        return tw.conv(src, weights, bias, padding=taps // 2, post=[tw.post.sum(2.0), "relu"], out=out)

    assert_same(tw.compile(layer, src, held)(src, held.copy("K")), reference(layer, src, held.copy("K")))


@pytest.mark.parametrize(
    ("inputs", "taps", "height"), [(3, 3, 17), (13, 3, 17), (131, 1, 17), (110, 2, 17), (12, 3, 1)]
)
def test_a_gradient_of_weights_whose_tiles_of_a_are_packed_in_groups(inputs, taps, height):
    """In an image one pixel high, some taps meet nothing but padding."""
    rng, weights = np.random.default_rng(inputs), tw.Desc((140, inputs, taps, taps), "f32")
    src, diff = values(rng, (2, height, 17, inputs), "f32"), values(rng, (2, height + 3 - taps, 20 - taps, 140), "f32")

    def layer(diff, src):
        return tw.backward.conv_weights(diff.transpose(0, 3, 1, 2), src.transpose(0, 3, 1, 2), weights, padding=1)

    for side in "start", "end":
        assert_same(layer(diff, against_fence(src, side)), reference(layer, diff, src))


@pytest.mark.parametrize("rows, columns, k", [(1, 70, 4200), (20, 83, 530), (60, 147, 1100)])
def test_transposed_weights_that_come_at_the_call(rows, columns, k):
    rng = np.random.default_rng(rows)
    src, weights = values(rng, (rows, k), "f32"), values(rng, (columns, k), "f32")
    assert_same(tw.inner_product(src, against_fence(weights, "end")), src @ weights.T)


@pytest.mark.parametrize("shape, groups", [((37, 61, 3, 3), 1), ((40, 9, 2, 3), 2), ((19, 3, 7, 5), 1)])
def test_weights_whose_taps_lie_innermost(shape, groups):
    rng = np.random.default_rng(groups)
    src, weights = values(rng, (1, shape[1] * groups, 7, 6), "f32"), values(rng, shape, "f32")

    def conv(src, weights):
        return tw.conv(src, weights, padding=1, groups=groups, algorithm="direct")

    assert_same(conv(src, against_fence(weights, "end")), reference(conv, src, weights))

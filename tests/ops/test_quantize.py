"""`quantize` and `dequantize`."""

import pickle

import numpy as np
import pytest

import tilewright as tw
from tests.support import (
    assert_same,
    channels_last,
    f32,
    integers,
    no_new_code,
    numpy_type,
    reference,
    refused,
    threads,
)

ROOM = {"s8": 127, "u8": 127, "s4": 7, "u4": 7, "f8_e4m3": 448, "f8_e5m2": 57344, "f4_e2m1": 6}
GROUPS = [None, (1, -1), (-1, 1), (32, 1), (1, 32), (16, 5), (1, 1), (100, 100)]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def wide(part):
    return np.asarray(0 if part is None else part).astype(np.float64)


def assert_same_parts(got, expected):
    assert got.group == expected.group
    for part in ("values", "scale", "zero_point"):
        a, b = getattr(got, part), getattr(expected, part)
        assert np.asarray(a).dtype == np.asarray(b).dtype
        assert_same(wide(a), wide(b))


def spread(part, group, shape):
    for axis, size in enumerate(group or ()):
        part = part.repeat(shape[axis] if size == -1 else size, axis)
    return part[: shape[0], : shape[1]] if group else part


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("group", GROUPS, ids=str)
@pytest.mark.parametrize(("name", "symmetric"), [("s8", True), ("u4", False), ("f8_e4m3", True)])
def test_scales_from_the_data_match_the_reference(name, symmetric, group):
    def function(x):
        return tw.quantize(x, name, group=group, symmetric=symmetric)

    for x in normal(70, 67), normal(96, 64).T:
        q = function(x)
        assert_same_parts(q, reference(function, x))
        assert_same(tw.dequantize(q), reference(tw.dequantize, q))


@pytest.mark.parametrize(("name", "group"), [*((n, (32, 1)) for n in ROOM), ("u8", None), ("s4", (-1, 1))], ids=str)
def test_a_symmetric_scale_maps_the_greatest_magnitude_to_the_edge(name, group):
    x = normal(70, 9)
    q = tw.quantize(x, name, group=group)
    maxima = abs(x).max() if group is None else np.maximum.reduceat(abs(x), range(0, 70, group[0] % 71))
    assert_same(q.scale, np.float32(wide(maxima) / ROOM[name]))
    assert wide(q.zero_point) == {"u8": 128, "u4": 8}.get(name, 0)
    exact = x / spread(q.scale, group, x.shape) + np.float32(wide(q.zero_point))
    assert_same(wide(q.values), wide((exact if name[0] == "f" else np.rint(exact)).astype(numpy_type(name))))
    if tw.Desc((), name).dtype.bits == 4:
        assert q.values.buffer.nbytes == x.size // 2


@pytest.mark.parametrize("name", ["s8", "u8", "s4", "u4"])
@pytest.mark.parametrize("shift", [0, 9, -9])
def test_an_asymmetric_scale_spans_the_data_and_holds_zero_exactly(name, shift):
    x = normal(40, 6) + shift
    x[0] = 0
    q = tw.quantize(x, name, group=(-1, 1), symmetric=False)
    assert np.asarray(q.zero_point).dtype == numpy_type(name)
    assert_same(q.scale, np.float32(np.ptp(wide(x), 0, keepdims=True) / (2 ** int(name[1]) - 1)))
    back = tw.dequantize(q, "f64")
    assert (abs(back - x) <= q.scale * (0.5 + 2.0**-15)).all() and not back[0].any()


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("scale_dtype", ["f64", "f32", "bf16", "f16", "f8_e4m3", "f8_e5m2", "e8m0"])
def test_each_scale_type_with_groups_that_are_zero_tiny_huge_or_not_finite(scale_dtype):
    def function(x):
        return tw.quantize(x, "s8", group=(1, 16), scale_dtype=scale_dtype)

    x = np.float32([[1], [0], [1e-42], [1e37], [1], [1]]) * normal(6, 16)
    x[4, 3], x[5, 15] = np.nan, -np.inf
    q = function(x)
    assert_same_parts(q, reference(function, x))
    assert q.scale.dtype == numpy_type(scale_dtype) and (wide(q.scale[:4]) > 0).all()
    assert wide(q.scale[1]) == (2.0**-127 if scale_dtype == "e8m0" else 1)
    back = tw.dequantize(q)
    assert not back[1].any() and np.isfinite(back[:4]).all() and np.isnan(back[4:]).all()


@pytest.mark.parametrize(("name", "exponent"), [("f8_e4m3", 8), ("f8_e5m2", 15), ("f4_e2m1", 2), ("s8", 6)])
def test_mx_scales_are_powers_of_two_and_the_values_saturate(name, exponent):
    x = np.zeros((3, 32), np.float32)
    x[:, 5] = 511.9, -4, 0.3
    q = tw.quantize(x, name, group=(1, 32), scale_dtype="e8m0")
    assert_same(wide(q.scale), 2.0 ** (np.array([[8], [2], [-2]]) - exponent))
    assert_same(wide(q.values)[:2, 5], wide([ROOM[name], -(2**exponent)]))


@pytest.mark.parametrize(
    ("name", "zero_point", "expected"),
    [
        ("s8", None, [0, 2, -2, 127, -128, 0]),
        ("u8", None, [0, 2, 0, 255, 0, 0]),
        ("u4", 4, [4, 6, 2, 15, 0, 0]),
        ("s32", None, [0, 2, -2, 2000, -(2**31), 0]),
        ("f8_e4m3", None, [0.5, 1.5, -2.5, 448, -448, np.nan]),
    ],
)
def test_a_given_scale_rounds_to_even_and_saturates(name, zero_point, expected):
    q = tw.quantize(np.float32([0.25, 0.75, -1.25, 1000, -np.inf, np.nan]), name, scale=0.5, zero_point=zero_point)
    assert (q.scale, q.zero_point) == (0.5, zero_point)
    assert_same(wide(q.values), wide(expected))


@pytest.mark.parametrize(
    "source",
    [
        lambda x: x.astype(numpy_type("bf16")),
        np.float64,
        np.int32,
        channels_last,
        lambda x: tw.reorder(x, f32(*x.shape, layout="aBcd8b")),
        lambda x: tw.Quantized(np.int8(x), integers(1, 20, 1, 1), 1),
        lambda x: x[:0],
        lambda x: x[:, :0],
    ],
    ids=["bf16", "f64", "s32", "channels_last", "blocked", "quantized", "no_batch", "no_channels"],
)
@pytest.mark.parametrize("group", [None, (-1, 16, 1, -1)], ids=str)
def test_any_source(source, group):
    def function(x):
        return tw.quantize(x, "s4", group=group, scale_dtype="e8m0")

    x = source(integers(2, 20, 3, 5))
    assert_same_parts(function(x), reference(function, x))


@pytest.mark.parametrize("group", [None, (-1, -1, -1)])
def test_one_range_over_many_rows(group):
    def fitted(x):
        q = tw.quantize(x, "u8", group=group, symmetric=False)
        return q.scale, q.zero_point

    program = tw.compile(fitted, f32("n", "m", 300))
    for shape, extreme in ((3, 5), -247), ((1, 7), 247), ((2, 0), 0), ((2, 3), np.nan):
        x = integers(*shape, 300)
        x[-1, -1:, -1] = extreme
        for got, expected in zip(program(x), tw.compile(fitted, x, engine="reference")(x), strict=True):
            assert_same(got, expected)


def test_groups_along_an_empty_axis():
    assert tw.dequantize(tw.Quantized(np.zeros((0, 2), np.int8), np.ones((4, 2), np.float32))).shape == (0, 2)


def test_a_scalar():
    assert tw.dequantize(tw.quantize(np.float32(-127), "s8")) == -127


def test_quantizing_at_run_time_for_any_size_and_after_pickling():
    def function(x, seed):
        q = tw.quantize(x, "u8", group=(1, 32), symmetric=False, rounding="stochastic", seed=seed)
        return q, tw.dequantize(q, "bf16")

    program = pickle.loads(pickle.dumps(tw.compile(function, f32("rows", "columns"), 0)))
    for shape in (3, 64), (50, 700), (1, 5):
        x = normal(*shape)
        with no_new_code(), threads(3):
            q, back = program(x, 5)
        expected, expected_back = function(x, 5)
        assert_same_parts(q, expected)
        assert_same(back, expected_back)


def test_constant_weights_are_quantized_when_compiling():
    x, w = integers(3, 64), normal(64, 20)
    program = tw.compile(lambda x: tw.matmul(x, tw.quantize(w, "u4", group=(32, 1), scale_dtype="e8m0")), x)
    assert [kernel.ops for kernel in program.kernels] == [("matmul",)]
    assert_same(program(x), x @ tw.dequantize(tw.quantize(w, "u4", group=(32, 1), scale_dtype="e8m0")))


def test_tensors_in_give_tensors_out(torch):
    q = tw.quantize(torch.tensor([1.0, -127.0]), torch.int8)
    assert (q.values.dtype, q.scale.dtype) == (torch.int8, torch.float32)
    assert torch.equal(tw.dequantize(q), torch.tensor([1.0, -127.0]))


@pytest.mark.parametrize(
    ("argument", "call"),
    [
        ("quantize: src", "quantize([1.0], 's8')"),
        ("quantize: dtype", "quantize(x, 'bool', scale=1)"),
        ("quantize: dtype", "quantize(x, 'f32')"),
        ("quantize: scale_dtype", "quantize(x, 's8', scale_dtype='s8')"),
        ("quantize: group", "quantize(x, 's8', group=(32,))"),
        ("quantize: group", "quantize(x, 's8', scale=1, group=(0, 1))"),
        ("quantize: scale", "quantize(x, 's8', zero_point=1)"),
        ("quantize: scale", "quantize(x, 's8', scale=[1.0])"),
        ("quantize: symmetric", "quantize(x, 'f8_e4m3', symmetric=False)"),
        ("quantize: symmetric", "quantize(x, 's8', symmetric='no')"),
        ("quantize: seed", "quantize(x, 's8', rounding='stochastic')"),
        ("Quantized: zero_point", "Quantized(x, 1, Quantized(x, 1))"),
        ("dequantize: q", "dequantize(x)"),
        ("dequantize: dtype", "dequantize(Quantized(x, 1), 'real')"),
    ],
)
def test_a_wrong_argument(argument, call):
    with refused(f"{argument}: expected"):
        eval(call, vars(tw) | {"x": integers(4, 6)})


@pytest.mark.parametrize(
    ("argument", "call"),
    [
        ("Quantized: scale", "Quantized(x, part)"),
        ("Quantized: zero_point", "Quantized(x, 1.0, part)"),
        ("quantize: scale", "quantize(x, 's8', scale=part)"),
        ("quantize: zero_point", "quantize(x, 's8', scale=1.0, zero_point=part)"),
        ("eltwise: dst_scale", "relu(x, dtype='s8', dst_scale=part)"),
        ("eltwise: dst_zero_point", "relu(x, dtype='s8', dst_zero_point=part)"),
    ],
)
@pytest.mark.parametrize("shape", [(3, 6), (6,)], ids=str)
def test_a_scale_that_does_not_fit_shows_both_shapes_and_those_that_would(argument, call, shape):
    fitting = "(1, 64 or a divisor of it; 1, 6 or a divisor of it)"
    message = f"expected a scalar or a shape that fits values of shape (64, 6), which is {fitting}, got {shape}"
    with refused(f"{argument}: {message}"):
        eval(call, vars(tw) | {"x": integers(64, 6), "part": integers(*shape)})


def test_a_stated_group_narrows_the_shapes_that_would_fit():
    with pytest.raises(tw.InvalidArgument, match=r"\(70, 6\), which is \(1 or 3 or 70; 1 or 6\), got \(2, 6\)"):
        tw.Quantized(integers(70, 6), integers(2, 6), group=(32, 1))

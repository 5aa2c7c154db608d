"""What results promise, on each instruction set."""

import contextlib
import ctypes
import ctypes.util
import functools
import platform

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_exact, assert_same, channels_last, f32, integers, reference, threads
from tests.support.layouts import against_fence, fenced
from tests.support.problems import ELTWISE, GENERATORS
from tests.support.ways import check_against_reference

pytestmark = pytest.mark.usefixtures("isa")

NAN, INF = np.float32(np.nan), np.float32(np.inf)

# Each takes an array of 4 axes, and is exact on `integers`.
OPERATIONS = {
    "matmul": lambda x: tw.matmul(x, integers(x.shape[3], 19), integers(19)),
    "matmul_weights": lambda x: tw.matmul(integers(7, x.shape[2]), x),
    "inner_product": lambda x: tw.inner_product(x, integers(5, *x.shape[1:]), integers(5)),
    "conv": lambda x: tw.conv(x, integers(18, x.shape[1], 3, 3), integers(18), padding=2),
    "depthwise": lambda x: tw.conv(x, integers(x.shape[1], 1, 2, 2), padding=1, groups=x.shape[1]),
    "pool": lambda x: tw.pool(x, "max", 2, padding=1),
    "eltwise": tw.relu,
    "binary": lambda x: tw.binary(x, integers(x.shape[3]), "mul"),
    "softmax": lambda x: tw.softmax(tw.binary(x, 1000, "mul"), 1, post=[tw.post.binary(0, "gt")]),
    "reorder": lambda x: tw.reorder(x, f32(*x.shape, layout="aBcd8b")),
    "gather": lambda x: tw.gather(x, np.arange(x.shape[2])[::-1], 2),
}
each_operation = pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("kind", GENERATORS)
def test_random_problems_stay_inside_their_operands(kind, side):
    for seed in range(6):
        check_against_reference(kind, seed, functools.partial(fenced, side=side))


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize(
    ("operation", "shapes"),
    [
        (tw.relu, lambda n: [(n,)]),
        (lambda x, **out: tw.reorder(x.T, **out), lambda n: [(n, 17)]),
        (tw.matmul, lambda n: [(7, 5), (5, n), (n,)]),
        (tw.matmul, lambda n: [(n, n), (n, 3)]),
        (tw.matmul, lambda n: [(3, n), (n,)]),
        (lambda x, w, **out: tw.matmul(x, w.T, **out), lambda n: [(1, n), (n, n)]),
        (functools.partial(tw.conv, padding=1), lambda n: [(1, 3, n), (n, 3, 3), (n,)]),
        (functools.partial(tw.pool, algorithm="max", kernel=2, padding=1), lambda n: [(1, n, 3)]),
        (lambda x, **out: tw.softmax(x, post=[tw.post.binary(0, "gt")], **out), lambda n: [(2, n)]),
    ],
    ids=["relu", "transpose", "columns", "m_and_k", "vector", "transposed", "conv", "pool", "softmax"],
)
def test_tails_stay_inside_their_operands(operation, shapes, side):
    for length in (1, 2, 3, 5, 7, 9, 15, 17, 31, 33, 63, 65):
        arrays = [against_fence(integers(*shape), side) for shape in shapes(length)]
        expected = reference(lambda *arrays: operation(*arrays), *arrays)
        assert_same(operation(*arrays, out=against_fence(np.full_like(expected, NAN), side)), expected)


@pytest.mark.large
@pytest.mark.parametrize(
    ("operation", "shapes"),
    [
        (tw.matmul, [(130, 1500), (1500, 210)]),
        (tw.matmul, [(1, 5000), (5000, 300)]),
        (tw.matmul, [(3, 60_000), (60_000, 5)]),
        (tw.matmul, [(9, 40, 64), (9, 64, 50)]),
        (lambda x, w: tw.conv(x, w, padding=1, post=["gelu_erf"]), [(2, 70, 19, 19), (90, 70, 3, 3)]),
        (lambda x, w: tw.conv(channels_last(x), w, padding=1), [(1, 512, 7, 7), (256, 512, 3, 3)]),
        (lambda x, w: tw.conv(x, w, groups=40), [(2, 40, 30, 30), (40, 1, 3, 3)]),
        (lambda x: tw.pool(x, "avg_include_padding", 30), [(2, 70, 30, 30)]),
        (tw.softmax, [(300_001,)]),
        (lambda x: tw.log_softmax(x, 0), [(700, 301)]),
        (tw.tanh, [(300_001,)]),
    ],
)
def test_the_same_bits_for_any_number_of_threads(operation, shapes):
    arrays, results = [normal(*shape) for shape in shapes], set()
    for count in (1, 2, 2, 3, 7, 16, 64):
        with threads(count):
            results.add(operation(*arrays).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("algorithm", ELTWISE, ids=str)
def test_nan_and_infinities_through_eltwise(algorithm):
    x = np.tile([NAN, INF, -INF], 7)
    result = tw.eltwise(x, *algorithm)
    assert np.isnan(result[::3]).all()
    np.testing.assert_allclose(result, reference(lambda x: tw.eltwise(x, *algorithm), x), rtol=2**-23, atol=0)


@pytest.mark.parametrize(
    ("algorithm", "low", "high"),
    [
        *(
            (name, 0, INF)
            for name in ("relu", "gelu_erf", "gelu_tanh", "swish", "mish", "hardswish", "soft_relu", "exp")
        ),
        *((name, 0, 1) for name in ("logistic", "hardsigmoid", "clip")),
        ("tanh", -1, 1),
        ("elu", -1, INF),
    ],
)
def test_limits_at_infinity(algorithm, low, high):
    assert_same(tw.eltwise(np.array([-INF, INF]), algorithm), np.float32([low, high]))


@pytest.mark.parametrize("algorithm", ["max", "min"])
def test_nan_on_either_side_of_max_and_min(algorithm):
    a, b = np.tile(np.float32([NAN, 1, NAN]), 7), np.tile(np.float32([1, NAN, NAN]), 7)
    assert np.isnan(tw.binary(a, b, algorithm)).all()


@pytest.mark.parametrize("layout", [np.asarray, channels_last])
@pytest.mark.parametrize(
    "operation",
    [
        lambda x: tw.pool(x, "max", 3, stride=1, padding=1),
        lambda x: tw.pool(x, "avg_exclude_padding", 2),
        lambda x: tw.conv(x, integers(5, 19, 3, 3), padding=1, algorithm="direct", post=["relu"]),
        lambda x: tw.matmul(x, integers(6, 5), post=[tw.post.eltwise("clip", 0, 6)]),
        lambda x: tw.prelu(x, 0),
        OPERATIONS["softmax"],
    ],
    ids=["max_pool", "average_pool", "conv", "matmul", "prelu", "softmax"],
)
def test_nan_reaches_the_results_that_depend_on_it_and_no_others(operation, layout):
    x = integers(2, 19, 6, 6)
    x[0, 0, 0, 0] = x[0, 18, 3, 2] = x[1, 7, 5, 5] = NAN
    assert_exact(operation, layout(x))


def test_max_pooling_keeps_negative_infinity():
    assert_same(tw.pool(np.full((1, 3, 4), -INF), "max", 3, padding=1), np.full((1, 3, 2), -INF))


MASKED = np.float32([[0, -INF, 0], [-INF, -INF, -INF], [INF, 0, 1], [INF, INF, -INF], [NAN, 0, 0], [-INF, 3, -INF]])


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_treats_infinities_as_torch_does(name, torch):
    expected = getattr(torch, name)(torch.from_numpy(MASKED), -1).numpy()
    np.testing.assert_allclose(getattr(tw, name)(MASKED), expected, rtol=2**-22, atol=0)


def test_a_wholly_masked_row_gives_zeros_on_request():
    assert_same(tw.softmax(MASKED[:2], inf_as_zero=True), np.float32([[0.5, 0, 0.5], [0, 0, 0]]))


def test_an_explicit_cast_is_never_dropped():
    x = normal(100)
    assert_same(tw.compile(lambda x: x.astype("float16").astype("f32") * 2, x)(x), np.float32(np.float16(x)) * 2)


def test_subnormals_are_kept():
    x = np.full((300, 300), 2.0**-140, np.float32)
    with threads(2):
        assert_same(tw.binary(x, 0.5, "mul"), x / 2)
        assert_same(tw.matmul(x, np.ones_like(x)), x * 300)


@contextlib.contextmanager
def rounding_upward():
    upward = {"x86_64": 0x800, "aarch64": 0x400000, "arm64": 0x400000}[platform.machine()]
    libm = ctypes.CDLL(ctypes.util.find_library("m"))
    assert libm.fesetround(upward) == 0
    try:
        yield
    finally:
        libm.fesetround(0)


@contextlib.contextmanager
def flushing(torch):
    assert torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("mode", ["rounding", "flushing"])
@pytest.mark.cpu
def test_every_thread_computes_in_the_callers_mode_and_leaves_it_as_found(mode, request):
    x = normal(1 << 20) * np.float32(2.0**-126)
    program = tw.compile(lambda x: x / 3, x)

    def agreed_result():
        expected = x / np.float32(3)
        for count in (1, 2, 4, 4, 4):
            with threads(count):
                assert_same(program(x).view(np.int32), expected.view(np.int32))
        assert_same((x / np.float32(3)).view(np.int32), expected.view(np.int32))
        return expected.tobytes()

    usual = agreed_result()
    with rounding_upward() if mode == "rounding" else flushing(request.getfixturevalue("torch")):
        changed = agreed_result()
    assert agreed_result() == usual != changed


def unaligned(x):
    array = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    array[...] = x
    return array


def record_field(x):
    records = np.zeros(x.shape, [("tag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


WRITABLE_VIEWS = {
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "padded": lambda x: np.pad(x, 1, constant_values=NAN)[1:-1, 1:-1, 1:-1, 1:-1],
    "stepped": lambda x: np.repeat(x, 3, -1)[..., ::3],
    "fortran": np.asfortranarray,
    "unaligned": unaligned,
    "record_field": record_field,
    "byte_swapped": lambda x: x.astype(x.dtype.newbyteorder()),
}
VIEWS = WRITABLE_VIEWS | {
    "read_only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "broadcast": lambda x: np.broadcast_to(x[:, :1, :, :1], x.shape),
    "one_value": lambda x: np.broadcast_to(np.float32(2), x.shape),
    "sliding": lambda x: np.lib.stride_tricks.sliding_window_view(x[..., 0], 3, -1),
    "size_one_axes": lambda x: np.lib.stride_tricks.as_strided(x, (1, 5, 1, 7), (-(1 << 40), 28, 3, 4)),
}


@each_operation
def test_any_view_is_an_operand(operation):
    for view in VIEWS.values():
        x = view(integers(2, 5, 6, 7))
        assert_same(operation(x), reference(operation, np.array(x, np.float32)))


@pytest.mark.parametrize("view", WRITABLE_VIEWS.values(), ids=WRITABLE_VIEWS)
def test_any_writable_view_is_an_out(view):
    x, w = integers(2, 5, 6, 7), integers(7, 7)
    for run in (tw.matmul, tw.compile(tw.matmul, x, w)):
        out = view(np.zeros_like(x))
        assert run(x, w, out=out) is out
        assert_same(np.float32(out), x @ w)


@each_operation
@pytest.mark.parametrize("axis", range(4))
def test_an_empty_axis(operation, axis):
    x = integers(*(0 if place == axis else 3 for place in range(4)))
    if operation is OPERATIONS["depthwise"] and axis == 1:  # no channels, so no groups
        x = x.reshape(0, 3, 0, 3)
    assert_exact(operation, x)


def test_empty_arrays_convert_to_and_from_blocked_layouts():
    a, b = integers(3, 0), integers(0, 5)
    chosen = tw.compile(tw.matmul, tw.Desc(a.shape, "f32", "any"), tw.Desc(b.shape, "f32", "any"))
    assert_same(chosen(a, b), a @ b)
    assert_same(tw.compile(tw.matmul, a, b)(a, tw.Memory(tw.Desc(b.shape, "f32", "aB16b"))), a @ b)


def test_an_empty_sum_leaves_the_bias_and_the_post_ops():
    bias = integers(5)
    assert_same(tw.matmul(integers(3, 0), integers(0, 5), bias, post=["relu"]), np.tile(np.maximum(bias, 0), (3, 1)))

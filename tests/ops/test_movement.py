"""Resampling, shuffling, joining, summing and the depthwise post-op, against the reference and NumPy."""

import pickle

import numpy as np
import pytest

import tilewright as tw
from tests.support import (
    assert_exact,
    assert_same,
    channels_last,
    f32,
    integers,
    no_new_code,
    numpy_type,
    reference,
    refused,
)
from tests.support.draw import Draw
from tests.support.layouts import Placed, anywhere


def resample(draw):
    rank = draw.randint(1, 3)
    spatial, size = (draw.sizes(*[[96, 24, 8][rank - 1]] * rank, budget=500) for _ in range(2))
    algorithm = draw.choice(["nearest", "linear", "linear"])
    return [(draw.randint(1, 2), draw.size(48), *spatial)], lambda x, **k: tw.resample(x, size, algorithm, **k)


def shuffle(draw):
    shape, groups = list(draw.sizes(*[24] * draw.randint(1, 4), budget=2000)), draw.randint(1, 5)
    axis = draw.randrange(-len(shape), len(shape))
    shape[axis] *= groups
    return [shape], lambda x, **k: tw.shuffle(x, groups, axis, **k)


def concat(draw):
    shape = draw.sizes(*[48] * draw.randint(1, 4), budget=2000)
    axis = draw.randrange(len(shape))
    shapes = [(*shape[:axis], draw.size(32), *shape[axis + 1 :]) for _ in range(draw.randint(1, 3))]
    return shapes, lambda *srcs, **k: tw.concat(srcs, axis, **k)


def summed(draw):
    scales = [draw.choice([1, 1, -0.5, 3]) for _ in range(draw.randint(1, 4))]
    return [draw.sizes(*[64] * draw.randint(0, 3), budget=5000)] * len(scales), lambda *x, **k: tw.sum(x, scales, **k)


KINDS = [resample, shuffle, concat, summed]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("number", range(4))
def test_random_problem(kind, number, isa):
    draw = Draw(f"{kind.__name__} {number}")
    shapes, operation = kind(draw)
    values = [draw.whole(shape, -4, 4) for shape in shapes]
    shape = reference(operation, *values).shape
    other, held = draw.whole(draw.stretching(shape), -4, 4), draw.whole(shape, -4, 4)

    def function(other, out, *srcs):
        return operation(*srcs, post=["relu", tw.post.binary(other, "sub"), tw.post.sum(2)][:number], out=out)

    srcs = [Placed(draw, array, lambda count: anywhere(draw, count)).operand for array in values]
    out = Placed(draw, held, lambda count: anywhere(draw, count), writable=True)
    function(other, out.operand, *srcs)
    allowed = 16 * 20 * 2.0**-24 * (kind is resample)  # 16 roundings of at most 20; the others are exact
    np.testing.assert_allclose(np.asarray(out.operand), reference(function, other, held, *values), 0, allowed)
    out.assert_only_elements_were_written()


EXACT = {
    "nearest": lambda x: tw.resample(x, (3, 9)),
    "linear": lambda x: tw.resample(x, (8, 2), "linear"),
    "shuffle": lambda x: tw.shuffle(x, 3),
    "concat": lambda x: tw.concat([x, x], 1),
    "sum": lambda x: tw.sum([x, x], [3, -1]),
}


@pytest.mark.parametrize("dtype", ["f64", "bf16", "f16", "f8_e4m3", "s32", "s8", "u8", "s4"])
def test_each_type(dtype):
    x = abs(integers(2, 18, 4, 4)).astype(numpy_type(dtype))
    for operation in EXACT.values():
        assert_exact(operation, channels_last(x))


def test_large_integers_stay_exact():
    x = (integers(1, 3, 4, 4).astype(np.int32) << 26) + 16
    for operation in EXACT.values():
        assert_exact(operation, x)


def test_quantized_sources_each_have_their_own_scale():
    a, b = integers(3, 20).astype(np.int8), abs(integers(3, 20, seed=1)).astype(np.uint8)
    srcs, real = [tw.Quantized(a, 0.5), tw.Quantized(b, 4.0, 1)], [a * np.float32(0.5), (b - np.float32(1)) * 4]
    assert_same(tw.concat(srcs, 1), np.concatenate(real, 1))
    assert_same(tw.sum(srcs, dtype="s8", dst_scale=0.5).values, (2 * (real[0] + real[1])).astype(np.int8))


@pytest.mark.parametrize("layout", [np.asarray, channels_last])
@pytest.mark.parametrize("name", EXACT)
def test_a_result_is_laid_out_like_src(name, layout):
    result = EXACT[name](layout(integers(2, 6, 4, 4)))
    assert result.strides == layout(np.empty(result.shape, np.float32)).strides


def test_nearest_ties_go_up_and_shuffle_counts_groups_as_pytorch_does():
    assert_same(tw.resample(np.float32([[[0, 1, 2, 3]]]), 2), np.float32([[[1, 3]]]))
    assert_same(tw.resample(np.float32([[[0, 4]]]), 4, "linear"), np.float32([[[0, 1, 3, 4]]]))
    assert_same(tw.shuffle(np.arange(6), 3, 0), np.array([0, 2, 4, 1, 3, 5]))


def test_many_sources_and_empty_ones():
    srcs = [integers(37, seed=n) for n in range(40)]
    assert_same(tw.sum(srcs), np.sum(srcs, 0))
    assert_same(tw.concat([srcs[0][:0], srcs[1], srcs[2][:0]], 0), srcs[1])
    assert tw.shuffle(integers(2, 0), 3).shape == (2, 0)
    assert tw.resample(integers(0, 2, 3), 5, "linear").shape == (0, 2, 5)


def test_out_may_be_a_source():
    x = integers(60)
    for operation in [
        lambda x, **out: tw.concat([x[25:], x[:25]], 0, **out),
        lambda x, **out: tw.shuffle(x, 4, 0, **out),
        lambda x, **out: tw.sum([x, x[::-1]], **out),
    ]:
        assert_same(operation(out := x.copy(), out=out), operation(x))
        assert_same(tw.compile(lambda x, f=operation: f(x, out=x), x)(x.copy()), operation(x))


def test_run_time_dimensions_and_pickling():
    def function(x, y):
        z = tw.shuffle(tw.concat([x, tw.resample(y, x.shape[2:])], 1), 2)
        return tw.resample(tw.sum([z, z], [2, -1]), (2 * z.shape[2], z.shape[3]), "linear")

    program = pickle.loads(pickle.dumps(tw.compile(function, f32("n", "c", "h", "w"), f32("n", 3, "a", "b"))))
    for n, c, h, w, a, b in [(1, 1, 1, 1, 1, 1), (2, 17, 5, 3, 9, 2)]:
        x, y = integers(n, c, h, w), integers(n, 3, a, b)
        with no_new_code():
            result = program(x, y)
        assert_same(result, reference(function, x, y))
    with refused("shuffle: groups: expected a divisor"):
        program(integers(1, 2, 3, 3), integers(1, 3, 3, 3))


@pytest.mark.parametrize(("stride", "between"), [(1, None), (2, "s8")])
def test_a_depthwise_post_op_is_a_second_convolution(stride, between):
    x, w, taps, bias = channels_last(integers(2, 5, 7, 6)), integers(20, 5, 1, 1), integers(20, 1, 3, 3), integers(20)
    post = ["relu", tw.post.depthwise(taps, bias, stride=stride, dtype=between), "abs", tw.post.sum()]
    first = np.einsum("nihw,oi->nohw", x, w[:, :, 0, 0]).clip(0)
    second = reference(lambda y: tw.conv(y, taps, bias, stride=stride, padding=1, groups=20), first)
    held = integers(*second.shape)
    assert_same(tw.conv(x, w, post=post, out=held.copy()), abs(second) + held)
    assert_same(
        tw.compile(lambda x, out: tw.conv(x, w, post=post, out=out), x, held)(x, held.copy()), abs(second) + held
    )


X = integers(2, 6, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.resample(X[0], 2), "resample: src: expected a shape (batch, channels"),
        (lambda: tw.resample(X[:, :, :0], 2), "resample: src: expected a shape (batch, channels"),
        (lambda: tw.resample(X, (2, 2)), "resample: size: expected one value, or one for each of 1"),
        (lambda: tw.resample(X, 0), "resample: size: expected an integer from 1"),
        (lambda: tw.resample(X, 2, "cubic"), "resample: algorithm: expected one of nearest, linear"),
        (lambda: tw.shuffle(X, 4), "shuffle: groups: expected a divisor of the axis's size, 6"),
        (lambda: tw.shuffle(X, 2, 3), "shuffle: axis"),
        (lambda: tw.pad(X[0, 0], [(1, 1)], value=X), "pad: value: expected a number"),
        (lambda: tw.concat([], 0), "concat: srcs: expected at least one array"),
        (
            lambda: tw.concat([X, X[:1]], 1),
            "concat: srcs[1]: expected the shape of srcs[0], (2, 6, 4), except on axis 1",
        ),
        (lambda: tw.concat([X, X[0]], 2), "concat: srcs[1]: expected the shape of srcs[0]"),
        (lambda: tw.concat([X, None], 0), "concat: srcs[1]: expected an array"),
        (lambda: tw.sum(X), "sum: srcs: expected a list of arrays"),
        (lambda: tw.sum([X, X[:1]]), "sum: srcs[1]: expected the shape of srcs[0]"),
        (lambda: tw.sum([X, X], [1]), "sum: scales: expected a list of 2 numbers"),
        (lambda: tw.sum([X], ["1"]), "sum: scales: expected a number"),
        (lambda: tw.relu(X, post=[tw.post.depthwise(X)]), "eltwise: post[0]: expected another step"),
        (lambda: tw.conv(X, X, post=[tw.post.depthwise(X)]), "conv: post[0]: weights: expected a shape (2, 1, then"),
    ],
)
def test_bad_arguments(call, message):
    with refused(message):
        call()


@pytest.mark.further
@pytest.mark.parametrize("number", range(8))
def test_the_reference_agrees_with_torch(number, torch):
    draw = Draw(number, "f64")
    rank = draw.randint(1, 3)
    x = draw.values((2, 6, *(2 * draw.randint(0, 5) + 1 for _ in range(rank)))).copy()  # odd sizes have no ties
    size, tensor, functions = [draw.randint(1, 14) for _ in range(rank)], torch.from_numpy(x), torch.nn.functional
    linear = functions.interpolate(tensor, size, mode=["linear", "bilinear", "trilinear"][rank - 1])
    np.testing.assert_allclose(reference(lambda x: tw.resample(x, size, "linear"), x), linear, 0, 1e-13)
    assert_same(reference(lambda x: tw.resample(x, size), x), functions.interpolate(tensor, size, mode="nearest-exact"))
    assert_same(reference(lambda x: tw.shuffle(x, 2), x), functions.channel_shuffle(tensor, 2))


def test_linear_resampling_keeps_an_infinity_where_it_lands_on_it():
    x = np.float32([[[[1, np.inf], [0.1, 3]]]])
    assert_same(tw.resample(x, (2, 2), "linear"), x)
    assert_same(tw.resample(x[:, :, 0], 4, "linear"), np.float32([[[1, np.inf, np.inf, np.inf]]]))


@pytest.mark.parametrize("algorithm", ["lt", "le", "gt", "ge"])
def test_positions_against_any_bound(algorithm, isa):
    bounds = np.int64([-(2**63), -1, 0, 7, 8, 9, 36, 37, 2**32, 2**63 - 1])[:, None]
    program = tw.compile(lambda bounds: tw.binary(tw.iota((10, 37), 1, dtype="s64"), bounds, algorithm), bounds)
    assert (program(bounds) == getattr(np.arange(37), f"__{algorithm}__")(bounds)).all()

"""Gradients of the pointwise operations, pooling, views and whatever else moves values."""

import numpy as np
import pytest

import tilewright as tw
from tests.ops import test_movement
from tests.support import assert_same, channels_last, f32, integers, numpy_type, reference, refused, threads
from tests.support.activations import in_torch
from tests.support.draw import Draw
from tests.support.layouts import Placed, anywhere
from tests.support.problems import ELTWISE, OF_POSITIVES, pool

EPS = 2.0**-24


def gradients(function):
    return lambda diff, *arrays: tw.vjp(function, *arrays)[1](diff)


def compiled(function, *arrays):
    return tw.compile(function, *arrays)(*arrays)


def pooling(draw):
    problem = pool(draw)
    return [problem.operands[0].shape], lambda x: tw.pool(x, **problem.settings)


def gather(draw):
    shape = draw.sizes(*[48] * draw.randint(1, 3), budget=3000)
    axis = draw.randrange(len(shape))
    indices = draw.whole(draw.sizes(*[24] * draw.randint(0, 2), budget=100), -shape[axis], shape[axis] - 1, np.int32)
    return [shape], lambda x: tw.gather(x, indices, axis)


def views(draw):
    shape, order, step = draw.sizes(24, 24, 24, budget=3000), draw.permutation(3), draw.choice([1, 2, -1, -3])
    return [shape], lambda x: x.transpose(order)[-1, None, ::step, 1:].T.reshape(-1).astype("float64").astype("float32")


def broadcasting(draw):
    shape, algorithm = draw.sizes(*[32] * 3, budget=3000), draw.choice(["add", "sub", "mul", "max", "min"])
    condition = draw.whole(draw.stretching(shape), 0, 1, bool)
    shapes = [*draw.sample([shape, draw.stretching(shape)], 2), draw.stretching(shape)]
    return shapes, lambda a, b, c: tw.select(condition, tw.prelu(tw.binary(a, b, algorithm), c), b)


@pytest.mark.parametrize("kind", [pooling, gather, views, broadcasting, *test_movement.KINDS])
@pytest.mark.parametrize("number", range(3))
def test_random_problem(kind, number, isa):
    draw = Draw(f"gradient {kind.__name__} {number}")
    shapes, function = kind(draw)
    values = [draw.whole(shape, -4, 4) for shape in shapes]
    diff = draw.whole(reference(function, *values).shape, -4, 4)
    placed = [Placed(draw, array, lambda count: anywhere(draw, count)).operand for array in (diff, *values)]
    found, expected = compiled(gradients(function), *placed), reference(gradients(function), diff, *values)
    magnitudes = reference(gradients(function), abs(diff), *values)
    for got, wanted, magnitude in zip(found, expected, magnitudes, strict=True):
        roundings = 8 + diff.size // diff.shape[0] // diff.shape[1] if kind in (pooling, test_movement.resample) else 0
        assert got.shape == wanted.shape
        assert (abs(got - wanted) <= min(roundings, 64) * EPS * abs(magnitude)).all()


POINTS = np.concatenate([np.linspace(-12, 12, 193), [-100, -30, 1e-3, 30, 80]]).astype(np.float32)
FROM_DST = [("relu", 0.25), ("elu", 0.5), ("tanh",), ("logistic",), ("exp",), ("sqrt",), ("clip_v2", -0.5, 2.0)]


@pytest.mark.parametrize("algorithm", ELTWISE, ids=str)
def test_each_eltwise_algorithm(algorithm):
    x = POINTS[POINTS > 0] if algorithm in OF_POSITIVES else POINTS
    diff = integers(len(x)) + 0.5
    program = tw.compile(gradients(lambda x: tw.eltwise(x, *algorithm)), diff, x)
    [expected] = reference(gradients(lambda x: tw.eltwise(x, *algorithm)), diff.astype(float), x.astype(float))
    np.testing.assert_allclose(program(diff, x)[0], expected, 16 * EPS, 16 * EPS * abs(diff).max())
    assert sum("eltwise_backward" in kernel.ops for kernel in program.kernels) <= 1


@pytest.mark.parametrize("algorithm", ["gelu_erf", "gelu_tanh", "swish", "mish", "hardswish", "soft_relu", "relu"])
def test_gated_functions_are_flat_or_straight_at_infinity(algorithm):
    x = np.float32([-np.inf, -3e38, 3e38, np.inf])
    assert_same(tw.backward.eltwise(np.ones_like(x), x, algorithm)[0], np.float32([0, 0, 1, 1]))


@pytest.mark.parametrize("algorithm", FROM_DST, ids=str)
def test_use_dst_for_bwd_needs_no_src(algorithm):
    name, *settings = algorithm
    x = POINTS[POINTS > 0] if name == "sqrt" else POINTS
    diff, dst = integers(len(x)), tw.eltwise(x, *algorithm)
    [got] = tw.backward.eltwise(diff, f32(len(x)), f"{name}_use_dst_for_bwd", *settings, dst=dst)
    [expected] = reference(gradients(lambda x: tw.eltwise(x, *algorithm)), diff.astype(float), x.astype(float))
    np.testing.assert_allclose(got, expected, 16 * EPS, 16 * EPS * 4)


def test_use_dst_for_bwd_is_refused_where_dst_does_not_tell():
    x = integers(5)
    with refused("eltwise_backward: algorithm, with _use_dst_for_bwd: expected one of clip_v2"):
        tw.backward.eltwise(x, x, "abs_use_dst_for_bwd")
    with refused("eltwise_backward: alpha: expected 0 or more"):
        tw.backward.eltwise(x, x, "relu_use_dst_for_bwd", -1)


def test_a_fused_relu_does_not_run_its_product_again():
    def step(x, diff):
        y, backward = tw.vjp(lambda x: tw.matmul(x, integers(8, 8), post=["relu"]), x)
        return y, backward(diff)

    assert sum("matmul" in kernel.ops for kernel in tw.compile(step, f32(4, 8), f32(4, 8)).kernels) == 2


def test_division_and_ties():
    a, b, diff = np.float32([1, 2, 3]), np.float32([2, 2, -4]), np.float32([4, 4, 16])
    assert_same(tw.backward.binary(diff, a, b, "div"), np.float32([[2, 2, -4], [-1, -2, -3]]))
    assert_same(tw.backward.binary(diff, a, b, "max"), np.float32([[0, 2, 16], [4, 2, 0]]))
    assert_same(tw.backward.binary(diff, a, b, "ge"), np.zeros((2, 3), np.float32))


def test_the_first_maximum_takes_the_gradient():
    x = np.float32([[[[1, 5, 5, -np.inf, 0, 1], [5, 0, -np.inf, -np.inf, np.nan, 9]]]])
    expected = np.float32([[[[0, 1, 2, 0, 0, 0], [0, 0, 0, 0, 3, 0]]]])
    diff = np.float32([[[[1, 2, 3]]]])
    assert_same(tw.backward.pool(diff, x, "max", 2)[0], expected)
    dst, winners = tw.pool(x, "max", 2, return_stats=True)
    assert_same(winners, np.uint8([[[[1, 0, 2]]]]))
    assert_same(dst, tw.pool(x, "max", 2))
    assert_same(tw.backward.pool(diff, f32(*x.shape), "max", 2, stats=winners)[0], expected)
    with refused("pool: return_stats"):
        tw.pool(x, "avg_include_padding", 2, return_stats=True)


def test_repeated_indices_add_up_before_they_are_rounded():
    table = np.zeros((3, 20), numpy_type("bf16"))
    for indices in (np.full(1000, -2), np.broadcast_to(np.int32(1), 1000)):
        got = tw.backward.gather(np.ones((1000, 20), table.dtype), table, indices)[0]
        assert_same(got[:, 0], np.array([0, 1000, 0], table.dtype))
    assert_same(tw.backward.gather(np.ones(5), np.ones(1), np.zeros(5, int))[0], np.array([5.0]))
    with refused("gather: indices: expected each from -n to n - 1"):
        tw.backward.gather(integers(1, 20), integers(3, 20), np.array([3]))


def network(x):
    y = tw.pool(tw.resample(x, (2 * x.shape[2], x.shape[3]), "linear"), "max", 3, stride=2, padding=1)
    y = tw.pool(tw.concat([tw.shuffle(y, 2), tw.relu(y)], 1), "avg_include_padding", 2, stride=1, padding=1)
    return tw.gather(tw.pool(y, "max", y.shape[2:]), np.array([0, 1, 1]), 1)


@pytest.mark.parametrize("dtype", ["f64", "bf16", "f16"])
def test_each_type(dtype):
    x, diff = (integers(*shape).astype(numpy_type(dtype)) for shape in [(2, 18, 4, 4), (2, 3, 1, 1)])
    [got], [expected] = compiled(gradients(network), diff, channels_last(x)), reference(gradients(network), diff, x)
    assert_same(got, expected)


def test_run_time_dimensions():
    program = tw.compile(gradients(network), f32("n", 3, 1, 1), f32("n", 18, "h", "w"))
    for shape in [(1, 18, 1, 1), (2, 18, 19, 40)]:
        x, diff = integers(*shape), integers(shape[0], 3, 1, 1)
        assert_same(program(diff, x), reference(gradients(network), diff, x))


def test_the_same_bits_for_any_number_of_threads():
    rng = np.random.default_rng(0)
    indices = rng.integers(0, 4, 50)

    def function(x):
        y = tw.pool(tw.resample(tw.gelu(x), (37, 41), "linear"), "avg_exclude_padding", 3, stride=2)
        return tw.gather(tw.pool(y, "max", 3, stride=1), indices, 0)

    x = channels_last(rng.standard_normal((4, 40, 20, 20), np.float32))
    diff = rng.standard_normal((50, 40, 16, 18), np.float32)
    program = tw.compile(gradients(function), diff, x)
    with threads(1):
        expected = program(diff, x)
    with threads(3):
        assert_same(program(diff, x), expected)


def assert_matches_torch(torch, ours, theirs, *arrays):
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    result = theirs(*tensors)
    diff = np.random.default_rng(0).standard_normal(result.shape)
    expected = torch.autograd.grad(result, tensors, torch.tensor(diff))
    for run in (compiled, reference):
        for got, wanted in zip(run(gradients(ours), diff, *arrays), expected, strict=True):
            np.testing.assert_allclose(got, wanted, 1e-11, 1e-12)


@pytest.mark.further
@pytest.mark.parametrize("algorithm", ELTWISE, ids=str)
def test_eltwise_against_torch(algorithm, torch):
    def theirs(x):
        return in_torch(torch, x, *algorithm)

    x = 3 * np.random.default_rng(0).standard_normal(300)
    assert_matches_torch(torch, lambda x: tw.eltwise(x, *algorithm), theirs, abs(x) if algorithm in OF_POSITIVES else x)


@pytest.mark.further
@pytest.mark.parametrize("algorithm", ["add", "sub", "mul", "div", "max", "min"])
def test_binary_against_torch(algorithm, torch):
    def ours(a, b, w):
        return tw.select(mask, tw.prelu(tw.binary(a, b, algorithm), w), a)

    def theirs(a, b, w):
        return torch.where(torch.tensor(mask), torch.prelu(getattr(torch, algorithm)(a, b), w), a)

    mask, a, b, w = integers(7) > 0, *(integers(*shape).astype(float) + 0.5 for shape in [(3, 1, 7), (5, 7), (5,)])
    assert_matches_torch(torch, lambda a, b, w: ours(a, b, w[:, None]), theirs, a, b, w)


@pytest.mark.further
@pytest.mark.parametrize("number", range(24))
def test_pooling_and_resampling_against_torch(number, torch):
    draw, functions, rank = Draw(number, "f64"), torch.nn.functional, number % 3 + 1
    algorithm = ["max", "avg_include_padding", "max", "avg_exclude_padding"][number % 4]
    kernel = [draw.randint(1, 3) for _ in range(rank)]
    settings = {"stride": [draw.randint(1, 3) for _ in kernel], "padding": [draw.randint(0, n // 2) for n in kernel]}
    settings |= {"ceil_mode": draw.chance(0.5)} | ({"dilation": draw.randint(1, 2)} if algorithm == "max" else {})
    counting = {} if algorithm == "max" else {"count_include_pad": "include" in algorithm}
    x = draw.whole(
        (2, 5, *(2 * draw.randint(2, 5) + 1 for _ in kernel)), -2, 2
    )  # with many ties, but none in resampling
    their_pool = getattr(functions, f"{algorithm[:3]}_pool{rank}d")
    assert_matches_torch(
        torch,
        lambda x: tw.pool(x, algorithm, kernel, **settings),
        lambda x: their_pool(x, kernel, **settings, **counting),
        x,
    )
    size, ours = [draw.randint(1, 20) for _ in kernel], ["nearest", "linear"][number % 2]
    mode = "nearest-exact" if ours == "nearest" else ["linear", "bilinear", "trilinear"][rank - 1]
    assert_matches_torch(
        torch, lambda x: tw.resample(x, size, ours), lambda x: functions.interpolate(x, size, mode=mode), x
    )


@pytest.mark.further
def test_moving_values_against_torch(torch):
    indices = np.array([[2, 0, 2], [-1, 2, 1]])

    def ours(a, b):
        y = tw.shuffle(tw.concat([a, tw.sum([b, b * b], [0.5, -3])], 1), 2)
        return tw.gather(y.transpose(2, 0, 1)[1:, :, ::2].reshape(6, 5), indices, 1)

    def theirs(a, b):
        y = torch.nn.functional.channel_shuffle(torch.cat([a, 0.5 * b - 3 * b * b], 1), 2)
        return y.permute(2, 0, 1)[1:, :, ::2].reshape(6, 5)[:, indices]

    assert_matches_torch(torch, ours, theirs, integers(2, 3, 4).astype(float), integers(2, 7, 4).astype(float))

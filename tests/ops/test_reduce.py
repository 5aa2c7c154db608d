"""Reductions and their gradients."""

import numpy as np
import pytest

import tilewright as tw
from tests.support import (
    assert_exact,
    assert_same,
    channels_last,
    f32,
    integers,
    numpy_type,
    reference,
    refused,
    threads,
)
from tests.support.draw import Draw
from tests.support.layouts import Placed, against_fence, anywhere

NORMS = ["norm_lp_max", "norm_lp_sum", "norm_lp_power_p_max", "norm_lp_power_p_sum"]
DIFFERENTIABLE = ["sum", "mean", "max", "min", "mul", *NORMS]
# One for each way of splitting, each with a tail.
LONG = [
    ((70001,), None),
    ((1031, 70), 0),
    ((37, 1100), 0),
    ((3, 40009), 1),
    ((301, 5, 7), (0, 2)),
    ((67, 3, 521), (0, 2)),
]


def with_gradient(algorithm, axis, **keywords):
    def function(diff, x):
        result, backward = tw.vjp(lambda x: tw.reduce(x, algorithm, axis, **keywords), x)
        return result, *backward(diff)

    return function


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("algorithm", ["sum", "min", "argmax"])
def test_each_instruction_set(algorithm, axis, isa):
    x = against_fence(integers(83, 85), "end")
    assert_same(tw.reduce(x, algorithm, axis), getattr(x, algorithm)(axis))


@pytest.mark.parametrize(("shape", "axis"), LONG, ids=str)
def test_long_reductions(shape, axis):
    x = integers(*shape)
    assert_same(tw.reduce(x, "sum", axis), x.sum(axis))
    assert_exact(lambda x: tw.reduce(x, "argmin", axis), np.random.default_rng(0).integers(0, 500, shape).astype("f"))


@pytest.mark.parametrize(("shape", "axis"), LONG, ids=str)
def test_any_number_of_threads_gives_the_same_bits(shape, axis):
    x, results = np.random.default_rng(0).standard_normal(shape, np.float32), set()
    for count in (1, 2, 5):
        with threads(count):
            results.add(tw.reduce(x, "sum", axis).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("axis", [None, 0])
def test_the_error_of_a_sum_does_not_grow_with_its_length(axis):
    x = np.full((100_000, 20), 0.1, np.float32)
    np.testing.assert_allclose(tw.reduce(x, "mean", axis), x[0, 0], rtol=32 * 2.0**-23)


@pytest.mark.parametrize("number", range(16))
def test_random_axes_types_and_layouts(number, isa):
    draw = Draw(f"reduce {number}")
    shape = [draw.choice([1, 2, 5, 19]) for _ in range(draw.randint(0, 4))]
    axes = tuple(draw.sample(range(-len(shape), 0), draw.randint(0, len(shape))))
    values = abs(integers(*shape)).astype(numpy_type(draw.choice(["f32", "f64", "bf16", "f16", "s8", "u8", "s32"])))
    x = Placed(draw, np.asarray(values), lambda count: anywhere(draw, count)).operand
    algorithm, keepdims = draw.choice(["sum", "max", "min", "argmax", "argmin"]), draw.chance(0.5)
    assert_exact(lambda x: tw.reduce(x, algorithm, axes, keepdims=keepdims), x)


@pytest.mark.parametrize("algorithm", DIFFERENTIABLE)
def test_gradients_with_ties_and_zeros(algorithm, isa):
    arrays = integers(3, 4), channels_last(integers(3, 6, 4) / 2)
    function = with_gradient(algorithm, 1, p=2.5, eps=10)
    for got, expected in zip(tw.compile(function, *arrays)(*arrays), reference(function, *arrays), strict=True):
        np.testing.assert_allclose(got, expected, rtol=8 * 2.0**-23, strict=True)


@pytest.mark.parametrize("engine", ["cpu", "reference"])
def test_the_gradient_of_a_product_is_the_product_of_the_others(engine):
    tiny, inf = 2.0**-100, np.inf
    x = np.float32([[tiny, tiny, 2], [-inf, 3, 2], [0, inf, 2], [0, -3, 2], [0, 0, 2]])
    expected = np.float32([[2 * tiny, 2 * tiny, 0], [6, -inf, -inf], [inf, 0, np.nan], [-6, 0, 0], [0, 0, 0]])
    program = tw.compile(lambda x: tw.backward.reduce(np.ones(5, np.float32), x, "mul", 1)[0], x, engine=engine)
    np.testing.assert_array_equal(program(x), expected)


def test_nan_wins_and_the_first_of_equals_is_found(isa):
    x = np.array([[1, np.nan, 7, np.nan], [3, 7, 7, -np.inf], [-np.inf] * 4], np.float32)
    for algorithm in ("max", "min", "argmax", "argmin"):
        assert_same(tw.reduce(x, algorithm, 1), getattr(x, algorithm)(1))


def test_integers_are_exact_and_saturate(isa):
    large = np.array([2**30 + 1, 2**30, -(2**30)], np.int32)
    assert_same(tw.reduce(large, "sum"), np.int32(2**30 + 1))
    assert_same(tw.reduce(large, "mul"), np.int32(-(2**31)))
    assert_same(tw.reduce(np.arange(255, -1, -1, np.uint8), "mul"), np.int32(0))
    assert_same(tw.reduce(np.array([1, 2], np.int8), "mean"), np.float32(1.5))


def test_the_mean_of_large_integers_does_not_wrap():
    assert tw.reduce(np.full(3, 1 << 62), "mean") == 1 << 62


def test_sums_of_low_precision_floats_do_not_stall():
    assert tw.reduce(np.ones(4096, numpy_type("bf16")), "sum") == 4096


def test_post_ops_and_a_quantized_source():
    def function(q, other):
        return tw.reduce(q, "sum", (0, 2), post=[tw.post.binary(other, "mul"), "relu"], dtype="s8")

    assert_exact(function, tw.Quantized(integers(9, 5, 7).astype(np.int8), np.float32(0.5), np.int8(1)), integers(5))


@pytest.mark.parametrize("axis", [0, 1, None])
def test_run_time_dimensions(axis):
    program = tw.compile(lambda x: tw.reduce(x, "sum", axis), f32("rows", "columns"))
    for shape in [(3, 5), (1000, 70), (2, 40009), (0, 4)]:
        assert_same(program(integers(*shape)), integers(*shape).sum(axis))


def test_nothing_to_reduce():
    empty = np.zeros((0, 3), np.float32)
    assert_same(tw.reduce(empty, "mul", 0), empty.prod(0))
    assert_same(tw.reduce(empty, "max", 1), empty.max(1))
    assert np.isnan(tw.reduce(empty, "mean"))


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (("median",), {}, "algorithm"),
        (("sum", 2), {}, "axis"),
        (("sum", (1, -1)), {}, "axis: expected each axis at most once"),
        (("norm_lp_sum",), {"p": 0.5}, "p"),
        (("argmax", 0), {}, "src: expected an element"),
    ],
)
def test_errors_name_the_argument(arguments, keywords, message):
    with refused(f"reduce: {message}"):
        tw.reduce(np.zeros((0, 3), np.float32), *arguments, **keywords)


@pytest.mark.further
@pytest.mark.parametrize("algorithm", DIFFERENTIABLE)
def test_against_torch(algorithm, torch):
    draw = Draw(algorithm)
    axis, p, eps = draw.randrange(3), draw.choice([1, 2, 2.5]), 8.25
    x = integers(*(draw.randint(4, 9) for _ in range(3))) / 2
    diff, tensor = x.sum(axis), torch.tensor(x, dtype=torch.float64, requires_grad=True)
    if algorithm in NORMS:
        powers = (tensor.abs() ** p).sum(axis)
        powers = powers.clamp(min=eps) if algorithm.endswith("max") else powers + eps
        result = powers if "power" in algorithm else powers ** (1 / p)
    else:
        result = getattr(tensor, {"max": "amax", "min": "amin", "mul": "prod"}.get(algorithm, algorithm))(axis)
    expected = result.detach(), *torch.autograd.grad(result, tensor, torch.tensor(diff).double())
    function = with_gradient(algorithm, axis, p=p, eps=eps)
    for results in (tw.compile(function, diff, x)(diff, x), reference(function, diff, x)):
        for got, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(got, wanted.numpy(), rtol=8 * 2.0**-23)

"""What a traced function can ask of a run-time size, and slices of one."""

import itertools
import pickle

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, f32, integers, refused

HUGE = 2**63 - 1
BOUNDS = [None, 0, 1, 3, -1, -2, -4, 2**40, HUGE, -HUGE - 1]
SIZES = [0, 1, 2, 3, 4, 7]


@pytest.mark.parametrize(
    "question",
    [
        *("n == 1", "1 != n", "n == m", "n == 1.0", "np.int64(1) == n", "n % 2 == 0", "not n", "n in (1, 2)"),
        *("n in {1, 2}", "{1: 2}.get(n)", "x.shape == (1, 3)", "x.shape != y.shape", "x.shape[:1] == (1,)"),
        *("1 in x.shape", "x.shape.count(1)", "x.size == 0", "x[:4].shape[0] == 4", "np.array_equal(x.shape, (1, 3))"),
        "tw.vjp(lambda z: z if z.shape[0] == 1 else -z, x)",
        "tw.attention(z, z, z, score=lambda s: s if s.shape[2] == 1 else -s)",
        "x[: p + 1].shape[0] == 0",
    ],
)
def test_a_question_that_depends_on_the_call_is_refused(question):
    def function(x, y, p):
        sizes = {"n": x.shape[0], "m": y.shape[0], "p": p}
        bool(eval(question, {"x": x, "y": y, "z": x[None, None], "np": np, "tw": tw, **sizes}))

    with pytest.raises(tw.InvalidArgument, match="is known only at run time"):
        tw.compile(function, f32("n", 3), f32("m", 3), 0)


def test_a_question_with_one_answer_gets_it():
    def function(x):
        n = x.shape[0]
        assert n == x.T.shape[1] == "n" and n + 1 != n and n not in (-1, None) and 2 * n + 1 != 0
        assert x.shape == (x + 1).shape == (n, 3) and x.shape not in [(1, 4), (1,), (), x[None].shape]
        assert x[1:].shape == x[:-1].shape and x[1:][1:].shape == x[2:].shape and x[:4].shape[0] != 5
        assert tw.concat([x[:2], x[2:]], 0).shape == x.shape and tw.pad(x, [(1, 1), (0, 0)])[:2].shape == (2, 3)
        return (n == tw.iota(3)) & (n > tw.iota(3) - 1)

    program = tw.compile(function, f32("n", 3))
    assert program(integers(2, 3)).tolist() == [False, False, True]
    assert program.inputs[0].shape != (1, 3) and hash(program.inputs[0])  # outside the function, nothing is refused


def assert_follows_numpy(function, engine=None, sizes=SIZES):
    program = tw.compile(function, f32("n", 3), engine=engine)
    for n in sizes:
        x = np.arange(1, 3 * n + 1, dtype=np.float32).reshape(n, 3)
        for number, (got, expected) in enumerate(zip(program(x.copy()), function(x.copy()), strict=True)):
            np.testing.assert_array_equal(got, expected, f"result {number}, n = {n}", strict=True)
    return program


@pytest.mark.parametrize("step", [None, 2, -3, HUGE, -HUGE])
def test_constant_bounds_are_clamped(step):
    slices = [slice(start, stop, step) for start, stop in itertools.product(BOUNDS, BOUNDS)]
    assert_follows_numpy(lambda x: [x[index] for index in slices], "reference")
    assert_follows_numpy(lambda x: [x[index] for index in slices[3::13]])


def test_clamped_slices_are_written():
    def function(x):
        x[:4] += 1
        x[1:] = x[:-1]
        x[-3::2] = 7
        x[5:1:-1] *= x[:1]
        x.T[:, -1:] = 9
        return [x]

    assert_follows_numpy(function)


@pytest.mark.parametrize("engine", ["cpu", "reference"])
def test_a_slice_of_one_element_broadcasts(engine):
    def function(x):
        square = x[:, None, 0] * x[None, :, 1]
        return x - x[:1], x[1:2] * x[:1], x[1:] + x[1:2], square - square[:1, -1:], x[:, None] @ x[:1, :, None]

    program = assert_follows_numpy(function, engine)
    x = integers(5, 3)
    assert_same(pickle.loads(pickle.dumps(program))(x)[0], x - x[:1])
    assert_same(tw.compile(program, x)(x)[0], x - x[:1])


def test_an_empty_slice_does_not_broadcast():
    program = tw.compile(lambda x, y: x[:1] + y, f32("n", 3), f32("m", 3))
    with refused("binary: b: expected a shape that broadcasts"):
        program(integers(0, 3), integers(2, 3))


def test_gradients_go_through_clamped_slices():
    def gradient(x):
        result, backward = tw.vjp(lambda x: x[1:4] * x[:1], x)
        return backward(result * 0 + 1)[0]

    program = tw.compile(gradient, f32("n", 3))
    for n in SIZES:
        x, expected = integers(n, 3), np.zeros((n, 3), np.float32)
        expected[1:4], expected[:1] = x[:1], x[1:4].sum(0)
        assert_same(program(x), expected)


def test_a_constant_bound_beside_a_run_time_one_is_clamped():
    program, x = tw.compile(lambda x, start: x[start:100], f32(5), 0), integers(5)
    assert_same(program(x, 2), x[2:])


def test_a_loop_over_a_slice_needs_all_of_it():
    program = assert_follows_numpy(lambda x: [sum(x[:2]), x[:4].reshape(2, 6)], sizes=[4, 7])
    with refused("len: axis 0: expected size 2"):
        program(integers(1, 3))


def test_a_slice_serves_where_a_size_must_be_known():
    def function(w):
        scaled = tw.dequantize(tw.Quantized(w[:2], np.float32([[1], [2]])))
        return scaled, tw.conv(integers(1, 3, 5), w[:2].T[None]), tw.reorder(w[:2], f32(2, 3))

    program = assert_follows_numpy(function, sizes=[2, 4])
    with pytest.raises(tw.InvalidArgument):
        program(integers(1, 3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x[:1],
        lambda x: tw.relu(x[1:] - x[:-1]),
        lambda x: tw.relu(x * 2)[:4] + integers(4, 3),
        lambda x: tw.relu(x + x[0]).T[:, 2:] * 3,
        lambda x: tw.relu(x[-1:].reshape(1, 3) @ integers(3, 3)),
    ],
)
def test_clamping_keeps_one_kernel(function):
    assert len(tw.compile(function, f32("n", 3)).kernels) == 1

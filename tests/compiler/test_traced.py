"""Traced values against NumPy."""

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, channels_last, f32, integers

CONSTANT = integers(4, 4, seed=2)
EXPRESSIONS = [
    *(f"x {sign} y" for sign in ("+", "-", "*", "<", "<=", ">", ">=", "==", "!=")),
    *(f"{left} {sign} x" for left in ("3", "0.5", "c[0]", "np.float32(2)") for sign in ("-", "*", "<")),
    *("x / 4", "2 / (abs(x) + 1)", "-x", "+x", "x ** 2", "abs(x) ** 0.5", "x @ c", "c[:, :3] @ x", "x @ y"),
    *("(x > 0) ^ (y > 0)", "x + 7 % x.shape[0]"),
    *("(x > 0) & (y > 0)", "(x > 0) | ~(y > 0)", "(x > 0) * y", "(x > 0) + 1", "+(x > 0).astype('int32')"),
    *("x.astype(np.int32) * 3", "x.astype('float64') + y", "x.astype('int8') + y.astype('int32')"),
    *("x.T", "x.transpose(1, 0, 2)", "x.transpose((-1, 0, 1)) + 1", "x.T.reshape(-1)", "x.reshape((4, 6)).T * 2"),
    *("x.reshape(-1, 2, 1, 2)", "(x + 1).reshape(6, 4) @ c", "x[:, ::2].reshape(2, 8)", "x[0, 0, :1].reshape(())"),
    *("x.reshape(np.array([4, 6]))", "x.reshape(np.array(24))"),
    *("x[1]", "x[-1, 2, -3]", "x[..., 1]", "x[:, None, 1:]", "x[::-1, :, ::-2]", "x[:, 1:99]", "x[:, 2:1]", "x[()]"),
    *("x[1][::-1][1:, None] - y", "sum(x)", "x * x.size / x.ndim * 3 + len(x)", "y.astype(x.dtype)"),
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_expression_means_what_it_does_in_numpy(expression):
    def function(x, y):
        return eval(expression, {"x": x, "y": y, "c": CONSTANT, "np": np})

    y = integers(4, seed=1)
    for x in (integers(2, 3, 4), channels_last(integers(2, 3, 4))):
        for engine in ("cpu", "reference"):
            assert_same(tw.compile(function, x, y, engine=engine)(x, y), function(x, y))


@pytest.mark.parametrize(
    "index", np.s_[1:, :-1, -2:, ::2, 1::3, ::-1, -2::-2, 1:-1, 0, -1], ids=lambda index: str(index).replace(" ", "")
)
def test_slices_of_a_run_time_axis(index):
    program = tw.compile(lambda x: x[index], f32("n", 3))
    for n in (2, 3, 8):
        assert_same(program(integers(n, 3)), integers(n, 3)[index])


def test_integers_turn_to_f32_in_a_division():
    x = np.int32([1, 2, -7])
    assert_same(tw.compile(lambda x: x / 2, x)(x), np.float32([0.5, 1, -3.5]))


def test_a_torch_constant_may_stand_on_either_side(torch):
    x, constant = integers(4, 4), torch.from_numpy(CONSTANT)
    program = tw.compile(lambda x: (constant - x) @ constant + constant @ x, x)
    assert_same(program(x), (CONSTANT - x) @ CONSTANT + CONSTANT @ x)

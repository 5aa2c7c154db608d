"""The reference engine: against PyTorch where it has the operation, and against worked values where it has not."""

import functools
import math

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, integers, reference
from tests.support.activations import in_torch
from tests.support.problems import BINARY, ELTWISE, GENERATORS, generate

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
inf, nan = math.inf, math.nan


class InTorch:
    """tilewright's signatures over PyTorch's operators."""

    def __init__(self, torch):
        self.torch, self.F = torch, torch.nn.functional

    def solve(self, problem):
        def tensors(arrays):
            return [self.torch.from_numpy(array.copy()) for array in arrays]

        result = getattr(self, problem.name)(*tensors(problem.operands), **problem.settings)
        for kind, operands, settings in problem.steps:
            result = getattr(self, kind)(result, *tensors([problem.held] if kind == "sum" else operands), *settings)
        return result.numpy()

    def matmul(self, src, weights, bias=0):
        return src @ weights + bias

    def inner_product(self, src, weights, bias=None):
        return self.F.linear(src.flatten(1), weights.flatten(1), bias)

    def _padded(self, src, kernel, stride, padding, dilation, value=0):
        if padding == "same":
            axes = zip(src.shape[2:], kernel, stride, dilation)
            totals = [max(0, (taps - 1) * d + 1 - (extent % s or s)) for extent, taps, s, d in axes]
            padding = [(total // 2, total - total // 2) for total in totals]
        return self.F.pad(src, [side for pair in reversed(padding) for side in pair], value=value)

    def conv(self, src, weights, bias=None, *, stride, padding, dilation, groups, algorithm=None):
        padded = self._padded(src, weights.shape[2:], stride, padding, dilation)
        return getattr(self.F, f"conv{src.ndim - 2}d")(padded, weights, bias, stride, 0, dilation, groups)

    def pool(self, src, algorithm, kernel, stride, padding, dilation, ceil_mode=False):
        native = functools.partial(getattr(self.F, f"{algorithm[:3]}_pool{len(kernel)}d"), stride=stride)
        if ceil_mode:
            counting = {} if algorithm == "max" else {"count_include_pad": algorithm == "avg_include_padding"}
            return native(src, kernel, padding=padding, ceil_mode=True, **counting)
        if algorithm == "max":
            return native(self._padded(src, kernel, stride, padding, dilation, -inf), kernel, dilation=dilation)
        # PyTorch's averages have no dilation.
        ones = src.new_ones(src.shape[1], 1, *kernel)
        total = functools.partial(self.conv, stride=stride, padding=padding, dilation=dilation, groups=len(ones))
        count = math.prod(kernel) if algorithm == "avg_include_padding" else total(src.new_ones(src.shape), ones)
        return total(src, ones) / count

    def eltwise(self, x, algorithm, alpha=None, beta=None):
        return in_torch(self.torch, x, algorithm, alpha, beta)

    def binary(self, a, b, algorithm):
        return getattr(a, {"max": "maximum", "min": "minimum"}.get(algorithm, algorithm))(b).to(a.dtype)

    def sum(self, x, held, scale):
        return x + scale * held

    def select(self, condition, a, b):
        return a.where(condition, b)

    def prelu(self, src, weights):
        return src.relu() - weights * (-src).relu()

    def softmax(self, src, axis):
        return src.softmax(axis)

    def log_softmax(self, src, axis):
        return src.log_softmax(axis)

    def reorder(self, src, desc):
        return src

    def gather(self, src, indices, axis):
        return src[(slice(None),) * (axis % src.ndim) + (indices.long(),)]


def check_against_torch(torch, kind, seed, **choices):
    problem, _ = generate(kind, seed, "f64", **choices)
    problem.roundings *= 2  # both sides round
    problem.check(problem.expected(), InTorch(torch).solve(problem))


@pytest.mark.further
@pytest.mark.parametrize("kind", GENERATORS)
def test_random_problem_matches_torch(torch, kind, seed):
    check_against_torch(torch, kind, seed)


@pytest.mark.further
@pytest.mark.parametrize(
    ("kind", "algorithm"), [*(("eltwise", a) for a in ELTWISE), *(("binary", a) for a in BINARY)], ids=str
)
def test_each_algorithm_matches_torch(torch, kind, algorithm):
    for seed in range(3):
        check_against_torch(torch, kind, seed, algorithm=algorithm)


@pytest.mark.further
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_treats_infinities_as_torch_does(torch, name):
    x = np.float32([[-inf, -inf], [-inf, 3], [inf, 3], [inf, inf], [inf, -inf], [nan, 3]])
    assert_same(reference(getattr(tw, name), x), getattr(torch, name)(torch.from_numpy(x), -1))


@pytest.mark.parametrize(
    ("dtype", "given", "expected"),
    [
        ("s8", [0.5, 1.5, -2.5, 127.5, -1e9, inf, nan], [0, 2, -2, 127, -128, 127, 0]),
        ("u8", [-0.6, 254.5, 256], [0, 254, 255]),
        ("s4", [-9, 6.5, 7.5], [-8, 6, 7]),
        ("u4", [-1, 15.5], [0, 15]),
        ("s32", [3e9, -3e9], [2**31 - 1, -(2**31)]),
        ("s64", [inf, -inf, 2.0**62], [2**63 - 1, -(2**63), 2**62]),
        ("bool", [0, 0.25, -3], [False, True, True]),
        ("f16", [2049, 2051, 1e5], [2048, 2052, inf]),
        ("bf16", [257, 259], [256, 260]),
        ("f8_e4m3", [464, 465], [448, nan]),
        ("f8_e5m2", [1.1251, 1e5], [1.25, inf]),
        ("f4_e2m1", [2.5, 5, 100], [2, 4, 6]),
        ("e8m0", [1, 1.99, 0.75, 1e-40, 3e38, inf, -1], [1, 1, 0.5, 2.0**-127, 2.0**127, nan, nan]),
    ],
)
def test_rounding(dtype, given, expected):
    result = np.asarray(reference(lambda x: tw.reorder(x, tw.Desc(x.shape, dtype)), np.float32(given)))
    assert result.dtype == tw.Desc((), dtype).dtype.numpy
    np.testing.assert_equal(result.tolist(), expected)


def test_integers_never_pass_through_float():
    big = np.int64([2**53 + 1, -(2**53) - 1])
    assert_same(reference(lambda x: tw.binary(x, 2, "add", post=["abs"]), big), abs(big + 2))
    assert_same(reference(tw.matmul, big[None], np.int64([[3], [2]])), big[None, :1])


def test_quantized_operands_with_a_short_last_group():
    values, scale, zero_point = integers(5, 2).astype(np.int8), np.float32([[1, 2], [4, 8]]), np.int32([[1], [-1]])
    weights = tw.Quantized(values, scale, zero_point, group=(3, 1))
    real = np.vstack([(values[:3] - 1) * scale[0], (values[3:] + 1) * scale[1]])
    assert_same(reference(tw.matmul, integers(4, 5), weights), integers(4, 5) @ real)


def test_padding_is_real_zero_under_a_zero_point():
    src = tw.Quantized(np.uint8([[[130, 126]]]), 0.5, 128)
    assert_same(reference(lambda x: tw.conv(x, np.float32([[[1, 2]]]), padding=1), src), np.float32([[[2, -1, -1]]]))


@pytest.mark.parametrize(
    ("dtype", "expected"), [(np.int8, [5, 127, -128]), (ml_dtypes.float8_e4m3fn, [5, 448, -448])], ids=str
)
def test_quantization_saturates(dtype, expected):
    x = np.float32([1, 1000, -inf])
    result = reference(lambda x: tw.eltwise(x, "linear", dtype=dtype, dst_scale=0.5, dst_zero_point=3), x)
    assert_same(result.values, np.array(expected, dtype))

"""NumPy's reductions on traced values, against NumPy itself, at run-time sizes."""

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, f32, refused

OF_ANY_SIZE = """
    x.sum(); x.sum((0, -1), keepdims=True); x.sum(()); np.sum(x, 1, np.int8); x.sum(1, initial=3, where=x > 0)
    x.prod(1); x.mean(); x.mean(where=[True, False, True, True]); np.allclose(x, x)
    x.mean(0, dtype="float32"); x.mean(1, where=x > 0); x.var(0, ddof=1); x.std(); x.max(1)
    x.var(1, ddof=0.5); np.std(x, 1, mean=x.mean(1, keepdims=True), correction=1); x.min(0, initial=1, where=x > 0)
    x.any(); x.all(0); x.argmax(-1, keepdims=True); np.count_nonzero(x, axis=0); np.nansum(x, 0); np.nanmean(x, 0)
    np.nanmax(x, 1); np.nanstd(x, 0, ddof=1); np.nanargmin(x, 1); np.average(x, 1, [1, 2, 3, 4]); np.linalg.norm(x)
    np.linalg.norm(x, 1); np.linalg.norm(x, np.inf, 0); np.linalg.norm(x, 3, 1, True); np.linalg.norm(x, 0.5, 1)
    np.add.reduce(x); np.maximum.reduce(x, 1); np.logical_xor.reduce(x); np.logaddexp.reduce(x); x.sum().max(0)
"""
OF_SOME = "x.max(); x.min(0); x.argmax(); x.argmin(0); np.ptp(x * 1, 0); np.nanmin(x)"
IN_KERNELS = "x.any(0); x.all(); x.max(0, initial=-2); x.var(0, ddof=1); x.sum(0); np.nanmean(x, 1)"

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def evaluated(texts):
    return lambda x: [eval(text.strip(), {"np": np, "x": x}) for text in texts]


def listed(text):
    return text.strip().replace("\n", ";").split(";")


def assert_follow_numpy(texts, dtype, sizes, engine):
    program = tw.compile(evaluated(texts), tw.Desc(("n", 4), dtype), engine=engine)
    for n in sizes:
        x = np.random.default_rng(n).integers(-3, 5, (n, 4)).astype(dtype)
        if x.dtype.kind == "f" and n > 3:
            x[1, 2], x[2, 1] = np.nan, np.inf
        for text, got, expected in zip(texts, program(x), map(np.asarray, evaluated(texts)(x))):
            expected = expected.astype(np.int64) if expected.dtype == np.uint64 else expected
            tolerance = 1e-2 if expected.dtype == np.float16 else 1e-5
            np.testing.assert_allclose(got, expected, tolerance, 1e-6, err_msg=text, strict=True)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float16", "float32"])
def test_types_shapes_and_values(dtype):
    assert_follow_numpy(listed(OF_ANY_SIZE), dtype, (0, 1, 9), "reference")
    assert_follow_numpy(listed(OF_SOME), dtype, (1, 9), "reference")


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_kernels(dtype):
    assert_follow_numpy(listed(IN_KERNELS), dtype, (0, 1, 37), None)


@pytest.mark.parametrize("function", [np.max, np.argmin, np.ptp, np.nanmax])
def test_an_extreme_of_nothing_is_an_error_at_the_call(function):
    with refused("reduce: src: expected an element"):
        tw.compile(function, f32("n"), engine="reference")(np.zeros(0, np.float32))


def test_integers_are_exact_and_variance_does_not_cancel():
    i, x = np.int64([2**62 + 1, 2**62, 2**62, 3]), np.float32([1e6, 1e6 + 1, 1e6 + 2])
    results = tw.compile(lambda i, x: (i.sum(), i.prod(), i.argmax(), x.var()), i, x)(i, x)
    for got, expected in zip(results, (i.sum(), i.prod(), i.argmax(), x.var())):
        assert_same(got, expected)


def test_a_layer_norm_and_a_softmax_are_one_kernel_each():
    def norm(x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)

    def softmax(x):
        e = np.exp(x - x.max(-1, keepdims=True))
        return e / e.sum(-1, keepdims=True)

    assert [len(tw.compile(function, f32("n", 256)).kernels) for function in (norm, softmax)] == [1, 1]


def test_gradients_match_finite_differences():
    texts = listed(
        """x.prod(1); x.std(1, ddof=1); x.max(1, initial=0.5); np.nanmean(x, 1); np.ptp(x, 1); np.linalg.norm(x, 3, 1)
        np.average(x, 1, x * x); np.logaddexp.reduce(x, 1); x.var(1, where=x > -1); np.nanmin(x, 1); x[0] @ x[1]"""
    )

    def function(x):
        return sum(term * (place + 1) for place, term in enumerate(evaluated(texts)(x))).sum()

    x = np.random.default_rng(0).uniform(-2, 2, (3, 5))
    [got] = tw.compile(lambda x: tw.vjp(function, x)[1](np.ones(())), x, engine="reference")(x)
    steps = np.eye(x.size).reshape(-1, *x.shape) * 1e-6
    np.testing.assert_allclose(got.ravel(), [(function(x + h) - function(x - h)) / 2e-6 for h in steps], 1e-5, 1e-5)

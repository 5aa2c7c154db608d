"""ONNX's arithmetic on every pair of special values, in every type.

ONNX's reference evaluator is the oracle, and computes floats in f64. ONNX Runtime or a formula takes its place where it
departs from the specification.
"""

import importlib
import math
import warnings
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx.models import case, results_by_case, session, side_by_side, symbolic
from tests.support import required
from tilewright.cpu.target import isa

pytestmark = pytest.mark.further

FLOATS = [np.dtype(each) for each in (np.float32, np.float16, ml_dtypes.bfloat16, np.float64)]
INTEGERS = [np.dtype(f"{kind}{size}") for size in (1, 2, 4, 8) for kind in "iu"]
OPSET, LAST = 28, np.array([-1])


@pytest.fixture(autouse=True)
def quietly():
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield


def is_float(dtype):
    return "float" in dtype.name


def special(dtype, seed=0):
    rng = np.random.default_rng(seed)
    if is_float(dtype):
        span = ml_dtypes.finfo(dtype)
        edges = float(span.max), float(span.max) * 0.6, float(span.max) ** 0.5 * 2, float(span.tiny) ** 0.5 / 64
        sizes = [0, 0.5, 1, 2.5, 3, 11.5, 89.25, *edges, float(span.smallest_subnormal), math.inf, *rng.normal(0, 3, 2)]
        return np.array([*sizes, *(-size for size in sizes), math.nan]).astype(dtype)
    span = np.iinfo(dtype)
    edges = span.min, span.min + 1, span.max // 2, span.max // 2 + 1, span.max - 1, span.max
    some = (n for n in (0, 1, 2, 3, 7, 63, 64, 2**24 + 1, 2**53 + 1, -1, -2, -7) if span.min <= n <= span.max)
    return np.array([*edges, *some, *rng.integers(span.min, span.max, 3, dtype).tolist()], dtype)


def pairs(dtype, seed=0):
    """`a` and `b`; both as the columns of `rows`, as two channels, and as two pixels; and where to scatter them."""
    a, b = (x.ravel() for x in np.meshgrid(*[special(dtype, seed)] * 2))
    rows = np.stack([a, b], 1)
    shaped = {"channels": rows[:, :, None, None], "pixels": rows[:, None]}
    return {"a": a, "b": b, "rows": rows, **shaped, "firsts": np.zeros(rows.shape, np.int64)}


def in_f64(x):
    return x.astype(np.float64) if isinstance(x, np.ndarray | np.generic) and is_float(x.dtype) else x


def alone(each, feeds, opset):
    feeds = {name: x for name, x in feeds.items() if name in map(str, each.inputs)}
    return side_by_side([each], feeds, opset), feeds


def as_typed(each, feeds):
    built, feeds = alone(each, feeds, OPSET)
    return importlib.import_module("onnx.reference").ReferenceEvaluator(built).run(None, feeds)


def reference(each, feeds):
    return as_typed(each._replace(inputs=[*map(in_f64, each.inputs)]), {name: in_f64(x) for name, x in feeds.items()})


def runtime(each, feeds):
    built, feeds = alone(each, feeds, 23)
    return session(built).run(None, feeds)


def formula(function):
    """Of each pair, as Python's numbers. Integers then wrap."""

    def oracle(_, feeds):
        found = [*map(function, *(in_f64(feeds[name]).tolist() for name in "ab"))]
        return [np.array(found, float) if is_float(feeds["a"].dtype) else np.array([n % 2**64 for n in found], "u8")]

    return oracle


def with_hardware_products(each, feeds):
    """A processor's bf16 instructions take subnormals for zeros."""
    rows = feeds["rows"]
    if rows.dtype == ml_dtypes.bfloat16 and any(dot.a == "bf16" for dot in isa.current().dots):
        rows = np.where(abs(rows) < ml_dtypes.finfo(rows.dtype).tiny, rows.dtype.type(0), rows)
    return reference(each, {"rows": rows})


def with_limit(each, feeds):
    """At -inf, where the formula has 0 times infinity."""
    return [np.where(feeds["a"] == -math.inf, 0, *reference(each, feeds))]


def mismatches(judged, feeds, declared):
    """`judged` has cases, each with its oracle and perhaps with an absolute tolerance in units of epsilon."""
    required("onnx")
    cases = [each for each, *_ in judged]
    results = tw.onnx.load(side_by_side(cases, declared, OPSET)).run(None, feeds)
    for (each, oracle, *slack), outputs in zip(judged, results_by_case(cases, results)):
        for got, exact in zip(outputs, oracle(each, feeds), strict=True):
            expected = np.asarray(exact).astype(got.dtype).reshape(got.shape)
            is_right = got == expected
            if is_float(got.dtype):
                span = ml_dtypes.finfo(got.dtype)
                steps = 0 if got.itemsize == 1 else 1 if got.itemsize == 2 else 8
                least = steps * float(span.smallest_subnormal) + sum(slack) * float(span.eps)
                is_right = np.isclose(in_f64(got), in_f64(expected), steps * float(span.eps), least, equal_nan=True)
            if not is_right.all():
                rows = np.unique(np.argwhere(~np.atleast_1d(is_right))[:, 0])
                found, wanted = (np.atleast_1d(x)[rows[:3]].tolist() for x in (got, expected))
                yield f"{each}: {len(rows)} rows differ; rows {rows[:3]} are {found}, not {wanted}"


def check(judged, feeds, is_symbolic):
    assert not (found := [*mismatches(judged, feeds, symbolic(feeds) if is_symbolic else feeds)]), "\n".join(found)


def of_any_type(dtype):
    one, three = np.ones((), dtype), np.full((), 3, dtype)
    yield from (case(kind, "a", "b") for kind in ("Add", "Sub", "Mul", "Max", "Min", "Less", "Equal"))
    yield from (case(kind, "a") for kind in ("Abs", "Sign"))
    yield from (case("Clip", "a", one, three), case("Clip", "a", three, one))
    yield from (case("ArgMax", "rows", axis=1), case("ArgMin", "rows", axis=1, select_last_index=1))
    yield from (case("TopK", "rows", np.array([1]), outputs=2, largest=largest) for largest in (0, 1))
    yield case("Einsum", "rows", "rows", equation="ij,ij->ij")


def of_wide_types(dtype):
    yield from (case(f"Reduce{kind}", "rows", LAST) for kind in ("Sum", "Prod", "L1", "SumSquare", "Max"))
    yield from (case("CumSum", "rows", np.array(1), reverse=reverse, exclusive=reverse) for reverse in (0, 1))
    yield case("MatMul", "rows", np.ones((2, 1), dtype))


def toward_zero(a, b):
    return int(Fraction(a, b)) if b else 0


def integer_cases(dtype):
    span, ones = np.iinfo(dtype), np.ones((2, 1), dtype)
    plain = [*of_any_type(dtype), case("Mod", "a", "b"), case("Mod", "a", "b", fmod=1), case("BitwiseNot", "a")]
    plain += [case("BitShift", "a", "b", direction=way) for way in ("LEFT", "RIGHT")]
    plain += [case("Einsum", "rows", "rows", equation="ij,ik->i"), case("Neg", "a")][: 1 + (dtype.kind == "i")]
    plain += [case("ScatterElements", "rows", "firsts", "rows", axis=1, reduction=way) for way in ("add", "mul", "max")]
    plain += [case("Pad", "rows", np.array([0, 1, 0, 0]), dtype.type(span.max))]
    yield from ((each, reference) for each in plain)
    yield case("Div", "a", "b"), formula(toward_zero)
    yield (
        case("Shrink", "a", bias=-2.0, lambd=2.5),
        formula(lambda a, _: a + 2 if a > 2.5 else a - 2 if a < -2.5 else 0),
    )
    mean = formula(lambda a, b: (2 * a + b) // 3)
    yield (
        case("ScatterElements", "rows", "firsts", "rows", axis=1, reduction="mean"),
        lambda each, feeds: [np.stack([mean(each, feeds)[0].astype(dtype), feeds["b"]], 1)],
    )
    if dtype.itemsize < 4:
        return
    yield from ((each, reference) for each in of_wide_types(dtype))
    yield case("PRelu", "a", "b"), formula(lambda a, b: a * b if a < 0 else a)
    yield case("ReduceMean", "rows", LAST), formula(lambda a, b: toward_zero(a + b, 2))
    yield case("Gemm", "rows", ones, ones[0], alpha=3.0, beta=-2.0), formula(lambda a, b: 3 * (a + b) - 2)
    if dtype.kind == "i":
        yield case("Pow", "a", "b"), formula(lambda a, b: pow(a, abs(b), 2**64) if b >= 0 or abs(a) == 1 else 0)
        yield case("Pow", "a", dtype.type(5)), formula(lambda a, _: a**5)


def float_cases(dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    unary = "Acos Acosh Asin Asinh Atanh Ceil Cosh IsInf IsNaN Neg Reciprocal Relu Round Sinh Softsign Tan"
    plain = [*of_any_type(dtype), *of_wide_types(dtype), *(case(kind, "a") for kind in unary.split())]
    plain += [case(kind, "a", "b") for kind in ("Div", "Mod", "Pow")] + [case("Mod", "a", "b", fmod=1)]
    plain += [case("Pow", "a", np.int64(3)), case("ThresholdedRelu", "a"), case("Shrink", "a", bias=1.5)]
    plain += [case(f"Reduce{kind}", "rows", LAST) for kind in ("Mean", "L2")]
    plain += [case("LpNormalization", "rows", p=p) for p in (1, 2)]
    yield from ((each, with_hardware_products if each.kind == "MatMul" else reference) for each in plain)
    near = [case("Celu", "a", alpha=0.5), case("Selu", "a"), case("Elu", "a"), case("ReduceLogSumExp", "rows", LAST)]
    near += [case("Softmax", "rows")]
    yield from ((each, reference, 2) for each in near)
    if dtype == np.float32:
        shared = "Acosh Asin Atanh Ceil Clip IsInf Neg Reciprocal Relu Round Shrink Sign Softsign ThresholdedRelu"
        yield from ((case(kind, "a"), runtime) for kind in shared.split())
        yield from ((case(kind, "a", "b"), runtime) for kind in ("Add", "Div", "Max", "Less", "Pow", "PRelu"))
        yield case("TopK", "rows", np.array([2]), outputs=2), runtime
    yield case("Clip", "a", dtype.type(0)), formula(lambda a, _: np.clip(a, 0, largest))
    yield case("PRelu", "a", "b"), formula(lambda a, b: a * b if a < 0 else a)
    yield case("GlobalLpPool", "pixels", p=1), formula(lambda a, b: abs(a) + abs(b))
    yield case("Mean", "a", "b"), formula(lambda a, b: a / 2 + b / 2)
    if dtype.itemsize < 8:  # f64 has nothing wider, and the reference's constants are f32
        yield from ((case(kind, "a"), with_limit, 1) for kind in ("Gelu", "HardSwish", "Mish", "Swish"))
        yield case("GlobalLpPool", "pixels", p=3), reference
        yield case("LpPool", "pixels", kernel_shape=[2]), formula(lambda a, b: (a * a + b * b) ** 0.5)
        yield case("ReduceLogSum", "rows", LAST), reference, 2
        yield from ((case("LRN", "channels", size=size, alpha=1.0, beta=0.5), reference) for size in (2, 3))
    if dtype == np.float16:  # whose steps are in f32
        yield case("Sum", "a", "a", "b"), reference
        yield case("Gemm", "rows", np.full((2, 1), 4, dtype), np.ones(1, dtype), alpha=1e-3, beta=7e4), reference
        yield case("Einsum", "rows", "a", equation="ij,i->i"), reference
        yield case("LayerNormalization", "rows", np.ones(2, dtype)), reference
        yield case("RMSNormalization", "rows", np.ones(1, dtype)), reference


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers(dtype):
    check([*integer_cases(dtype)], pairs(dtype), is_symbolic=INTEGERS.index(dtype) % 4 in (1, 2))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_floats(dtype):
    check([*float_cases(dtype)], pairs(dtype), is_symbolic=FLOATS.index(dtype) % 2)


def held_by(x, target):
    """Casting a float that an integer type does not hold is undefined, so zeros stand in for those."""
    if not is_float(x.dtype) or target.kind not in "iu":
        return x
    return np.where((in_f64(x) > np.iinfo(target).min - 1) & (in_f64(x) < np.iinfo(target).max + 1), x, x.dtype.type(0))


@pytest.mark.parametrize("source", [*FLOATS[:3], *INTEGERS[1::3]], ids=str)
def test_casts(source):
    x, code = special(source), required("onnx").helper.np_dtype_to_tensor_dtype
    x = np.append(x, np.array([300.7, -200.7, 3e9, 1e19]).astype(source)) if is_float(source) else x
    targets = [*FLOATS, *INTEGERS, np.dtype(bool), np.dtype(ml_dtypes.float8_e5m2)]
    judged = [(case("Cast", target.name, to=code(target)), as_typed) for target in targets]
    check(judged, {target.name: held_by(x, target) for target in targets}, is_symbolic=False)


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_quantizing_divides_in_the_scales_type(dtype):
    scale, small = dtype.type(0.1), ml_dtypes.float8_e4m3fn
    x = np.append(np.arange(-2700, 2700) * 0.05, [0.25, 0.45]).astype(dtype)
    points = np.int8(0), np.uint8(7), np.int16(-5), np.uint16(40000), np.array(3, ml_dtypes.int4), small(0)
    cases = [case("QuantizeLinear", "x", scale, point) for point in points]
    cases += [case("QuantizeLinear", "x", scale, np.int8(0), precision=code) for code in (1, 10, 16)]
    cases += [case("QuantizeLinear", "x", scale, small(0), saturate=0)]
    check([(each, as_typed) for each in cases], {"x": x}, is_symbolic=True)


def test_quantizing_saturates_and_rounds_to_the_scales_type():
    x = np.float32([0.25, 0.45, 0.5, 1.5, 3e9, -3e38, math.inf, -math.inf])
    cases = [case("QuantizeLinear", "x", scale, np.int8(1)) for scale in (np.float32(1), np.float16(0.1))]
    check([(each, runtime) for each in cases], {"x": x}, is_symbolic=False)


def test_dynamic_quantizing_rounds_each_step():
    """A range that is symmetric puts the zero point near a tie."""
    built = side_by_side([case("DynamicQuantizeLinear", "x", outputs=3)], {"x": ("f4", ["n"])})
    ours, theirs = tw.onnx.load(built), session(built)
    draws = np.random.default_rng(0).standard_normal((50, 5), np.float32)
    for x in *draws, *np.hstack([draws, -draws]), [0, 0], [1, math.inf], [1e-40, 0], []:
        for got, expected in zip(*(side.run(None, {"x": np.float32(x)}) for side in (ours, theirs)), strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)


INF, WIDE = math.inf, 2**53 + 1
IMAGE, CORNER = np.float32([[[[INF, 2], [3, 4]]]]), {"coordinate_transformation_mode": "asymmetric"}
GRID, BOXES = np.float32([[[[-3, -3], [1, -1], [INF, 0], [math.nan, 0]]]]), np.float32([[-9, -9, -5, -5], [1, 1, 2, 2]])
HALF, LOSSES = np.float16, (np.full((40000, 2), -3, np.float16), np.zeros(40000, np.int64))
BYTES = np.full(40000, 255, np.uint8)
EXAMPLES = [
    (case("Asinh", np.float32([2e38])), [88.884529]),
    (case("Acosh", np.float32([2e38])), [88.884529]),
    (case("Sinh", np.float32([89.25, -89.25])), [2.8823884e38, -2.8823884e38]),
    (case("LRN", HALF([300, 400]).reshape(1, 2, 1, 1), size=2, alpha=1.0, beta=0.5), HALF([0.8485, 1.4142])),
    (case("MeanVarianceNormalization", np.float32([1e4, 1e4 + 1]), axes=[0]), [-1, 1]),
    (case("NegativeLogLikelihoodLoss", *LOSSES, HALF([2, 1])), [3]),
    (case("LayerNormalization", np.float32([[1e30, -1e30]]), np.float32([1, 2]), stash_type=11), [1, -2]),
    (case("Pow", np.float32([-1]), np.int32([2**24 + 1, 2**24])), [-1, 1]),
    (case("GridSample", IMAGE, GRID, align_corners=1), [0, 2, 0, math.nan]),
    (case("GridSample", IMAGE, GRID[:, :, :3], align_corners=1, mode="nearest"), [0, 2, 0]),
    (case("GridSample", IMAGE, GRID[:, :, :3] * 3, mode="cubic"), [0, 0, 0]),
    (case("GridSample", np.full((1, 1, 1, 1), WIDE), GRID[:, :, :2] / 2, mode="nearest"), [0, WIDE]),
    (case("Resize", np.float32([1, INF, 3]), None, np.float32([2]), mode="linear", **CORNER), [1, INF, INF, INF, 3, 3]),
    (case("Resize", np.uint16([0, 65535]), None, np.float32([2]), mode="cubic", **CORNER), [0, 32768, 65535, 65535]),
    (case("Resize", np.uint64([0, 2**63]), None, np.float32([1.5]), mode="linear"), [0, 2**62, 2**63]),
    (case("RoiAlign", IMAGE, BOXES, np.int64([0, 0]), sampling_ratio=1), [0, 4]),
    (case("Col2Im", np.int8([[[100, 100], [100, 1]]]), np.int64([3]), np.int64([2])), [100, -56, 1]),
    (case("Gemm", np.int32([[2**24 + 1]]), np.int32([[1]]), alpha=2.0), [33554434]),
    (case("Gemm", np.int32([[2**24 + 3], [-3]]), np.int32([[1]]), alpha=0.5), [2**23 + 1, -1]),
    (case("MatMulInteger", BYTES[None], BYTES[:, None]), [255**2 * BYTES.size - 2**32]),
    (case("ReduceL2", np.int32([[70000, 70000], [2**31 - 1] * 2]), LAST), [98994, 2**31 - 1]),
    (case("ReduceMin", np.zeros(0, np.uint32)), [2**32 - 1]),
    (case("ReduceMax", np.zeros(0, np.uint64)), [0]),
    (case("OneHot", np.uint64([2**64 - 1, 1]), np.int64(2), np.int8([0, 1])), [0, 0, 0, 1]),
    (case("Trilu", np.int8([[1, 2], [3, 4]]), np.int64(2**63 - 1), upper=0), [1, 2, 3, 4]),
    (case("EyeLike", np.int8([[1, 2], [3, 4]]), k=2**32), [0, 0, 0, 0]),
]  # fmt: skip


def test_steps_that_would_overflow_or_read_an_infinity():
    """The first input is fed. Here the oracles stumble too, or lack the type."""
    required("onnx")
    feeds = {f"x{number}": each.inputs[0] for number, (each, _) in enumerate(EXAMPLES)}
    cases = [each._replace(inputs=(name, *each.inputs[1:])) for name, (each, _) in zip(feeds, EXAMPLES)]
    results = tw.onnx.load(side_by_side(cases, feeds)).run(None, feeds)
    for got, (each, expected) in zip(results, EXAMPLES, strict=True):
        if is_float(got.dtype):
            np.testing.assert_allclose(got.ravel(), expected, rtol=1e-6, err_msg=each.kind)
        else:
            assert got.ravel().tolist() == list(expected), each.kind

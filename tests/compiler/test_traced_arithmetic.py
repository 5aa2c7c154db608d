"""The operators and casts of traced values against NumPy's, on special values of every type."""

import math
import operator
import pickle

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, numpy_type, refused
from tilewright.compiler.tracing import tracer

INTEGERS = ["bool", "u4", "s4", "u8", "s8", "s32", "s64"]
FLOATS = ["f4_e2m1", "e8m0", "f8_e4m3", "f8_e5m2", "f16", "bf16", "f32", "f64"]
TYPES = INTEGERS + FLOATS
WHOLE = [0, 1, -1, 2, 3, -7, 100, 127, -128, 200, 255, 2**24 + 1, 2**31 - 1, -(2**31), 2**53 + 1, 2**63 - 1, -(2**63)]
REAL = [0.0, -0.0, 1, -1, 0.1, 1.5, -2.7, 3, 7.9, 200, 2049, 2.0**24, -(2.0**31), 1e30, math.inf, -math.inf, math.nan]
NUMBERS = [True, 3, -1, 300, 2049, 2**24 + 1, 0.1, -0.0, 2.000000001, 16777216.0, 1e300, math.nan]
SCALARS = [np.uint8(200), np.int64(3), np.float32(0.1), np.float64(0.1), np.array(0.1), np.array(2**24 + 1, np.int32)]
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv]
COMPARISONS = [operator.gt, operator.eq]
IN_PLACE = [operator.iadd, operator.isub, operator.imul, operator.itruediv]


def special(name):
    with np.errstate(all="ignore"):
        return np.array(WHOLE if name in INTEGERS else REAL).astype(numpy_type(name))


def is_float(x):
    return "float" in getattr(x, "dtype", np.dtype(int)).name


def by_numpy(function, *operands):
    """None where NumPy refuses. Integers alone give f32 for its floats, and s32 stands in for int16."""
    try:
        with np.errstate(all="ignore"):
            result = function(*(x.copy() if isinstance(x, np.ndarray) else x for x in operands))
            if is_float(result) and not any(map(is_float, operands)):
                return function(*(x.astype(float) if hasattr(x, "astype") else x for x in operands)).astype(np.float32)
    except (TypeError, ValueError, OverflowError):
        return None
    return result.astype(np.int32) if result.dtype == np.int16 else result


def assert_identical(got, expected, case):
    got = np.asarray(got)
    assert got.dtype == expected.dtype, case
    is_same = got == expected
    if is_float(got):  # NaN equals NaN, and -0.0 is not 0.0
        got, expected = got.astype(float), expected.astype(float)
        is_same = np.where(np.isnan(expected), np.isnan(got), is_same & (np.signbit(got) == np.signbit(expected)))
    assert got.shape == expected.shape and is_same.all(), (case, got[~is_same], expected[~is_same])


def assert_follow_numpy(cases, engine):
    """Each is a function and its operands, of which the arrays with axes are traced."""
    arrays = {id(x): x for _, *operands in cases for x in operands if np.ndim(x)}
    expected = [by_numpy(*case) for case in cases]

    def function(*inputs):
        traced, results = dict(zip(arrays, inputs)), []
        for (apply, *operands), wanted in zip(cases, expected):
            first, *others = (traced.get(id(x), x) for x in operands)
            first = tw.reorder(first) if apply in (*IN_PLACE, operator.ipow, assigned) else first
            if wanted is None:
                with pytest.raises(tw.InvalidArgument):
                    apply(first, *others)
            results.append(None if wanted is None else apply(first, *others))
        return results

    results = tw.compile(function, *arrays.values(), engine=engine)(*arrays.values())
    for (apply, *operands), got, wanted in zip(cases, results, expected):
        if wanted is not None:
            assert_identical(got, wanted, (apply, *(x.dtype if np.ndim(x) else x for x in operands)))


def assigned(x, value):
    x[...] = value
    return x


def pairs(names):
    """Each special value of one type, beside each of another's."""
    columns = {name: np.repeat(special(name)[:, None], len(WHOLE), 1) for name in TYPES}
    rows = {name: special(name) for name in TYPES}
    return [(columns[a], rows[b]) for a, b in names]


def between_arrays(names):
    return [(apply, a, b) for a, b in pairs(names) for apply in (*ARITHMETIC, *COMPARISONS)]


def with_numbers(name, numbers):
    x = special(name)
    cases = [(apply, x, number) for number in numbers for apply in (*ARITHMETIC, *COMPARISONS)]
    return cases + [(apply, number, x) for number in numbers for apply in (operator.sub, operator.truediv)]


def of_one(name):
    x = special(name)
    cases = [(apply, x) for apply in (operator.neg, operator.pos, abs)]
    exponents = (0, 1, 2, 3, 100, -1, 2.0, 0.5, math.inf, np.int64(2), np.float64(2)) if name in INTEGERS else (2, 0.5)
    return cases + [(operator.pow, x, exponent) for exponent in exponents]


def written(names):
    return [(apply, a, b) for a, b in pairs(names) for apply in IN_PLACE]


@pytest.mark.parametrize("name", TYPES)
def test_the_reference_follows_numpy_in_every_type(name):
    names = [(name, other) for other in TYPES[TYPES.index(name) :]]
    # ml_dtypes takes 4-bit integers to f16 beside a float, and NumPy does not compare booleans with a huge integer.
    numbers = [True, 3, 0.5] if name in ("u4", "s4") else NUMBERS if name == "bool" else [*NUMBERS, 2**70]
    assert_follow_numpy(between_arrays(names) + with_numbers(name, numbers + SCALARS) + of_one(name), "reference")


@pytest.mark.parametrize("name", ["bool", "u8", "s8", "s32", "s64", "f16", "f32", "f64"])
def test_writes_follow_numpys_casting_rules(name):
    x = special(name)
    cases = written((name, other) for other in ("bool", "u8", "s8", "s32", "s64", "f16", "f64"))
    cases += [(apply, x, number) for number in (*NUMBERS, 2.9999999999) for apply in (*IN_PLACE, assigned)]
    cases += [(assigned, x, np.float32([2.7])), (assigned, x, np.int64([2**32 + 300])), (operator.ipow, x, 0.5)]
    assert_follow_numpy(cases, "reference")


KERNELS = {
    "bytes": lambda: (
        between_arrays(
            [
                ("u8", "u8"),
            ]
        )
        + of_one("s8")
    ),
    "integers": lambda: between_arrays([("s32", "s32")]),
    "mixed": lambda: between_arrays([("s32", "f32"), ("u8", "f8_e4m3")]) + of_one("f32"),
    "numbers": lambda: with_numbers("s64", [16777216.0]) + with_numbers("u8", [0.1]) + with_numbers("f16", [0.1]),
    "in place": lambda: written([("s8", "s32"), ("u8", "u8"), ("f32", "s64"), ("bool", "bool")]),
}


@pytest.mark.parametrize("family", KERNELS)
def test_kernels_follow_numpy(family):
    assert_follow_numpy(KERNELS[family](), None)


@pytest.mark.parametrize("source", ["s64", "f32"])
def test_astype_truncates_and_wraps(source, isa):
    x = (
        special(source)
        if source == "s64"
        else np.array([2.7, -2.7, -0.9, 7.9, -8.5, 127.9, 0.75, 3], numpy_type(source))
    )
    targets = [numpy_type(name) for name in (*INTEGERS, "e8m0")]
    results = tw.compile(lambda x: [x.astype(dtype) for dtype in targets], x)(x)
    for got, dtype in zip(results, targets):
        through = x.astype(np.int64) if dtype == np.uint8 else x  # C leaves a negative float to the processor
        with np.errstate(invalid="ignore"):
            assert_identical(got, through.astype(dtype), dtype)


@pytest.mark.parametrize("engine", ["cpu", "reference"])
def test_a_float_that_does_not_fit_casts_as_on_x86(engine):
    x = np.float32([np.nan, np.inf, -np.inf, 1e19, -1e19])
    results = tw.compile(lambda x: [x.astype(dtype) for dtype in ("int8", "int32", "int64")], x, engine=engine)(x)
    assert [set(result.tolist()) for result in results] == [{0}, {-(2**31)}, {-(2**63)}]


def test_named_operations_round_and_saturate():
    x, y = np.uint8([200]), np.float32([2.7, -2.7])

    def function(x, y):
        return x + x, tw.binary(x, x, "add"), y.astype(np.int32), tw.reorder(y, dtype="s32")

    program = tw.compile(function, x, y)
    for each in program, pickle.loads(pickle.dumps(program)), tw.compile(program, x, y):
        assert [result.tolist() for result in each(x, y)] == [[144], [255], [2, -2], [3, -3]]


def test_a_run_time_number_counts_as_a_python_number():
    def function(x, half, number):
        return x > number, x * number, half == number, half + number, assigned(x + 1, number)

    x, half = np.int32([2**24 + 1, 2, 3]), np.float16([0.1, 2, 3])
    program = tw.compile(function, x, half, 0.0)
    for number in 0.1, 2.9999999999, 16777216.0:
        with np.errstate(over="ignore"):
            expected = [*function(x, half, number)]
        expected[1] = expected[1].astype(np.float32)
        for got, wanted in zip(program(x, half, number), expected):
            assert_same(got, wanted)


def test_a_product_has_numpys_type_and_wraps():
    rng, names = np.random.default_rng(0), ["bool", "u8", "s8", "s32", "s64", "f16", "f32", "f64"]
    arrays = {name: rng.integers(-15, 16, (4, 4)).astype(numpy_type(name)) for name in names}
    arrays["s32"] *= 1 << 20
    mixed = [("bool", "s8"), ("s8", "s32"), ("s64", "u8"), ("s8", "f16"), ("f16", "f32"), ("s32", "f64")]
    cases = [(operator.matmul, arrays[a], arrays[b]) for a, b in (*zip(names, names), *mixed)]
    for engine in "reference", None:
        assert_follow_numpy(cases, engine)


def test_bytes_stay_out_of_f64_where_f32_gives_the_same():
    def function(x):
        return x / 255, x * (1 / 255), x - 123.68, 0.3 - x, x + 0.1, x > 0.1, (x > 1) * -1e30, x / (x[::-1] > -1)

    x = np.arange(256, dtype=np.uint8)
    assert not any(node.has_f64 for node in tracer.trace(function, [x]).graph.nodes)
    for got, wanted in zip(tw.compile(function, x)(x), function(x)):
        assert_same(got, wanted.astype(got.dtype))


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: x + 300, "add: operand: expected a number that u8 holds, from 0 to 255, got 300"),
        (lambda x: x**-1, "**: exponent: expected 0 or more, or a float"),
        (
            lambda x: operator.imul(x, 0.5),
            "mul in place: expected a result of the same kind as the array's u8, got f32",
        ),
        (lambda x: -(x > 0), "neg: operands: expected numbers"),
    ],
)
def test_what_numpy_refuses_is_named(function, message):
    with refused(message):
        tw.compile(function, np.uint8([1]))

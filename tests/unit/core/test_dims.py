"""Symbolic sizes, against the same arithmetic on Python's integers."""

import itertools
import operator
import pickle
import random

import pytest

from tests.support import refused
from tilewright.core import dims
from tilewright.core.callers import call_given
from tilewright.core.clamps import clamped, unclamped, unless_empty
from tilewright.core.dims import Symbol, ceil_div, evaluate, extremes, maximum, minimum, substitute, symbols, variable

N, M = Symbol("n"), Symbol("m", hint=7)
n, m = variable(N), variable(M)
POINTS = list(itertools.product((0, 1, 2, 5, 12), (0, 1, 3, 8)))
SEEDS = range(150)

# Each operation on sizes, and its like on integers.
OPERATIONS = [
    *((each, each) for each in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)),
    (ceil_div, lambda a, b: -(-a // b)),
    (minimum, min),
    (maximum, max),
]


def expression(draw, depth=3):
    """A random size, and a function that computes it from the values of n and m."""
    if depth == 0:
        number = draw.randint(-4, 9)
        return draw.choice([(n, lambda n, m: n), (m, lambda n, m: m), (number, lambda n, m: number)])
    (a, of_a), (b, of_b) = expression(draw, depth - 1), expression(draw, draw.randrange(depth))
    symbolic, plain = draw.choice(OPERATIONS)
    if symbolic in (operator.floordiv, operator.mod, ceil_div):  # a divisor is positive
        divisor = draw.randint(1, 6)
        b, of_b = draw.choice([(divisor, lambda n, m: divisor), (m + divisor, lambda n, m: m + divisor)])
    return symbolic(a, b), lambda n, m: plain(of_a(n, m), of_b(n, m))


def expressions():
    return (expression(random.Random(seed)) for seed in SEEDS)


def test_simplifying_keeps_every_value():
    for dim, plain in expressions():
        assert [evaluate(dim, {N: a, M: b}) for a, b in POINTS] == [plain(*point) for point in POINTS], dim


def test_the_bounds_hold_every_value():
    for dim, plain in expressions():
        low, high = extremes(dim)
        assert all(low <= plain(*point) <= high for point in POINTS), dim


def test_substituting_composes():
    for dim, plain in expressions():
        composed = substitute(dim, {N: 2 * m + 1})
        assert symbols([composed]) <= {M}
        assert all(evaluate(composed, {M: b}) == plain(2 * b + 1, b) for b in range(5)), dim
        assert substitute(dim, {N: 5, M: 3}) == plain(5, 3), dim


def test_a_pickled_size_is_equal_and_hashes_alike():
    for dim, _ in expressions():
        assert {pickle.loads(pickle.dumps(dim))} == {dim}


def test_without_values_a_symbol_takes_its_hint():
    assert evaluate(n * m + 1) == 128 * 7 + 1


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((n + 1) * (m + 2), m * n + 2 * n + m + 2),
        (n + m - n, m),
        (n * m * 6 // (2 * m), 3 * n),
        ((4 * n + 3) // 4, n),
        ((4 * n + 3) % 4, 3),
        (ceil_div(8 * n, 4), 2 * n),
        (minimum(n + 2, n), n),
        (maximum(n + 2, n), n + 2),
    ],
    ids=str,
)
def test_equal_sizes_reached_by_different_routes_compare_equal(a, b):
    assert a == b and hash(a) == hash(b) and type(a) is type(b)


def test_the_library_takes_an_undecidable_equality_for_false_and_a_user_gets_an_error():
    assert (n == m) is False
    assert call_given(lambda: n + 1 == n) is False
    assert call_given(lambda: dims.TracedShape((n, 3)) == (m, 4)) is False
    for question in (lambda: n == m), (lambda: n == 3), (lambda: {n}), (lambda: dims.TracedShape((n, 3)) == (m, 3)):
        with refused("compile: n is known only at run time"):
            call_given(question)


@pytest.mark.parametrize(("start", "stop"), list(itertools.combinations_with_replacement((0, 1, 4, 6), 2)))
def test_a_clamped_slice_is_as_long_as_pythons(start, stop):
    length = clamped(n - clamped(n, start), stop - start)
    assert [evaluate(length, {N: size}) for size in range(9)] == [len(range(size)[start:stop]) for size in range(9)]
    assert unclamped(length) == stop - start
    assert clamped(n, start) + length == clamped(n, stop)


def test_a_clamp_binds_only_where_the_rest_is_empty():
    head = clamped(n, 4)
    assert unless_empty(head + m, (n - head,)) == 4 + m
    assert unless_empty(head + m, (n,)) == head + m

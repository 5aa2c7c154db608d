"""The front ends' shared composites, traced and run on the reference engine, against NumPy."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.ops import shapes, tracing

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def traced(function, *arrays):
    return tw.compile(function, *arrays, engine="reference")


CASES = {
    "flattened": (lambda x: shapes.flattened(x, -2), X.reshape(2, 12)),
    "along": (lambda x: shapes.along(x[0, 0], 1, 3), X[0, 0, None, :, None]),
    "swapped": (lambda x: shapes.swapped(x, 0, -1), X.swapaxes(0, -1)),
    "channels_first": (shapes.channels_first, np.moveaxis(X, -1, 1)),
    "channels_last": (lambda x: shapes.channels_last(x[None]), np.moveaxis(X[None], 1, -1)),
    "a position": (lambda x: shapes.indexed(x, -2, 1), X[:, 1]),
    "a new last axis": (lambda x: shapes.indexed(x, -1, None), X[..., None]),
    "split": (lambda x: shapes.split(x, 2, [1, 0, 3])[2], X[..., 1:]),
    "joined": (lambda x: shapes.joined([x, x[0, 0, :0], x], 1), np.concatenate([X, X], 1)),
}


@pytest.mark.parametrize("name", CASES)
def test_a_view_or_a_join(name):
    function, expected = CASES[name]
    np.testing.assert_array_equal(traced(function, X)(X), expected, strict=True)


def test_what_changes_nothing_records_no_op():
    def function(x):
        same = shapes.flattened(x, 2), shapes.permuted(x, (0, -2, 2)), shapes.swapped(x, 1, 1), shapes.joined([x], 0)
        assert all(each is x for each in same)
        return x

    traced(function, X)


def test_raveled_numbers_positions_in_row_major_order():
    np.testing.assert_array_equal(shapes.raveled(np.indices(X.shape), X.shape), X)


def test_a_negative_index_is_put_out_of_range():
    program = traced(lambda ids: tw.gather(X, tracing.non_negative(ids, 2, "s64")), np.array([0]))
    np.testing.assert_array_equal(program(np.array([1])), X[1:])
    with pytest.raises(tw.InvalidArgument):
        program(np.array([-1]))


def test_a_guard_stops_the_call_with_its_message():
    program = traced(lambda x: tracing.guarded(x, x < 0, "x: expected none below 0"), X)
    np.testing.assert_array_equal(program(X), X)
    with pytest.raises(tw.InvalidArgument, match="none below 0"):
        program(X - 1)

"""A function that was written for NumPy compiles unchanged, and gives NumPy's values, shapes and types."""

from tests.support.numpy_functions import drawn


def test_a_random_function_at_sizes_that_include_0_and_1(seed):
    function, results = drawn(seed)
    function.check(results)

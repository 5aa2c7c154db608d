"""Sorting and top-k, against NumPy."""

import pickle

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, f32, integers, numpy_type, reference, refused, threads
from tilewright.cpu.codegen import jit

SPECIAL = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-45, 1.0, -1.0]


def patterns(n):
    """A row of each kind that a sort or a threshold may be bad at."""
    rng, ramp = np.random.default_rng(n), np.arange(n)
    rows = rng.standard_normal(n), rng.integers(0, 3, n), rng.choice(SPECIAL, n), ramp, -ramp, 0 * ramp
    return np.float32([*rows, ramp * (ramp % 16 == 3), np.where(rng.random(n) < 5 / (n + 1), 1, -np.inf)])


def best_first(x, largest=True):
    """By ranks, which unlike values can be negated whatever they are."""
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if largest else ranks, kind="stable")


def test_sorting_at_any_length(isa):
    program = tw.compile(lambda x: (np.sort(x), np.argsort(x)), f32("rows", "n"))
    for x in map(patterns, [0, 1, 2, 15, 17, 32, 33, 64, 65, 127, 129, 1000, 5003]):
        values, indices = program(x)
        assert_same(indices, np.argsort(x, kind="stable"))
        assert values.tobytes() == np.take_along_axis(x, indices, 1).tobytes()


def test_keys_that_take_the_most_passes():
    """Each pass parts only a few of the largest from the rest, and the spread overflows an s64."""
    rng, program = np.random.default_rng(0), tw.compile(np.argsort, tw.Desc(("n",), "s64"))
    powers = np.int64([*(1 << np.arange(63)), (1 << 63) - 1])
    for x in [*powers, *[0] * 65], [*powers, *~powers], np.repeat(powers, 65) - rng.integers(0, 2, 64 * 65):
        x = rng.permutation(np.int64(x))
        assert_same(program(x), np.argsort(x, kind="stable"))


def test_top_k_of_any_length_with_any_k(isa):
    program = tw.compile(lambda x, k: tw.top_k(x, k), f32("rows", "n"), 1)
    for n in 0, 1, 31, 32, 64, 100, 4096, 4097, 20_001:
        order = best_first(x := patterns(n))
        for k in {min(k, n) for k in (0, 1, 8, 50, n // 4, n // 3, n)}:
            values, indices = program(x, k)
            assert_same(indices, order[:, :k])
            assert_same(values, np.take_along_axis(x, indices, 1))
    for k in -1, 4:
        with refused("top_k: k: expected a count from 0 to n"):
            program(patterns(3), k)


def test_rows_that_outgrow_the_memory_of_a_thread():
    x = patterns(300_000)[[0, 3]]
    program = tw.compile(lambda x: (np.argsort(x), tw.top_k(x, 5)[1]), f32("rows", "n"))
    for count in 1, 2:
        with threads(count):
            order, best = program(x)
        assert_same(order, np.argsort(x, kind="stable"))
        assert_same(best, best_first(x)[:, :5])


def test_long_rows_share_their_working_memory():
    x, program = np.broadcast_to(integers(300_000), (40, 300_000)), tw.compile(np.sort, f32("rows", "n"))
    with threads(64):
        assert (program(x) == np.sort(x[0])).all()
    [kernel] = tw.compile(np.sort, f32(4000, 300_000))._engine.executable.kernels
    assert sum(buffer.nbytes for buffer, _ in kernel.private) < 200 << 20


@pytest.mark.parametrize("name", ["f64", "bf16", "f16", "s64", "s32", "u8", "bool"])
def test_every_type_along_a_strided_axis(name):
    dtype, rng = numpy_type(name), np.random.default_rng(0)
    edges = [0, 1] if name == "bool" else SPECIAL if "f" in name else [0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max]
    x = rng.choice(np.array(edges, dtype), (2, 300, 3))[:, ::-2]
    rows = np.moveaxis(x.astype(float) if "f" in name else x, 1, -1)
    for largest in True, False:
        order = np.moveaxis(best_first(rows, largest), -1, 1)[:, :40]
        for values, indices in (
            tw.top_k(x, 40, -2, largest=largest),
            reference(lambda x, largest=largest: tw.top_k(x, 40, -2, largest=largest), x),
        ):
            assert_same(indices, order)
            assert values.dtype == dtype
            assert_same(values.astype(float), np.take_along_axis(x, order, 1).astype(float))


def test_what_numpy_finds_by_sorting():
    def function(x):
        whole = x[:3].astype(np.int32)
        medians = np.median(x, 1), np.median(x[:, 1:], (1, 0), keepdims=True), np.median(whole), np.median(whole, 0)
        parts = np.partition(whole, [2, -1])[:, 2], np.take_along_axis(whole, np.argpartition(whole, 3), 1)[:, 3]
        return *medians, *parts, np.lexsort(x), np.sort(x, None), np.argsort(x, 0, kind="stable"), np.argsort(x[0, 0])

    x = integers(4, 10)
    x[3, 0] = np.nan
    program = pickle.loads(pickle.dumps(tw.compile(function, f32(4, "n"))))
    for got, expected in zip(program(x), function(x), strict=True):
        assert_same(got, expected)


def test_the_median_of_nothing_is_nan():
    program = tw.compile(lambda x: np.median(x, 1), f32(2, "n"))
    assert np.isnan(program(integers(2, 0))).all()
    assert_same(program(x := integers(2, 1)), x[:, 0])


def test_a_gradient_goes_to_where_each_value_came_from():
    x = np.float32([[3, 1, 3, 2]])
    _, backward = tw.vjp(lambda x: tw.top_k(x, 3)[0], x)
    assert_same(backward(np.float32([[10, 20, 30]]))[0], np.float32([[10, 0, 20, 30]]))
    _, backward = tw.vjp(np.sort, x)
    assert_same(backward(np.float32([[10, 20, 30, 40]]))[0], np.float32([[30, 10, 40, 20]]))


def test_the_code_serves_every_size():
    tw.top_k(integers(3, 100), 5), tw.top_k(integers(3, 100), 100)
    compiled = jit.statistics["compiled"]
    tw.top_k(integers(7, 100_000), 300), tw.top_k(integers(7, 500), 500)
    assert jit.statistics["compiled"] == compiled


def test_a_sort_of_constants_is_folded():
    table = integers(50)
    program = tw.compile(lambda x: x + tw.top_k(table, 4)[0], f32(4))
    assert [kernel.name for kernel in program.kernels] == ["map"]
    assert_same(program(np.zeros(4, np.float32)), np.sort(table)[:-5:-1])


def test_bad_arguments():
    x = integers(2, 3)
    for arguments, message in [((4,), "k"), ((-1,), "k"), ((1.0,), "k"), ((1, 2), "axis")]:
        with refused(f"top_k: {message}: expected"):
            tw.top_k(x, *arguments)
    for function, message in [
        (lambda x: tw.top_k(x, np.argmax(x)), "top_k: k"),
        (lambda x: np.sort(x, kind="best"), "numpy.sort: kind"),
        (lambda x: np.partition(x, 3), "numpy.partition: kth"),
    ]:
        with refused(message):
            tw.compile(function, x)

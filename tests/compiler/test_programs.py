"""Compiling a function, and calling the Program."""

import collections
import gc
import re
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest

import tilewright as tw
from tests.support import (
    assert_same,
    channels_last,
    f32,
    integers,
    network,
    no_new_code,
    peak_bytes,
    reference,
    threads,
)
from tilewright.core.tree import leaves, map_leaves

IMAGES = [(1, 3, 1, 1), (1, 3, 32, 32), (5, 3, 7, 19), (0, 3, 4, 4), (2, 3, 65, 2), (17, 3, 5, 6), (1, 3, 2, 131)]
Pair = collections.namedtuple("Pair", "first second")


@pytest.fixture(params=["cpu", "reference"])
def compile(request):
    return lambda function, *inputs: tw.compile(function, *inputs, engine=request.param)


@pytest.mark.parametrize(("tag", "layout"), [("nchw", np.asarray), ("nhwc", channels_last)])
def test_one_program_serves_every_batch_and_image_size(tag, layout, isa):
    program = tw.compile(network, f32("n", 3, "h", "w", layout=tag))
    images = [layout(integers(*shape)) for shape in IMAGES]
    with no_new_code():
        results = [program(x) for x in images]
    for x, result in zip(images, results):
        assert_same(result, reference(network, x))


def test_compiling_leaves_the_collector_as_it_found_it():
    before = gc.get_threshold()
    tw.compile(tw.relu, tw.Desc((3,), "f32"))
    assert gc.get_threshold() == before


def test_every_size_of_a_matmul_may_come_at_run_time(isa):
    program = tw.compile(tw.matmul, f32("m", "k"), f32("k", "n"))
    with no_new_code():
        for m, n, k in [(1, 1, 1), (1, 500, 3), (7, 17, 1200), (200, 3, 9), (4, 0, 4), (5, 70, 0), (130, 130, 130)]:
            a, b = integers(m, k), integers(k, n)
            assert_same(program(a, b), a @ b)


def test_callers_in_several_threads_share_a_program():
    program = tw.compile(network, f32("n", 3, "h", "w", layout="nhwc"))
    images = [
        channels_last(integers(*shape)) for shape in [(2, 3, 64, 64), (1, 3, 50, 90), (2, 3, 64, 64), (1, 3, 4, 4)]
    ]
    images[2] = -images[2]
    start = Barrier(len(images))

    def distinct_results(x):
        start.wait()
        return {program(x).tobytes() for _ in range(100)}

    with threads(2), ThreadPoolExecutor(len(images)) as callers:
        results = list(callers.map(distinct_results, images))
    assert results == [{reference(network, x).tobytes()} for x in images]


def test_threads_trace_and_compile_at_once():
    start = Barrier(4)

    def work(number):
        def function(x):
            start.wait()  # so that all the traces are open together
            return tw.eltwise(x, "linear", number, 0.25)

        return tw.compile(function, f32(9))(integers(9))

    with ThreadPoolExecutor(4) as callers:
        assert_same(list(callers.map(work, range(4))), [integers(9) * number + 0.25 for number in range(4)])


def test_the_function_is_traced_once():
    shapes = []
    program = tw.compile(lambda x: shapes.append(x.shape) or x + 1, f32("n", 4))
    for n in (1, 9):
        assert_same(program(integers(n, 4)), integers(n, 4) + 1)
    assert shapes == [("n", 4)]


def test_inputs_and_results_nest(compile):
    def function(layers, pair, nothing):
        y = pair.first @ layers[0]["w"] + layers[0]["b"]
        return {"y": y, "rest": [Pair(-y, None), (pair.second * 2, nothing)]}

    x, w, b = integers(3, 4), integers(4, 5), integers(5)
    program = compile(function, [{"w": w, "b": b}], Pair(x, b), None)
    assert program.inputs == ([{"w": f32(4, 5), "b": f32(5)}], Pair(f32(3, 4), f32(5)), None)
    result = program(({"b": b, "w": w},), Pair(x, b), None)
    assert list(result) == ["y", "rest"]
    assert_same(result["y"], x @ w + b)
    assert_same(result["rest"][0].first, -(x @ w + b))
    assert_same(result["rest"][1][0], b * 2)
    assert result["rest"][0].second is result["rest"][1][1] is None


def test_out_is_nested_as_the_results_are(compile):
    x = integers(3, 4)
    out = {"a": np.empty_like(x), "b": [np.empty((3, 4), np.float32, order="F")]}
    assert compile(lambda x: {"b": [x * 2], "a": x + 1}, x)(x, out=out) is out
    assert_same(out["a"], x + 1)
    assert_same(out["b"][0], x * 2)


def test_results_share_memory_with_nothing(compile):
    x, constant = integers(3, 4), integers(4)

    def function(x):
        y = x + 1
        return x, x.T, constant, y, y, y[1], y.reshape(12)

    program = compile(function, x)
    for _ in range(2):
        for result, expected in zip(program(x), function(x), strict=True):
            assert_same(result, expected)
            result[...] = np.nan
    assert_same(x, integers(3, 4))


@pytest.mark.parametrize("kept", [lambda y: y, lambda y: y[5:].T, memoryview, lambda y: np.from_dlpack(y[1])])
def test_a_large_result_lends_its_memory_to_the_next_only_when_nothing_refers_to_it(kept):
    x = integers(3000)
    program = tw.compile(lambda x: x[:, None] + x, x)
    address = (first := program(x)).ctypes.data
    view, first = kept(first), None
    before = np.array(view)
    assert (second := program(x + 1)).ctypes.data != address
    assert np.array_equal(view, before)
    del view
    assert (third := program(x - 1)).ctypes.data == address
    assert np.array_equal(third + 4, second)


def test_a_smaller_result_takes_the_memory_of_a_larger_one():
    program, x = tw.compile(lambda x: x[:, None] + x, f32("n")), integers(3100)
    results = [program(x), program(x)]  # so that no other block is spare
    address = results.pop().ctypes.data
    assert (smaller := program(x[:3050])).ctypes.data == address
    assert np.array_equal(smaller, x[:3050, None] + x[:3050])


def test_each_call_returns_a_new_array():
    program = tw.compile(tw.relu, f32(3))
    results = [program(np.full(3, number, np.float32)) for number in range(3)]
    assert_same(results, np.float32([[0] * 3, [1] * 3, [2] * 3]))


def test_constants_are_copied_as_they_are_when_read(compile):
    x, w = integers(3, 40), integers(40, 40)
    expected = x @ w + x @ -w.T

    def function(x):
        y = x @ w
        w[...] = -w.T
        return y + x @ w

    program = compile(function, x)
    w[...] = np.nan
    gc.collect()
    assert_same(program(x), expected)


def test_a_constant_that_is_packed_is_returned_as_an_array(compile):
    x, weights = integers(8, 40), integers(40, 100)
    results = compile(lambda x: (x @ weights, weights), x)(x)
    assert type(results[1]) is np.ndarray
    assert results[1].strides == weights.strides
    assert_same(results[1], weights)


def test_work_on_constants_is_done_once():
    x, w = integers(50, 40), integers(70, 40)
    program = tw.compile(lambda x: x @ tw.relu(w).T, x)
    assert [kernel.ops for kernel in program.kernels] == [("matmul",)]
    assert_same(program(x), x @ np.maximum(w, 0).T)


def test_what_no_result_needs_does_not_run():
    program = tw.compile(lambda x: (tw.softmax(x), tw.relu(x))[1], f32(9))
    assert [kernel.ops for kernel in program.kernels] == [("relu",)]


def test_a_call_with_out_allocates_no_arrays():
    x, out = integers(500, 500), np.empty((500, 500), np.float32)
    program = tw.compile(lambda x: tw.softmax(x @ x + x) * x, x)
    assert peak_bytes(lambda: program(x, out=out)) < x.nbytes // 20


def test_run_time_scalars(compile):
    x = integers(19)
    program = compile(lambda x, rate, count, flag: tw.select(flag, x * (1 - rate), x + count), x, 0.5, 1, True)
    with no_new_code():
        assert_same(program(x, 0.25, 1, True), x * 0.75)
        assert_same(program(x, 3, 1, True), x * -2)
        assert_same(program(x, np.float32(0.5), np.int64(-7), np.False_), x - 7)


def test_a_run_time_dimension_is_a_number_and_a_size(compile):
    def function(x):
        return (x / x.shape[0]).reshape(x.shape[0] * 2, -1)[x.shape[0] // 2 :]

    program = compile(function, f32("n", 6))
    for n in (1, 4, 8):
        assert_same(program(integers(n, 6)), function(integers(n, 6)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:, 300:] * 2,
        lambda x: x[:, 128:] @ x[:, 128:].T,
        lambda x: x[:, 300:].T @ x[:, 300:],
        lambda x: (x[:, 300:] + 1).T[::-1],
        lambda x: tw.reorder(x[:, 300:], f32(3, x.shape[1] - 300)),
        lambda x: tw.pool(x[None], "max", 200, stride=1),
        lambda x: tw.conv(x[None], integers(4, 3, 200)),
    ],
)
def test_a_program_may_need_a_large_run_time_dimension(function):
    x = integers(3, 333)
    assert_same(tw.compile(function, f32(3, "n"))(x), reference(function, x))


def test_a_write_may_need_a_large_run_time_dimension():
    x = integers(3, 333)
    tw.compile(lambda x: x.__setitem__(np.s_[:, 300:], 9), f32(3, "n"))(x)
    assert_same(x, np.where(np.arange(333) < 300, integers(3, 333), 9))


@pytest.mark.parametrize("example", [0, 1, 9])
def test_the_example_of_a_bound_decides_no_layout_and_forbids_no_write(example):
    def function(x, n):
        x[..., :n] = 9
        return x[..., :n] + 1

    x = channels_last(integers(2, 3, 4, 9))
    program = tw.compile(function, x, example)
    assert program.outputs[0].layout == "acdb"
    assert_same(program(x, 5), np.full((2, 3, 4, 5), 10, np.float32))


@pytest.mark.parametrize("example", [0, 1, 9, -1])
def test_run_time_slice_bounds(compile, example):
    def function(x, start, count):
        return x[start : start + count] @ x[: 2 * count : 2].T, x[start - np.int64(1)] + count % 3, x[start // 2]

    x = integers(9, 5)
    program = compile(function, x, example, example)
    with no_new_code():
        for bounds in [(1, 4), (8, 1), (3, 0), (2, 3)]:
            for result, expected in zip(program(x, *bounds), function(x, *bounds), strict=True):
                assert_same(result, expected)


def test_strides_outside_a_run_time_dimension_are_read_at_the_call(capsys, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_VERBOSE", "1")
    cache, query = integers(2, 3, 50, 8), integers(2, 3, 1, 8)
    program = tw.compile(lambda q, k: q @ k.transpose(0, 1, 3, 2), query, f32(2, 3, "n", 8))
    with no_new_code():
        for keys in (cache[:, :, :1], cache[:, :, :17], cache, cache[::-1, :, 5:9]):
            assert_same(program(query, keys), query @ keys.swapaxes(2, 3))
    assert "converted" not in capsys.readouterr().out


@pytest.mark.parametrize("variable", ["ONEDNN_VERBOSE", "TILEWRIGHT_VERBOSE"])
def test_another_layout_is_converted_and_the_log_says_so(variable, capsys, monkeypatch):
    x = integers(2, 3, 4, 5)
    program = tw.compile(lambda image: image + 1, f32(*x.shape, layout="nhwc"))
    assert_same(program(x), x + 1)
    assert capsys.readouterr().out == ""
    monkeypatch.setenv(variable, "1")
    assert_same(program(x), x + 1)
    assert re.search("image: converted from .*abcd.* to .*acdb", capsys.readouterr().out)


@pytest.mark.parametrize("view", [np.flip, lambda x: np.repeat(x, 2, 1)[::-1, ::2], np.asfortranarray])
def test_an_input_is_converted_to_the_strides_of_any_example(view):
    x = integers(4, 6)
    assert_same(tw.compile(tw.relu, view(x))(x), np.maximum(x, 0))


def test_a_cache_is_written_in_program_order(compile):
    def step(cache, token, position):
        before = cache[position] * 1
        cache[position] = token
        return before, cache[: position + 1] @ token

    cache, expected_cache = integers(6, 8), integers(6, 8)
    program = compile(step, cache, f32(8), 0)
    for position in range(6):
        token = integers(8, seed=position)
        for result, expected in zip(program(cache, token, position), step(expected_cache, token, position)):
            assert_same(result, expected)
        assert_same(cache, expected_cache)


@pytest.mark.parametrize(
    "statement",
    [
        "x -= 0.5 * y",
        "x += y; x *= x; x /= 4",
        "x **= 2",
        "x @= y",
        "x[...] = 3",
        "x[1:] = x[:-1]",
        "x[...] = x.T",
        "x[::2, 1] += y[0, :3]",
        "x.T[0] = y[1]",
        "x[0] = y[None, :1]; x[1, 1:] = y[2:3, 1:]",
        "row = x[0]; x[...] = y; x[1] = row * 2",
        "z = y * 2; z[0] = 7; x[...] = z",
        "mask = x > 0; same = mask; mask &= y > 0; mask |= y < -3; x[...] = same",
    ],
)
def test_writes_to_an_input_follow_numpy(statement, compile):
    def function(x, y):
        exec(statement, {"x": x, "y": y})

    x, expected, y = integers(5, 5), integers(5, 5), integers(5, 5, seed=1)
    program = compile(function, x, y)
    for _ in range(2):
        assert program(x, y) is None
        function(expected, y)
        assert_same(x, expected)


def test_a_run_time_integer_may_be_a_divisor(compile):
    def function(x, parts):
        return x[: x.shape[0] // parts] + 7 % parts

    program = compile(function, f32("n"), 1)
    for size, parts in (9, 2), (4, 5):
        assert_same(program(integers(size), parts), function(integers(size), parts))


def test_inputs_that_are_written_may_not_overlap(compile):
    def function(a, b):
        a += 1
        b += 2

    x = integers(9)
    with pytest.raises(tw.InvalidArgument, match="program: b: expected memory of its own"):
        compile(function, x[:5], x[4:])(x[:5], x[4:])
    assert_same(x, integers(9))


def test_an_input_that_is_written_and_returned_is_handed_back(compile):
    x, w = integers(5, 5), integers(5, 5, seed=1)
    program = compile(lambda x, total: tw.matmul(x, w, post=[tw.post.sum()], out=total), x, x)
    total = np.zeros_like(x)
    for count in (1, 2, 3):
        assert program(x, total) is total
        assert_same(total, count * x @ w)
    assert_same(program(x, total, out=np.empty_like(x)), 4 * x @ w)


def test_out_may_overlap_an_input_that_is_handed_back(compile):
    data = integers(1000)
    expected = np.maximum(data[:-1], 0)
    program = compile(lambda x: tw.relu(x, out=x), data[:-1])
    assert_same(program(data[:-1], out=data[1:]), expected)


def test_out_may_be_an_input(compile):
    x, expected = integers(20, 20), integers(20, 20)
    program = compile(lambda x: x[::-1] - x.T, x)
    for _ in range(3):
        expected = expected[::-1] - expected.T
        assert_same(program(x, out=x), expected)


@pytest.mark.cpu
def test_any_is_resolved_to_what_needs_no_conversion(isa, capsys, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_VERBOSE", "1")
    x, w = integers(2, 20, 6, 6), integers(70, 20, 3, 3)
    program = tw.compile(tw.conv, f32("n", 20, 6, 6, layout="any"), f32(*w.shape, layout="any"))
    assert program.inputs[0] == f32("n", 20, 6, 6, layout="nhwc")
    assert program.inputs[1].layout != "any"
    assert program.outputs == (f32("n", 70, 4, 4, layout="nhwc"),)
    assert len(program.kernels) == 1
    assert_same(program(*map(tw.reorder, (x, w), program.inputs)), reference(tw.conv, x, w))
    assert "converted" not in capsys.readouterr().out


def test_a_last_reorder_fixes_the_results_layout(compile):
    x, desc = integers(2, 5, 3, 3), f32(2, 5, 3, 3, layout="nChw8c")
    program = compile(lambda x: tw.reorder(x + 1, desc), x)
    assert program.outputs == (desc,)
    assert program(x).desc == desc
    assert_same(program(x), x + 1)


@pytest.mark.cpu
def test_kernels_explain_and_profile(isa):
    w = integers(30, 40)
    program = tw.compile(lambda x: tw.softmax(tw.matmul(x, w, post=["relu"])), f32("rows", 30))
    assert [kernel.ops for kernel in program.kernels] == [("matmul", "relu"), ("softmax",)]
    for kernel in program.kernels:
        assert kernel.isa.startswith(isa)
        assert "ret" in kernel.asm()
        assert kernel.name in program.explain()
    assert "rows" in program.explain()
    head, *rows = program.profile(integers(77, 30)).splitlines()
    assert head.split()[-3:] == ["ms", "GFLOP/s", "GB/s"]
    assert "77" in rows[0]
    assert len(rows) == 3


@pytest.mark.parametrize("function", [lambda x: None, tw.relu, lambda x: x @ x.T, lambda x: x.T @ x])
def test_a_program_with_nothing_to_do_reports_too(function):
    program = tw.compile(function, f32(0, 3))
    assert len(program.explain().splitlines()) == 1 + len(program.kernels)
    assert "GB/s" in program.profile(integers(0, 3))


def test_profile_writes_to_an_input_once():
    x = integers(9)
    tw.compile(lambda x: tw.binary(x, 1, "add", out=x), x).profile(x)
    assert_same(x, integers(9) + 1)


@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
def test_profile_writes_what_a_call_would(dtype):
    x = integers(1001).astype(dtype)
    tw.compile(lambda a, b: tw.binary(b, 2, "mul", out=a), f32(1000), f32(1000)).profile(x[1:], x[:-1])
    assert_same(x[1:].astype(np.float32), integers(1001)[:-1] * 2)


def test_explain_says_that_direct_convolution_ran_in_place_of_winograd():
    program = tw.compile(lambda x: tw.conv(x, integers(4, 3, 1), algorithm="winograd"), f32(1, 3, 9))
    assert "direct" in program.explain()


def test_a_repeated_call_still_checks_how_its_inputs_are_nested():
    values, scale = np.ones((4, 8), np.int8), np.float32([[1, 2]])
    nest = {"q": tw.Quantized(values, scale, group=(-1, 4)), "by": [2.0, None]}
    program = tw.compile(lambda nest: tw.dequantize(nest["q"]) * nest["by"][0], nest)
    for factor in 2.0, 3.0, 4:
        assert_same(program(nest | {"by": [factor, None]})[0], factor * np.float32([1] * 4 + [2] * 4))
    for change in {"q": tw.Quantized(values, scale, group=(-1, 5))}, {"by": [2.0, 1.0]}, {"by": [2.0]}, {"other": 1}:
        with pytest.raises(tw.InvalidArgument, match="nest"):
            program(nest | change)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x + y, x - y),
        lambda x, y: [x + y],
        lambda x, y: {"b": x * y, "a": (x + y, None)},
        lambda x, y: (x, x + y, y),
        lambda x, y: (x + y,) * 2,
    ],
    ids=["tuple", "list", "dict", "inputs", "twice"],
)
def test_later_calls_with_several_results_are_like_the_first(function):
    x, y = integers(3, 5), integers(5, 3).T.copy()
    program, expected = tw.compile(function, x, y), function(x, y)
    for _ in range(3):
        out = map_leaves(lambda array, _: np.zeros_like(array), expected)
        results = program(x, y)
        assert program(x, y, out=out) is out and type(results) is type(expected)
        for nest in results, out:
            assert leaves(nest).keys() == leaves(expected).keys()
            [*map(assert_same, leaves(nest).values(), leaves(expected).values())]
        with pytest.raises(tw.InvalidArgument):
            program(x, y, y)
        with pytest.raises(tw.InvalidArgument):
            program(x, y, out=[x.copy()] * 4)

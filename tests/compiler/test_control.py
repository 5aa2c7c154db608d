"""Branches, loops and sizes that depend on the data. The oracle is the same function, run by Python on NumPy arrays."""

import copy
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tilewright.core.tree import leaves

VECTOR, MATRIX, INTEGER = tw.Desc(("n",), "f32"), tw.Desc(("n", 4), "f32"), tw.Desc((), "s64")
WEIGHTS = np.random.default_rng(0).standard_normal((4, 4), np.float32) / 2


def values(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def agrees(program, function, *arguments):
    """In its results, and in what it leaves in its arguments."""
    ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
    got, expected = leaves((program(*ours), ours)), leaves((function(*theirs), theirs))
    assert got.keys() == expected.keys()
    for path, wanted in expected.items():
        assert np.shape(got[path]) == np.shape(wanted), path
        np.testing.assert_allclose(got[path], wanted, rtol=2e-5, atol=2e-5, err_msg=path)


def branches(x):
    return tw.cond(x.sum() > 0, lambda y: (y @ WEIGHTS, 1), lambda y: (np.exp(y), 2.5), x)


def guarded_maximum(x):
    """Neither the check that `max` has elements nor that of the index applies to the branch that is not taken."""
    return tw.cond(np.sum(x * 0 + 1) > 2, lambda: x.max() + x[2] + tw.gather(x, (x[:1] * 0 + 2).astype(int))[0], x.sum)


def writes_in_a_branch(x):
    def write(y):
        y[::2] += 1
        return y

    return tw.cond(x.sum() > 0, write, lambda y: y, x) * 2


def changes_its_dict(x):
    def doubled(state):
        state["x"] = state["x"] * 2
        return state

    return tw.cond(x.sum() > 0, doubled, lambda state: state, {"x": x})


def fibonacci(x):
    return tw.while_loop(lambda s: s[0] < 5, lambda s: (s[0] + 1, s[2], s[1][::-1] + s[2]), (0, x, x * 2))


def recurrence(x):
    def turn(state):
        h = np.tanh(state["h"] @ WEIGHTS + x)
        return {"h": h, "total": state["total"] + h.sum(), "turns": state["turns"] + 1}

    return tw.while_loop(lambda s: s["turns"] < x.shape[0], turn, {"h": x, "total": 0.0, "turns": 0})


def nested(x):
    def outer(state):
        i, y = state
        _, z = tw.while_loop(lambda s: s[0] < i, lambda s: (s[0] + 1, s[1] * 0.5 + x), (0, y))
        return i + 1, tw.cond(i % 2 == 0, lambda: z + 1, lambda: -z)

    return tw.while_loop(lambda s: s[0] < 4, outer, (0, x))[1]


def prefix_sums_in_place(x):
    def turn(state):
        i, y = state
        y[i : i + 1] += y[:i].sum(axis=0) / 4
        return i + 1, y

    tw.while_loop(lambda s: s[0] < x.shape[0], turn, (0, x))


def growing_products(x):
    def turn(state):
        i, total = state
        seen = x[: i + 1]
        return i + 1, total + (seen @ WEIGHTS @ seen.T).sum() / seen.shape[0]

    return tw.while_loop(lambda s: s[0] < x.shape[0], turn, (0, np.float32(0)))[1]


def cut_twice(x):
    kept = x[: (x[:, 0] > 0).sum()]
    return kept @ kept.T, kept[(kept[:, 1] > 0).sum() :] * 2, kept.shape[0], x + 1


def sizes_from_branches(x):
    return tw.cond(x.sum() > 0, lambda: (x[: (x > 0).sum() // 4], x), lambda: (x, x[:, (x > 0).sum() % 5 :]))


def all_if_none_pass(x):
    kept = x[x > 0]
    return tw.cond(kept.size > 0, lambda: kept, lambda: x)


def windows(x):
    """One row broadcasts, and a window may be cut short."""

    def turn(state):
        i, y = state
        return i + 1, y * x[i : i + 1] + x[2 * i : 2 * (i + 1)].sum(axis=0)

    return tw.while_loop(lambda s: s[0] < x.shape[0], turn, (0, x))[1]


def a_bound_that_moves(x):
    start = np.zeros_like(x, np.int64, shape=(1,))[0, ...]
    start += 3
    stop = start + 1

    def turn(total):
        total += x[start:stop].sum()
        start[...] -= 1
        return total

    return tw.while_loop(lambda _: start >= 0, turn, np.float32(0))


def a_mask_with_two_names(x):
    mask = x > 0

    def turn(state):
        i, alias, total = state
        before = x[mask].sum()
        alias[...] = ~alias
        return i + 1, alias, total + before - 2 * x[mask].sum()

    return tw.while_loop(lambda s: s[0] < 3, turn, (0, mask, np.float32(0)))[2]


CASES = {
    all_if_none_pass: VECTOR,
    windows: MATRIX,
    a_bound_that_moves: VECTOR,
    a_mask_with_two_names: VECTOR,
    sizes_from_branches: MATRIX,
    branches: MATRIX,
    guarded_maximum: VECTOR,
    writes_in_a_branch: VECTOR,
    changes_its_dict: VECTOR,
    fibonacci: VECTOR,
    recurrence: MATRIX,
    nested: VECTOR,
    prefix_sums_in_place: MATRIX,
    growing_products: MATRIX,
    cut_twice: MATRIX,
}


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_a_program_agrees_with_python(function):
    desc = CASES[function]
    program = tw.compile(function, desc)
    others = pickle.loads(pickle.dumps(program)), tw.compile(function, desc, engine="reference")
    for each in (program, *others, tw.compile(lambda x: program(x), desc)):
        for seed, rows in enumerate((5, 5, 5, 0, 1, 2, 9, 9)):
            agrees(each, function, values(rows, *desc.shape[1:], seed=seed))
    program.profile(values(3, *desc.shape[1:]))


@pytest.mark.parametrize("step", [1, 3, -1, -2])
def test_a_slice_by_the_data_is_clamped_as_in_numpy(step):
    def function(x, a, b):
        return x[a:b:step], x[a::step], x[:b:step], x[None, ..., 2:b:step]

    program, edges = tw.compile(function, VECTOR, INTEGER, INTEGER), (-(2**63), -9, -5, -2, -1, 0, 1, 4, 5, 2**63 - 1)
    for count in (0, 1, 5):
        for a in edges:
            for b in edges:
                agrees(program, function, values(count), np.array(a), np.array(b))


def test_sizes_that_differ_are_refused_when_they_are_known():
    program = tw.compile(lambda x, a, b: x[:a] + x[:b], VECTOR, INTEGER, INTEGER)
    assert program(values(5), np.array(3), np.array(-2)).shape == (3,)
    with pytest.raises(tw.InvalidArgument, match="a shape that broadcasts"):
        program(values(5), np.array(3), np.array(2))
    with pytest.raises(tw.Unsupported, match="out: the shape of a result depends on the data"):
        program(values(5), np.array(3), np.array(3), out=values(3))


def test_no_check_of_indices_runs_before_that_of_their_size():
    program = tw.compile(lambda x, at, k: x[at[:k].reshape(1 << 26)].sum(), values(3), tw.Desc(("n",), "s64"), INTEGER)
    with pytest.raises(tw.InvalidArgument, match="reshape: shape"):
        program(values(3), np.array([1, 2]), np.array(2))


def test_a_constant_is_not_folded_at_a_size_that_it_cannot_have():
    program = tw.compile(lambda k: tw.reorder(WEIGHTS[0])[:k].reshape(1 << 28).sum() + k, INTEGER)
    with pytest.raises(tw.InvalidArgument, match="reshape: shape"):
        program(np.array(2))


def test_sizes_that_depend_on_each_other_compile_quickly():
    def function(x):
        for _ in range(40):
            x = tw.cond(x.sum() > 0, lambda y: y[: y.argmax() + 1], lambda y: y[y.argmin() :], x)
        return x

    agrees(tw.compile(function, VECTOR, engine="reference"), function, values(9))


def test_a_result_describes_the_input_of_another_program():
    def function(x):
        return x[x > 0], x * 2

    agrees(tw.compile(function, tw.compile(function, VECTOR).outputs[0]), function, values(9))


def test_a_predicate_is_not_rounded():
    for engine in ("cpu", "reference"):
        assert tw.compile(lambda flag: tw.cond(flag, lambda: 1, lambda: 2), 0.5, engine=engine)(1e-300) == 1


def test_a_loop_runs_on_threads_and_in_several_callers_at_once():
    weights = values(256, 256) / 16

    def function(x, turns):
        return tw.while_loop(
            lambda s: s[0] < turns, lambda s: (s[0] + 1, s[1] + (x[s[0] :] @ weights).mean(0)), (0, x[0])
        )

    program, x = tw.compile(function, tw.Desc((64, 256), "f32"), INTEGER), values(64, 256)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda turns: agrees(program, function, x, np.array(turns)), range(24)))


def test_a_branch_gives_low_precision():
    program = tw.compile(lambda x, flag: tw.cond(flag, np.negative, np.square, x), tw.Desc((2,), "f16"), True)
    assert [program(np.float16([2, 3]), flag).tolist() for flag in (True, False)] == [[-2, -3], [4, 9]]


def test_passes_reach_into_a_loop():
    def turn(state):
        i, q = state
        return i + 1, tw.softmax(q @ q.T / 8) @ q

    program = tw.compile(lambda q: tw.while_loop(lambda s: s[0] < 1000, turn, (0, q)), tw.Desc((32, 64), "f32"))
    assert [kernel.name for kernel in program.kernels].count("attention") == 1


def test_a_state_that_is_handed_on_is_not_copied():
    def turn(state):
        state[1][0] += 1
        return state[0] + 1, state[1]

    cache = np.zeros((1000, 4), np.float32)
    program = tw.compile(lambda c: tw.while_loop(lambda s: s[0] < 3, turn, (0, c))[1], cache)
    assert program(cache) is cache
    assert cache.sum() == 12
    assert "1000" not in program.explain()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_gradient_of_a_branch(is_compiled):
    def function(x, w):
        kept = x[: (x[:, 0] > 0).sum()]
        return tw.cond(x[0, 0] > 0, lambda: np.tanh(kept @ w).sum(0), lambda: (x[(x[:, 1] > 0).sum() :] ** 2).sum(0))

    def gradients(x, w, diff):
        return tw.vjp(function, x, w)[1](diff)

    x, w, diff = (values(*shape, seed=3).astype(np.float64) for shape in ((6, 4), (4, 4), (4,)))
    run = tw.compile(gradients, x, w, diff) if is_compiled else gradients
    for arrays in ((x, w), (-x, w)):
        along = [np.random.default_rng(n).standard_normal(array.shape) for n, array in enumerate(arrays)]
        ends = [function(*(a + h * d for a, d in zip(arrays, along))) @ diff for h in (1e-6, -1e-6)]
        slope = sum((gradient * d).sum() for gradient, d in zip(run(*arrays, diff), along))
        assert slope == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-6)


def _leaks(x):
    inside = []
    tw.cond(x[0] > 0, lambda: inside.append(x + 1), lambda: None)
    return inside[0] * 2


def _leaks_to_the_condition(x):
    inside = []
    return tw.while_loop(lambda _: abs(inside[0])[0] > 0, lambda y: inside.append(y + 1) or y, x)


def _changes_a_mask(x):
    mask = x > 0
    y = np.where(mask, x, 0)
    tw.cond(x[0] > 0, lambda: mask.fill(False), lambda: None)
    return y


def _descends_with_one_backward_pass(x):
    _, backward = tw.vjp(np.sin, x)
    tw.while_loop(lambda _: x[0] > 0, lambda _: np.subtract(x, backward(x * 0 + 1)[0], out=x)[0], x[0])


def _looped(x):
    return tw.while_loop(lambda y: y.sum() < 9, lambda y: y * y + 1, x)


def _writes(x):
    y = x * 1
    tw.cond(x[0] > 0, lambda: y.fill(0), lambda: None)
    return y


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("cond: predicate: expected one truth value", lambda x: tw.cond(x > 0, lambda: x, lambda: x)),
        ("cond: if_true: expected a function", lambda x: tw.cond(True, x, lambda: x)),
        ("if_false's result: expected array", lambda x: tw.cond(x[0], lambda: x, lambda: (x, x))),
        ("if_false's result: expected shape", lambda x: tw.cond(x[0], lambda: x, lambda: x[1:])),
        ("if_false's result: expected type f32", lambda x: tw.cond(x[0], lambda: x, lambda: x > 0)),
        ("a number that u8 holds", lambda x: tw.cond(x[0], lambda: x[0].astype(np.uint8), lambda: -1)),
        ("inside a branch or a loop", _leaks),
        ("inside a branch or a loop", _leaks_to_the_condition),
        ("cond: expected no write to what a gradient still needs", lambda x: tw.vjp(_changes_a_mask, x)[1](x)),
        ("while_loop: expected no write to what a gradient", _descends_with_one_backward_pass),
        ("body's result: expected shape", lambda x: tw.while_loop(lambda y: y[0] > 0, lambda y: y[1:], x)),
        (r"body's result\[0\]: expected type", lambda x: tw.while_loop(lambda s: s[0][0], lambda s: [s[0] > 0], [x])),
        ("condition's result: expected one truth value", lambda x: tw.while_loop(lambda y: y > 0, lambda y: y, x)),
        ("slice: index: expected one integer", lambda x: x[: x[0]]),
        ("while_loop cannot be differentiated", lambda x: tw.vjp(_looped, x)[1](x)),
        ("a write to an array from outside", lambda x: tw.vjp(_writes, x)[1](x)),
    ],
)
def test_what_is_refused(message, function):
    with pytest.raises(tw.Error, match=message):
        tw.compile(function, tw.Desc((4,), "f32"))


ENDLESS = """
import signal, sys, threading, tilewright as tw
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits none
program = tw.compile(lambda n: tw.while_loop(lambda i: i != n, lambda i: i + 2, 0), 0)
if sys.argv[1:]:
    program.export(sys.argv[1])
    program = tw.load(sys.argv[1])
assert program(6) == 6
try:
    threading.Timer(0.1, print, ["running"], {"flush": True}).start()
    program(7)
except KeyboardInterrupt:
    print("stopped", program(8))
"""


def interrupted(*arguments):
    with subprocess.Popen([sys.executable, "-c", ENDLESS, *arguments], stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline() == "running\n"
            child.send_signal(signal.SIGINT)
            return child.communicate(timeout=30)[0]
        finally:
            child.kill()


def test_ctrl_c_stops_an_endless_loop():
    assert interrupted() == "stopped 8\n"

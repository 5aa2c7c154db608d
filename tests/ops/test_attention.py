"""Attention and its gradient, against the reference engine, and that against the formula and torch."""

import functools
import pickle

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, f32, no_new_code, numpy_type, peak_bytes, reference, refused, threads
from tests.support.layouts import against_fence
from tilewright.compiler import report

# Of the largest value. Sixteen-bit types round the result, and bf16 the probabilities and their gradients too.
TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 2e-3, "bfloat16": 2e-2}


def normal(*shape, dtype="f32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(numpy_type(dtype))


def operands(batch=1, heads=4, shared=2, queries=7, keys=70, head_dim=16, value_dim=None, dtype="f32"):
    shapes = (batch, heads, queries, head_dim), *((batch, shared, keys, n or head_dim) for n in (None, value_dim))
    return [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def assert_close(got, expected, dtype=None):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    tolerance, expected = TOLERANCES[dtype or got.dtype.name], expected.astype(float)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(got.astype(float), expected, 0, tolerance * largest)


def assert_agrees(function, *arrays, dtype=None):
    got, expected = tw.compile(function, *arrays)(*arrays), reference(function, *arrays)
    for pair in zip(got, expected, strict=True) if isinstance(got, tuple) else [(got, expected)]:
        assert_close(*pair, dtype)


def with_gradients(function):
    def both(*arrays):
        result, backward = tw.vjp(function, *arrays)
        return result, *(gradient for gradient in backward(result) if gradient is not None)

    return both


def capped(scores):
    return tw.tanh(scores / 2) * 2


def test_it_is_the_formula():
    query, key, value = operands(2, dtype="f64")
    mask, unseen = normal(7, 70, dtype="f64"), ~np.tri(7, 70, 63, bool)
    scores = np.tanh(query @ key.repeat(2, 1).mT * 0.3 / 2) * 2 + mask
    powers = np.where(unseen, 0, np.exp(scores))
    got = tw.attention(query, key, value, mask=mask, causal="bottom_right", scale=0.3, score=capped, return_stats=True)
    assert_close(got[0], powers / powers.sum(-1, keepdims=True) @ value.repeat(2, 1))
    assert_close(got[1], np.log(powers.sum(-1)))


def problem(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    dtype, shared = ("f32", "bf16", "f64", "f16")[seed % 4], pick(1, 2)
    sizes = pick(1, 2), shared * pick(1, 3), shared, pick(1, 2, 13, 70), pick(1, 17, 65, 300, 530)
    arrays = operands(*sizes, pick(1, 7, 32, 80), pick(None, 5, 65), dtype)
    orders = (pick((0, 1, 2, 3), (0, 2, 1, 3), (0, 1, 3, 2)) for _ in arrays)
    arrays = [array.transpose(order).copy().transpose(order) for array, order in zip(arrays, orders)]
    shape = tuple(pick(1, n) for n in (sizes[0], sizes[1], sizes[3])) + sizes[4:]
    allowed = (rng.random(shape) < 0.7) & (np.arange(sizes[4]) // 64 % 3 != pick(0, 1, 2))
    added = np.where(allowed, rng.standard_normal(shape), -np.inf).astype(numpy_type(dtype))
    keywords = {"causal": pick(False, True, "bottom_right"), "score": pick(None, capped), "scale": pick(None, -0.2)}
    keywords["dropout"] = pick(None, None, tw.Dropout(0.25, seed, 3))
    return (
        lambda q, k, v, mask=None: tw.attention(q, k, v, mask=mask, **keywords),
        *arrays,
        *pick([], [allowed], [added]),
    )


def test_random_problems(isa, seed):
    """Half of them, in every type, go backward too."""
    function, *arrays = problem(seed)
    assert_agrees(with_gradients(function) if seed // 4 % 2 else function, *arrays)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("queries, keys, size", [(1, 259, 7), (1, 33, 64), (19, 67, 33)])
def test_it_stays_inside_its_operands(isa, dtype, queries, keys, size):
    arrays = [*operands(1, 2, 1, queries, keys, size, dtype=dtype), normal(queries, keys)]
    function = with_gradients(lambda q, k, v, mask: tw.attention(q, k, v, mask=mask))
    assert_agrees(function, *(against_fence(array, "end") for array in arrays), dtype=arrays[0].dtype.name)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("dtype, symmetric", [("s8", True), ("u4", False), ("f8_e4m3", True)])
def test_quantized_keys_and_values(isa, dtype, symmetric, queries):
    query, *others = operands(queries=queries, keys=300, head_dim=64)
    assert_agrees(
        tw.attention, query, *(tw.quantize(x, dtype, group=(1, 1, 1, 32), symmetric=symmetric) for x in others)
    )


@pytest.mark.parametrize("queries, dtype, symmetric", [(1, "s8", True), (20, "u8", False), (20, "f8_e5m2", True)])
def test_a_scale_for_each_token_waits_until_after_the_product(isa, queries, dtype, symmetric):
    *arrays, value = operands(queries=queries, head_dim=33)
    assert_agrees(
        tw.attention, *(tw.quantize(x, dtype, group=(1, 1, 1, -1), symmetric=symmetric) for x in arrays), value
    )


@pytest.mark.parametrize("keys", [70, 1100])
def test_a_function_of_the_probabilities_sees_them_normalised(keys):
    def spelled(query, key, value):
        return tw.tanh(tw.softmax(query @ key.transpose(0, 1, 3, 2)) * 4) @ value

    arrays = operands(shared=4, keys=keys)
    assert [kernel.name for kernel in tw.compile(spelled, *arrays).kernels] == ["attention"]
    assert_agrees(spelled, *arrays)


def test_leading_axes_broadcast():
    query, key, value = normal(2, 2, 3, 5, 8), normal(2, 2, 1, 9, 8), normal(2, 1, 9, 4)
    assert_agrees(with_gradients(tw.attention), query, key, value)
    assert_agrees(with_gradients(tw.attention), query[0, 0, 0], key, value)


@pytest.mark.parametrize("shape", [{"batch": 0}, {"queries": 0}, {"keys": 0}, {"head_dim": 0, "value_dim": 3}], ids=str)
def test_empty_axes(shape):
    assert_agrees(with_gradients(tw.attention), *operands(**shape))


@pytest.mark.parametrize("queries, keys", [(9, 70), (1, 600)])
def test_a_wholly_masked_row_gives_zeros_and_zero_gradients(isa, queries, keys):
    mask = np.ones((4, queries, keys), bool)
    mask[1, 0] = False
    function = functools.partial(tw.attention, mask=mask)
    arrays = operands(queries=queries, keys=keys)
    result, backward = tw.vjp(function, *arrays)
    gradients = backward(np.ones_like(result))
    assert not result[0, 1, 0].any() and not gradients[0][0, 1, 0].any()
    assert all(np.isfinite(array).all() for array in (result, *gradients))
    assert function(*arrays, return_stats=True)[1][0, 1, 0] == -np.inf


def test_nan_stays_in_its_row_and_masked_keys_are_not_read():
    query, key, value = operands(queries=9)
    query[0, 0, 3, 0] = key[:, :, 9:] = value[:, :, 9:] = np.nan
    is_nan = np.isnan(tw.attention(query, key, value, causal=True))
    assert is_nan[0, 0, 3].all() and is_nan.sum() == 16


def test_gradients_for_run_time_lengths():
    function = with_gradients(functools.partial(tw.attention, causal="bottom_right"))
    program = tw.compile(function, f32("batch", 4, "queries", 16), *[f32("batch", 2, "keys", 16)] * 2)
    with no_new_code():
        for arrays in operands(2, queries=5, keys=3), operands(queries=110, keys=600):
            for pair in zip(program(*arrays), reference(function, *arrays), strict=True):
                assert_close(*pair)


def test_large_scores_and_a_finite_mask_over_a_whole_row():
    query, key, value = operands(keys=600)
    assert_agrees(tw.attention, np.rint(query * 64), np.rint(key * 4), value)
    result = tw.attention(query, key, value, mask=np.finfo(np.float32).min)
    assert_close(result, np.broadcast_to(value.mean(2, keepdims=True).repeat(2, 1), result.shape))


def test_dropout_has_the_stream_of_the_other_operations():
    query, key, value = operands()
    ours, theirs = np.zeros((2, 1, 4, 7, 70), np.uint8)
    result = tw.attention(query, key, value, dropout=tw.Dropout(0.3, 5, 2, ours))
    weights = tw.softmax(query @ key.repeat(2, 1).mT / 4, dropout=tw.Dropout(0.3, 5, 2, theirs))
    assert_same(ours, theirs)
    assert_close(result, weights @ value.repeat(2, 1))


@pytest.mark.parametrize("queries, keys", [(9, 70), (1, 600)])
def test_shared_keywords(queries, keys):
    query, *others = arrays = operands(queries=queries, keys=keys)
    post = ["relu", tw.post.binary(normal(16), "add")]
    assert_agrees(functools.partial(tw.attention, post=post, dtype="f16", accumulation="relaxed"), *arrays)
    assert_agrees(functools.partial(tw.attention, fpmath="bf16", return_stats=True), *arrays, dtype="bfloat16")
    plain = tw.attention(*arrays)
    quantized = tw.attention(*arrays, dtype="s8", dst_scale=0.02)
    assert np.abs(tw.dequantize(quantized) - plain).max() <= 0.01 + 1e-6
    expected = plain + query
    assert_close(tw.attention(query, *others, post=[tw.post.sum()], out=query), expected)


def test_a_score_function_sees_what_it_closes_over_now():
    arrays, slopes = operands(), normal(4, 1, 1)
    for cap in 1.0, 3.0:
        slopes[...] += 1

        def function(*arrays, cap=cap):
            return tw.attention(*arrays, score=lambda scores: tw.tanh(scores * (slopes * 2)) * cap)

        assert_close(function(*arrays), reference(function, *arrays))
    assert_agrees(with_gradients(function), *arrays)


def test_a_score_function_may_read_positions():
    def windowed(scores):
        distance = tw.iota(scores.shape, -2) - tw.iota(scores.shape, -1)
        return tw.select(abs(distance) < 20, scores, -np.inf)

    arrays = operands(1, 1, 1, 1000, 1000)
    program = tw.compile(functools.partial(tw.attention, score=windowed), *arrays)
    assert [kernel.name for kernel in program.kernels] == ["attention"]
    mask = abs(np.arange(1000) - np.arange(1000)[:, None]) < 20
    assert_close(program(*arrays), tw.attention(*arrays, mask=mask))


@pytest.mark.parametrize("queries", [1, "queries"])
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_new_lengths_compile_and_copy_nothing(dtype, queries):
    query, *cache = operands(1, 9, 3, 40, 2000, 64, dtype=dtype)
    function = functools.partial(tw.attention, causal="bottom_right")
    keys = tw.Desc((1, 3, "keys", 64), dtype)
    program = tw.compile(function, tw.Desc((1, 9, queries, 64), dtype), keys, keys)
    with no_new_code():
        for count, length in (1, 0), (1, 1), (0, 5), (3, 2), (1, 600), (40, 257), (2, 1999):
            arrays = query[:, :, : 1 if queries == 1 else count].copy(), *(part[:, :, :length] for part in cache)
            assert_close(program(*arrays), reference(function, *arrays))
    assert peak_bytes(lambda: program(*arrays)) < cache[0].nbytes / 10


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("heads, queries, keys", [(1, 300, 700), (3, 1, 3000)])
def test_threads_change_no_bit(dtype, heads, queries, keys):
    arrays = operands(1, heads, 1, queries, keys, 64, dtype=dtype)
    program = tw.compile(with_gradients(functools.partial(tw.attention, causal="bottom_right")), *arrays)
    outcomes = []
    for count in 1, 2, 5:
        with threads(count):
            outcomes.append([array.tobytes() for array in program(*arrays)])
    assert outcomes[0] == outcomes[1] == outcomes[2]


def test_the_scores_are_never_stored():
    arrays = operands(1, 1, 1, 4096, 4096, 8)
    function = with_gradients(functools.partial(tw.attention, causal=True))
    assert peak_bytes(lambda: tw.compile(function, *arrays)(*arrays)) < 4096 * 4096 / 4


def test_the_backward_primitive_takes_what_was_saved():
    arrays, mask = operands(), normal(7, 70)
    keywords = {"mask": mask, "causal": True, "score": capped}
    result, stats = tw.attention(*arrays, return_stats=True, **keywords)
    _, backward = tw.vjp(lambda *x: tw.attention(*x[:3], **keywords | {"mask": x[3]}), *arrays, mask)
    for saved in {}, {"dst": result, "stats": stats}:
        for pair in zip(tw.backward.attention(result, *arrays, **keywords, **saved), backward(result), strict=True):
            assert_close(*pair)


def test_gradients_match_differences():
    arrays = [*operands(dtype="f64"), normal(4, 1, 70, dtype="f64"), np.array(0.4)]

    def function(query, key, value, mask, scale):
        keywords = {"causal": "bottom_right", "score": capped, "dropout": tw.Dropout(0.2, 1), "return_stats": True}
        return tw.attention(query, key, value, mask=mask, scale=scale, **keywords)

    results, backward = tw.vjp(function, *arrays)
    for place, gradient in enumerate(backward(results)):
        step = normal(*gradient.shape, dtype="f64", seed=9) * 1e-6
        moved = ([*arrays[:place], np.asarray(arrays[place] + side), *arrays[place + 1 :]] for side in (step, -step))
        above, below = (sum((part**2).sum() / 2 for part in function(*inputs)) for inputs in moved)
        np.testing.assert_allclose((gradient * step).sum(), (above - below) / 2, 1e-5)


@pytest.mark.parametrize("place", range(3))
def test_one_gradient_alone(place):
    assert_agrees(lambda *arrays: with_gradients(tw.attention)(*arrays)[1 + place], *operands())


def test_it_pickles():
    function, arrays = functools.partial(tw.attention, score=capped, dropout=tw.Dropout(0.1, 2)), operands()
    program = tw.compile(with_gradients(function), *arrays)
    for pair in zip(pickle.loads(pickle.dumps(program))(*arrays), program(*arrays), strict=True):
        assert_same(*pair)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"query": normal(16)}, "query: expected a shape (batch, heads, tokens, size)"),
        ({"key": normal(1, 2, 70, 15)}, "key: expected a last axis of 16"),
        ({"value": normal(1, 2, 69, 16)}, "value: expected 70 tokens"),
        ({"query": normal(1, 3, 7, 16)}, "key: expected a number of heads that divides query's 3"),
        ({"value": normal(1, 2, 70, 1025)}, "value: expected a last axis of at most 1024"),
        ({"mask": normal(7, 69)}, "mask: expected a shape that broadcasts to (1, 4, 7, 70)"),
        ({"causal": "left"}, "causal: expected"),
        ({"scale": normal(2)}, "scale: expected one number"),
        ({"score": 3}, "score: expected a function"),
        ({"score": lambda scores: 3}, "score: expected a function that returns"),
        ({"score": lambda scores: scores + normal(2, 1, 1, 1)}, "score: expected a shape that broadcasts"),
        ({"dropout": 0.1}, "dropout: expected a tw.Dropout"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with refused(f"attention: {message}"):
        tw.attention(**dict(zip(("query", "key", "value"), operands())) | changes)


def test_a_score_function_is_pointwise():
    with pytest.raises(tw.Unsupported, match="score: expected pointwise operations, got softmax"):
        tw.compile(lambda x: tw.attention(x, x, x, score=tw.softmax), f32(1, 1, 4, 4))


@pytest.mark.further
@pytest.mark.parametrize("causal", [False, True])
def test_it_matches_torch(torch, causal):
    arrays = [*operands(2, queries=40, dtype="f64"), *[normal(2, 1, 40, 70, dtype="f64")] * (not causal)]
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    expected = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=causal, enable_gqa=True)
    function = with_gradients(lambda q, k, v, mask=None: tw.attention(q, k, v, mask=mask, causal=causal))
    for ours, theirs in zip(function(*arrays), (expected, *torch.autograd.grad(expected, leaves, expected))):
        assert_close(ours, theirs.detach().numpy())


def test_score_may_update_its_argument_and_nothing_else():
    arrays, bias = operands(), normal(7, 70)

    def score(scores):
        scores *= 2
        capped = tw.tanh(scores)
        capped += bias
        return capped

    expected = tw.attention(*arrays, score=lambda scores: tw.tanh(scores * 2) + bias)
    assert_same(tw.attention(*arrays, score=score), expected)
    assert_same(tw.compile(lambda *arrays: tw.attention(*arrays, score=score), *arrays)(*arrays), expected)
    with pytest.raises(tw.Unsupported, match="got a write to an array"):
        tw.compile(lambda b, *x: tw.attention(*x, score=lambda s: tw.relu(s, out=b)), f32(1, 4, 7, 70), *arrays)


def test_profile_counts_each_product_that_runs():
    def operations(function):
        arrays = operands(value_dim=5)
        return [report._work(kernel, {})[0] for kernel in tw.compile(function, *arrays)._build.plan.kernels]

    scores = 4 * 7 * 70
    assert operations(tw.attention) == [2 * scores * (16 + 5)]
    assert 2 * scores * (3 * 16 + 2 * 5) in operations(with_gradients(tw.attention))

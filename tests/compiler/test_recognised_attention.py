"""Attention that a graph spells out runs on the Attention kernel, and means what the graph says."""

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tests.support import integers, reference
from tests.support.spellings import INF, Lookalike, Spelling, transposed
from tilewright.compiler.passes.graph.attention import recognise_attention
from tilewright.kernels.attention import Attention, AttentionBackward
from tilewright.kernels.plan import Contract
from tilewright.primitives.attention.attention import Scored
from tilewright.reference.engine import run

BF16 = ml_dtypes.bfloat16


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


Q, K, V, DIFF = normal(2, 3, 20, 8), normal(2, 3, 24, 8), normal(2, 3, 24, 5), normal(2, 3, 20, 5)
BIAS = normal(2, 3, 20, 24)


def checked(function, *inputs, tolerance=2e-5):
    """The program, once it has given the reference engine's results, and has left the same in its inputs."""
    program = tw.compile(function, *inputs)
    ours, theirs = ([x.copy() if isinstance(x, np.ndarray) else x for x in inputs] for _ in range(2))
    results = program(*ours), reference(function, *theirs)
    for got, expected in zip(*(r if isinstance(r, tuple) else (r,) for r in results), strict=True):
        assert got.dtype == expected.dtype
        got, expected = got.astype(float), expected.astype(float)
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * largest, strict=True)
    for got, expected in zip(ours, theirs):
        if isinstance(got, np.ndarray):
            np.testing.assert_allclose(got.astype(float), expected.astype(float), atol=tolerance * 10)
    return program


def products(program):
    """The kinds of its kernels that sum products."""
    return [type(k) for k in program._build.plan.kernels if isinstance(k, Attention | AttentionBackward | Contract)]


def attention_ops(program):
    return [node.operation for node in program._build.plan.graph.nodes if isinstance(node.operation, Scored)]


def with_gradients(function):
    def step(diff, query, key, value, *others):
        result, backward = tw.vjp(lambda *operands: function(*operands, *others), query, key, value)
        return result, *backward(diff)

    return step


def test_random_spellings(seed):
    spelling = Spelling(seed)
    assert products(checked(spelling, *spelling.arrays, spelling.others)) == [Attention]


def test_gradients_of_random_spellings(seed):
    spelling = Spelling(seed, differentiable=True)
    diff = spelling.normal(*spelling.scores[:3], spelling.arrays[2].shape[-1])
    program = checked(with_gradients(spelling), diff, *spelling.arrays, spelling.others)
    assert products(program) == [Attention, AttentionBackward]


def test_lookalikes_keep_their_meaning(pytestconfig):
    """The reference engine runs the graph from before the pass and from after it, so that many can be tried."""
    recognised, count = 0, 80 + pytestconfig.getoption("seeds")
    for case in map(Lookalike, range(count)):
        before = tw.compile(case, *case.arrays, engine="reference")._signature.graph
        after = recognise_attention(before)
        recognised += after is not before
        ours, theirs = ([x.copy() for x in case.arrays] for _ in range(2))
        for got, expected in zip((*run(after, ours, {}), *ours), (*run(before, theirs, {}), *theirs), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-8, atol=1e-8, strict=True, err_msg=f"case {case.seed}")
    assert recognised > count // 4


def plain(query, key, value):
    return tw.softmax(query @ transposed(key)) @ value


TRIANGLE = np.tri(20, 24, dtype=bool)
CAUSAL = {
    "indices": (lambda s: tw.select(tw.iota(s.shape, 2) >= tw.iota(s.shape, 3), s, -INF), "top_left"),
    "lengths": (lambda s: tw.select(tw.iota(s.shape, 2) + 24 - 20 < tw.iota(24, 0), -INF, s), "bottom_right"),
    "a table": (lambda s: tw.select(TRIANGLE, s, -INF), "top_left"),
    "a table of numbers": (lambda s: tw.select(tw.binary(TRIANGLE * 1, 0, "eq"), -INF, s), "top_left"),
    "added": (lambda s: s + np.where(np.tri(20, 24, 4), 0, -INF).astype(np.float32), "bottom_right"),
    "scaled afterwards": (lambda s: tw.select(TRIANGLE, s, -INF) / 3, "top_left"),
}


@pytest.mark.parametrize("name", CAUSAL)
def test_a_triangle_becomes_a_causal_mask(name):
    mask, causal = CAUSAL[name]
    [op] = attention_ops(checked(lambda q, k, v: tw.softmax(mask(q @ transposed(k))) @ v, Q, K, V))
    assert (op.causal, op.reach, op.score) == (causal, None, None)


@pytest.mark.parametrize(
    "mask",
    [
        lambda s: tw.select(TRIANGLE, s, -3.0),
        lambda s: tw.tanh(tw.select(TRIANGLE, s, -INF)),
        lambda s: tw.select(TRIANGLE, -INF, s),
        lambda s: tw.select(tw.iota(s.shape, 1) >= tw.iota(s.shape, 3), s, -INF),
        lambda s: tw.select(tw.iota(s.shape, 2) * 2 >= tw.iota(s.shape, 3), s, -INF),
        lambda s: tw.select((tw.iota(s.shape, 2) >= tw.iota(s.shape, 3)) | (tw.iota(24, 0) == 22), s, -INF),
    ],
)
def test_other_masks_skip_no_key(mask):
    [op] = attention_ops(checked(lambda q, k, v: tw.softmax(mask(q @ transposed(k))) @ v, Q, K, V))
    assert not op.causal


@pytest.mark.parametrize("fill, reach", [(-INF, 0), (-INF, -3), (-INF, 100), (1.5, 0)])
def test_a_fill_and_a_length_that_come_at_run_time(fill, reach):
    def function(q, k, v, fill, reach):
        return tw.softmax(tw.select(tw.iota((20, 1), 0) + reach >= tw.iota(24, 0), q @ transposed(k), fill)) @ v

    [op] = attention_ops(checked(function, Q, K, V, fill, reach))
    assert op.causal


@pytest.mark.parametrize("fill", [-INF, -1e30])
@pytest.mark.parametrize("inf_as_zero", [False, True])
def test_a_row_that_is_all_masked_is_treated_as_the_graph_says(fill, inf_as_zero):
    seen = (BIAS > -1) & (np.arange(20) != 3)[:, None]

    def function(q, k, v):
        return tw.softmax(tw.select(seen, q @ transposed(k), fill), inf_as_zero=inf_as_zero) @ v

    program = checked(with_gradients(function), DIFF, Q, K, V)
    assert products(program) == [Attention, AttentionBackward]
    expected = V.mean(2) if fill != -INF else 0 if inf_as_zero else np.nan
    np.testing.assert_allclose(checked(function, Q, K, V)(Q, K, V)[:, :, 3], expected, atol=1e-6)


def overwriting(place):
    def function(q, k, v, bias):
        scores = q @ transposed(k)
        masked = scores + bias
        {"query": q, "key": k, "bias": bias, "masked": masked, "scores": scores}[place][:, 0] = 0.5
        return tw.softmax(masked) @ v

    return function


def sharing(name, use=lambda x: x):
    def function(q, k, v, bias):
        scores = q @ transposed(k) + bias
        probabilities = tw.softmax(scores)
        return probabilities @ v, use({"scores": scores, "probabilities": probabilities}[name])

    return function


LEFT_ALONE = {
    **{f"{name} written": overwriting(name) for name in ("query", "key", "bias", "masked", "scores")},
    "scores returned": sharing("scores"),
    "probabilities returned": sharing("probabilities"),
    "probabilities sliced": sharing("probabilities", lambda x: x[:, :, 0] * 2),
    "scores summed": sharing("scores", lambda x: tw.reduce(x, "sum")),
    "over heads": lambda q, k, v, _: tw.softmax(q @ transposed(k), 1) @ v,
    "over half the keys": lambda q, k, v, b: tw.softmax((q @ transposed(k)).reshape(-1, 12)).reshape(b.shape) @ v,
    "over everything": lambda q, k, v, b: tw.softmax((q @ transposed(k)).reshape(6, -1)).reshape(b.shape) @ v,
    "reshaped across axes": lambda q, k, v, b: tw.softmax((k @ transposed(q)).reshape(b.shape)) @ v,
    "logarithm": lambda q, k, v, _: tw.log_softmax(q @ transposed(k)) @ v,
    "twice": lambda q, k, v, _: tw.softmax(tw.softmax(q @ transposed(k))) @ v,
    "symmetrised": lambda q, k, v, _: tw.softmax((s := k @ transposed(k)) + transposed(s)) @ v,
    "scores reused": lambda q, k, v, _: (tw.softmax(s := q @ transposed(k)) + s) @ v,
    "enlarged by the mask": lambda q, k, v, b: tw.softmax(q[:1] @ transposed(k[:1]) + b) @ v,
    "dropout in another order": lambda q, k, v, _: (
        transposed(tw.eltwise(transposed(tw.softmax(q @ transposed(k))), "linear", dropout=tw.Dropout(0.5, 1))) @ v
    ),
    "a head too large": lambda q, k, v, _: tw.softmax(q @ transposed(k)) @ normal(24, 1100),
    "two layers of weights": lambda q, *_: tw.softmax(q @ normal(8, 4)) @ normal(4, 9),
    "integers": lambda q, k, v, _: tw.softmax(q.astype("s8") @ transposed(k.astype("s8"))) @ v,
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_is_no_attention_is_left_alone(name):
    assert set(products(checked(LEFT_ALONE[name], Q, K, V, BIAS))) == {Contract}


def test_a_cache_may_be_written_before_the_product_that_reads_it():
    def step(q, keys, values, new, length):
        transposed_keys = transposed(keys[:, :, : length + 1])
        keys[:, :, length] = q[:, :, 0]
        probabilities = tw.softmax(q @ transposed_keys)
        values[:, :, length] = new[:, :, 0]
        return probabilities @ values[:, :, : length + 1]

    assert products(checked(step, Q[:, :, :1].copy(), K, V, DIFF, 11)) == [Attention]


def test_what_is_fused_into_the_products_and_the_softmax():
    def function(q, k, v, bias, out):
        scores = tw.matmul(q, transposed(k), bias, post=["tanh", tw.post.binary(2, "mul")])
        probabilities = tw.softmax(scores, dropout=tw.Dropout(0.2, 5), dtype="u8", dst_scale=0.137)
        return tw.matmul(probabilities, v, normal(5), post=["relu", tw.post.sum(2)], out=out)

    assert products(checked(function, Q, K, V, BIAS, DIFF)) == [Attention]


def test_a_bias_that_is_a_product_too():
    def function(q, k, v, positions):
        return tw.softmax(q @ transposed(k) + q @ positions) @ v

    assert products(checked(function, Q, K, V, normal(8, 24))) == [Contract, Attention]


def test_a_result_that_is_written_afterwards():
    def function(q, k, v):
        result = transposed(v) @ transposed(tw.softmax(q @ transposed(k)))
        result[:, 1] += 1
        return result

    assert products(checked(function, Q, K, V)) == [Attention]


@pytest.mark.parametrize("dtype, group", [("u8", None), ("s4", (1, 1, 1, 4)), ("s8", (1, 1, 1, 3)), ("f8_e4m3", None)])
@pytest.mark.parametrize("dequantizes", [False, True])
def test_quantized_operands_are_read_as_they_are_stored(dtype, group, dequantizes):
    def function(q, k, v):
        q, k, v = map(tw.dequantize, (q, k, v)) if dequantizes else (q, k, v)
        return tw.matmul(tw.softmax(tw.matmul(q, transposed(k))), v)

    program = checked(function, *(tw.quantize(x, dtype, group=group) for x in (Q, K, K * 2)), tolerance=1e-4)
    assert len(program.kernels) == 1


@pytest.mark.parametrize("dtype, tolerance", [(BF16, 3e-2), (np.float16, 4e-3), (np.float64, 1e-13)])
def test_other_types(dtype, tolerance):
    def function(q, k, v):
        scores = tw.matmul(q, transposed(k), dtype=np.promote_types(dtype, np.float32))
        return tw.softmax(scores / 3).astype(dtype) @ v

    arrays = [x.astype(dtype) for x in (DIFF, Q, K, V)]
    forward, backward = attention_ops(checked(with_gradients(function), *arrays, tolerance=tolerance))
    assert forward.probabilities is backward.probabilities is None


def test_probabilities_are_not_rounded_unless_the_graph_does_so():
    def function(q, k, v):
        return tw.softmax(tw.matmul(q, transposed(k), dtype="f32")) @ v

    assert products(checked(function, *(x.astype(BF16) for x in (Q, K, V)))) == [Attention]


def test_a_rounding_to_eight_bits_is_kept():
    def function(q, k, v):
        scores = tw.binary(tw.matmul(q, transposed(k), dtype="f8_e4m3"), 0.375, "mul", dtype="f8_e5m2")
        return tw.matmul(tw.softmax(scores, dtype="f8_e4m3"), v, dtype="f32")

    assert products(checked(function, integers(2, 20, 8), integers(2, 24, 8), V[0, :2])) == [Attention]


def test_dropout_that_fills_its_mask_is_left_alone():
    def function(q, k, v, mask):
        return tw.softmax(q @ transposed(k), dropout=tw.Dropout(0.5, 1, mask=mask)) @ v

    assert products(checked(function, Q, K, V, np.zeros(BIAS.shape, bool))) == [Contract, Contract]


def test_sizes_that_come_at_run_time():
    def function(q, k, v):
        (batch, heads, queries, _), keys = q.shape, k.shape[2]
        q, k, v = (x.reshape(batch * heads, *x.shape[2:]) for x in (q, k, v))
        scores = (q @ transposed(k)).reshape(batch, heads, queries, keys)
        seen = tw.iota((queries, 1), 0) + (keys - queries) >= tw.iota(keys, 0)
        return tw.softmax(tw.select(seen, scores, -INF)).reshape(-1, queries, keys) @ v

    descs = [tw.Desc(("batch", 3, tokens, size), "f32") for tokens, size in (("q", 8), ("k", 8), ("k", 5))]
    program = tw.compile(function, *descs)
    assert [op.causal for op in attention_ops(program)] == ["bottom_right"]
    for arrays in ((Q, K, V), (Q[:1, :, :1], K[:1, :, :7], V[:1, :, :7])):
        np.testing.assert_allclose(program(*arrays), reference(function, *arrays), atol=1e-5)


@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (3, 1), (0, 1, 2, 3)])
def test_some_gradients_without_the_result(wanted):
    def step(diff, *operands):
        _, backward = tw.vjp(
            lambda q, k, v, b: tw.softmax(q @ transposed(k) * 0.5 + b, dropout=tw.Dropout(0.3, 2)) @ v, *operands
        )
        gradients = backward(diff)
        return tuple(gradients[number] for number in wanted)

    assert products(checked(step, DIFF, Q, K, V, BIAS[0, :, :1].copy())) == [Attention, AttentionBackward]


def test_layers_in_a_training_step():
    def layers(q, k, v):
        for _ in range(3):
            q = q + plain(q * 0.3, k, v) @ normal(5, 8)
        return q

    kinds = products(checked(with_gradients(layers), Q, Q, K, V, tolerance=1e-4))
    assert (kinds.count(Attention), kinds.count(AttentionBackward)) == (3, 3)


def from_statistics(q, k, v, diff, stats, sums, change=lambda name, x: x):
    """The backward pass as oneDNN's graphs have it. Each key serves three heads."""
    k, v = k[:, :1], v[:, :1]
    p = tw.eltwise(tw.select(TRIANGLE, q @ transposed(k) * 0.3, -INF) - stats, "exp")
    diff_value = tw.reduce(transposed(change("p", p)) @ change("diff", diff), "sum", 1)
    diff_scores = p * (change("product", diff @ transposed(v)) - sums)
    diff_product = change("diff_product", diff_scores * 0.3)
    return (
        diff_value * 2,
        diff_scores,
        diff_product @ change("key", k),
        tw.reduce(transposed(diff_product) @ q, "sum", 1),
    )


STATISTICS = normal(2, 3, 20, 1) + 3, normal(2, 3, 20, 1, seed=1)


def test_the_backward_graph_that_rebuilds_probabilities():
    program = checked(from_statistics, Q, K, V, DIFF, *STATISTICS)
    assert products(program) == [AttentionBackward]
    assert attention_ops(program)[0].causal


@pytest.mark.parametrize("name", ["p", "diff", "product", "diff_product", "key"])
def test_a_backward_graph_that_differs_keeps_its_meaning(name):
    def function(*arrays):
        return from_statistics(*arrays, change=lambda place, x: x + 1 if place == name else x)

    checked(function, Q, K, V, DIFF, *STATISTICS)


def test_probabilities_summed_over_the_queries():
    def function(q, k, x):
        return transposed(tw.softmax(q[:, :1] @ transposed(k))) @ x[:, :1]

    assert products(checked(function, Q, K, DIFF)) == [Attention, AttentionBackward]


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("keys", [5, 600])
@pytest.mark.parametrize("group", [None, (1, 1, -1, 1), (1, 1, 1, -1)])
@pytest.mark.parametrize("dtype, zero_point", [("u8", None), ("s8", np.int8(-128)), ("u8", -300), ("f8_e4m3", None)])
def test_quantized_probabilities_times_quantized_values(dtype, zero_point, group, keys):
    """Each score is 0 or masked, so that no probability is near a tie."""

    def function(q, k, mask, v):
        probabilities = tw.softmax(tw.select(mask, q @ transposed(k), -INF))
        return tw.matmul(tw.quantize(probabilities, dtype, scale=2.0**-8, zero_point=zero_point), v)

    mask = np.arange(keys) % (np.arange(20)[:, None] + 1) == 0
    v = tw.quantize(normal(2, 3, keys, 5), "u8", group=group, symmetric=False)
    assert products(checked(function, Q * 0, normal(2, 3, keys, 8), mask, v)) == [Attention]


def test_quantized_values_that_a_batch_shares_keep_the_scale_of_their_own_head():
    def function(q, k, v):
        return tw.matmul(tw.quantize(tw.softmax(q @ transposed(k)), "u8", scale=2.0**-8), v)

    v = tw.quantize(normal(1, 3, 8, 5), "u8", group=(1, 1, -1, 1), symmetric=False)
    assert products(checked(function, Q * 0, normal(1, 3, 8, 8), v)) == [Attention]


def repeated(x, axis):
    """With each head three times: side by side for `axis` 2, and in turn for 1."""
    wide = np.expand_dims(x, axis)
    shape = [3 if n == axis else size for n, size in enumerate(wide.shape)]
    return np.broadcast_to(wide, shape).copy().reshape(x.shape[0], -1, *x.shape[2:])


@pytest.mark.parametrize(("axes", "heads"), [((2, 2), 3), ((1, 1), 9), ((2, 1), 9)])
def test_an_attention_op_reads_repeated_heads_from_their_source(axes, heads):
    program = checked(lambda q, *rest: tw.attention(q, *map(repeated, rest, axes)), normal(2, 9, 20, 8), K, V)
    [op] = attention_ops(program)
    assert (op.key.shape[1], op.value.shape[1], len(program.kernels) == 1) == (heads, heads, heads == 3)


def test_scaled_keys_are_not_copied():
    def function(q, k, v, scale):
        return tw.softmax(q @ (transposed(repeated(k, 2)) * scale) / 2) @ repeated(v, 2)

    program = checked(function, normal(2, 9, 20, 8), K, V, -0.6)
    assert [kernel.name for kernel in program.kernels if "mul" not in kernel.ops] == ["attention"]
    assert attention_ops(program)[0].key.shape == (2, 3, 1, 24, 8)


@pytest.mark.parametrize(("queries", "keys"), [(20, 24), (4, 600)])
def test_clearing_the_probabilities_nans_takes_no_second_pass(queries, keys):
    def function(q, k, v, bias):
        p = tw.softmax(q @ transposed(k) + bias)
        return np.where(np.isnan(p), 0, p) @ v

    bias = normal(queries, keys)
    bias[0], bias[1, 5], bias[2, -1] = -INF, INF, np.nan
    program = checked(function, normal(2, queries, 8), normal(2, keys, 8), normal(2, keys, 5), bias)
    assert [op.probabilities for op in attention_ops(program)] == [None]


@pytest.mark.parametrize("attend", [tw.attention, lambda q, k, v: tw.softmax(q @ transposed(k)) @ v])
@pytest.mark.parametrize("is_written_between", [False, True])
def test_heads_of_a_cache_that_is_written_in_place(attend, is_written_between):
    def step(q, k, v):
        k[:, :, 5] = q[:, :3, 0]
        v[:, :, 5] = 2
        keys, values = repeated(k, 2), repeated(v, 2)
        if is_written_between:
            k[:, :, 6] = 3
            v[:, :, 6] = 4
        return attend(q, keys, values)

    [op] = attention_ops(checked(step, normal(2, 9, 1, 8), K, V))
    assert np.prod(op.key.shape[1:-2]) == np.prod(op.value.shape[1:-2]) == (9 if is_written_between else 3)

"""What a mask hides never shows, what it does not hide does, and a large finite mask has the right gradients."""

import functools

import numpy as np
import pytest

import tilewright as tw
from tests.ops.test_attention import TOLERANCES, capped, normal, operands
from tests.support import assert_same, reference, threads

NAN, INF = np.nan, np.inf


def formula(query, key, value, diff, sees, bias=0.0, cap=None):
    """The result and the gradients of the query, key, value and scores. A hidden pair is no term of any sum."""
    shape, sharing = (*query.shape[:3], key.shape[2]), query.shape[1] // key.shape[1]
    query, diff, sees = query.astype(float), diff.astype(float), np.broadcast_to(sees, shape)
    key, value = (x.astype(float).repeat(sharing, 1) for x in (key, value))

    def product(a, b, is_term=True):
        return np.where(np.asarray(is_term)[..., None], a[..., None] * b[..., None, :, :], 0).sum(-2)

    def over_heads(x):
        return x.reshape(shape[0], -1, sharing, *x.shape[2:]).sum(2)

    with np.errstate(all="ignore"):
        scale = query.shape[-1] ** -0.5
        scaled = product(query, key.mT) * scale
        scores = np.where(sees, (np.tanh(scaled / cap) * cap if cap else scaled) + bias, -INF)
        row_max = scores.max(-1, keepdims=True)
        powers = np.exp(scores - np.where(row_max == -INF, 0, row_max))
        row_sum = powers.sum(-1, keepdims=True)
        probabilities = np.where(row_sum == 0, 0, powers / row_sum)
        result = product(probabilities, value, sees)
        diff_scores = np.where(
            sees, probabilities * (product(diff, value.mT) - (result * diff).sum(-1, keepdims=True)), 0
        )
        diff_products = diff_scores * scale * (1 - np.tanh(scaled / cap) ** 2 if cap else 1)
        shared = product(diff_products.mT, query, sees.mT), product(probabilities.mT, diff, sees.mT)
        return result, product(diff_products, key, sees), *map(over_heads, shared), diff_scores


def with_gradients(function):
    def both(diff, *arrays):
        result, backward = tw.vjp(function, *arrays)
        return result, *backward(diff)

    return both


def assert_like(got, expected, dtype=np.float32):
    """NaNs and infinities are in the same places."""
    for ours, right in zip(got, expected):
        largest = np.abs(right[np.isfinite(right)]).max(initial=1)
        np.testing.assert_allclose(np.float64(ours), right, 0, TOLERANCES[np.dtype(dtype).name] * largest)


def spoiled(array, where):
    """With NaNs, infinities and the largest number at those tokens."""
    garbage = np.resize([NAN, INF, -INF, 6e4 if array.dtype == np.float16 else 3e38, 1], array.shape)
    return np.where(where[..., None], garbage, array).astype(array.dtype)


def test_a_masked_value_does_not_show(isa):
    query, key, value = (np.float32(x)[:, None] for x in ([1], [0, 1], [1, NAN]))
    function = functools.partial(tw.attention, mask=np.array([True, False]))
    assert function(query, key, value) == reference(function, query, key, value) == 1


HIDING = {
    "false": lambda sees: {"mask": sees},
    "-inf": lambda sees: {"mask": np.where(sees, 0, -INF).astype(np.float32)},
    "select": lambda sees: {"score": lambda scores: tw.select(sees, scores, -INF)},
    "added in score": lambda sees: {"score": lambda scores: (scores + np.where(sees, 0, -INF).astype("f4")) * 1},
}


@pytest.mark.parametrize(
    "dtype, queries, keys, size, hiding",
    [
        ("f32", 1, 300, 32, "false"),
        ("bf16", 2, 259, 19, "-inf"),
        ("f32", 37, 530, 19, "added in score"),
        ("bf16", 37, 71, 32, "select"),
        ("f16", 9, 40, 8, "false"),
        ("f64", 9, 40, 8, "-inf"),
    ],
)
def test_garbage_in_the_padding_changes_nothing(isa, dtype, queries, keys, size, hiding):
    query, key, value = operands(2, 2, 1, queries, keys, size, dtype=dtype)
    diff = normal(*query.shape, dtype=dtype, seed=3)
    is_key = (np.arange(keys) < np.array([keys - 3, keys // 2])[:, None, None]) & (np.arange(keys) % 7 != 2)
    is_query = np.arange(queries) % 5 != 1
    sees = is_key[:, :, None] & is_query[:, None]
    function = with_gradients(functools.partial(tw.attention, **HIDING[hiding](sees)))
    program = tw.compile(function, diff, query, key, value)
    arrays = spoiled(diff, ~is_query), spoiled(query, ~is_query), spoiled(key, ~is_key), spoiled(value, ~is_key)
    got, expected = program(*arrays), formula(query, key, value, diff, sees)
    assert_like(got, expected, query.dtype)
    assert_like(reference(function, *arrays), expected, query.dtype)
    if isa not in ("cuda", "interpreter"):
        for pair in zip(got, program(diff, query, key, value), strict=True):
            assert_same(*pair)


@pytest.mark.parametrize(
    "dtype, queries, keys, cap", [("f32", 2, 270, None), ("f32", 40, 45, 2), ("bf16", 70, 75, None)]
)
def test_what_is_not_finite_reaches_what_reads_it_and_no_more(isa, dtype, queries, keys, cap):
    """Each batch has a few in one operand, and the mask's gradient is made too."""
    arrays = [*operands(12, 2, 1, queries, keys, 5, dtype=dtype), normal(12, 2, queries, 5, dtype=dtype, seed=3)]
    for batch in range(12):
        tokens, garbage = arrays[batch % 4][batch, 0], [(NAN, 1), (INF, INF), (INF, -INF)][batch // 4]
        tokens[-1, 1], tokens[max(len(tokens) - 9, 0), 1] = garbage
    mask = normal(12, 2, queries, keys, seed=4)
    mask[mask < -0.5] = -INF
    expected = formula(*arrays, (mask > -INF) & np.tri(queries, keys, keys - queries, bool), mask, cap)

    def attend(query, key, value, mask):
        return tw.attention(query, key, value, mask=mask, causal="bottom_right", score=cap and capped)

    inputs = arrays[3], *arrays[:3], mask
    for function in with_gradients(attend), lambda *inputs: with_gradients(attend)(*inputs)[:4]:
        assert_like(tw.compile(function, *inputs)(*inputs), expected, arrays[0].dtype)
    assert_like(reference(with_gradients(attend), *inputs), expected, arrays[0].dtype)


@pytest.mark.parametrize("queries, dtype", [(1, "s8"), (20, "f8_e5m2")])
def test_a_quantized_cache_with_garbage_for_scales(isa, queries, dtype):
    query, *cache = operands(queries=queries, keys=300)
    cache, sees = [tw.quantize(x, dtype, group=(1, 1, 1, -1)) for x in cache], np.arange(300) % 9 < 7
    expected = formula(query, *map(tw.dequantize, cache), query, sees)
    for part in cache:
        part.scale[:, :, ~sees] = NAN
    assert_like([tw.attention(query, *cache, mask=sees)], expected)


def test_threads_change_no_bit_of_what_is_not_finite_either():
    query, key, value = operands(1, 1, 1, 300, 700, 32)
    diff = query.copy()
    value[0, 0, 600, :3], key[0, 0, 690, 5], diff[0, 0, 20, 7] = (NAN, INF, -INF), -INF, INF
    function = with_gradients(functools.partial(tw.attention, causal="bottom_right"))
    program, outcomes = tw.compile(function, diff, query, key, value), []
    for count in 1, 2, 5:
        with threads(count):
            outcomes.append([array.tobytes() for array in program(diff, query, key, value)])
    assert outcomes[0] == outcomes[1] == outcomes[2]


def test_a_spelled_out_mask_whose_sum_wraps_is_no_diagonal():
    def attend(query, key, value):
        scores = query @ key.T
        seen = tw.iota(scores.shape, 0) + (2**31 - 2) >= tw.iota(scores.shape, 1)
        return tw.softmax(tw.select(seen, scores, -np.inf), inf_as_zero=True) @ value

    ones = [np.ones((4, 1), np.float32) for _ in range(3)]
    assert tw.compile(attend, *ones)(*ones).ravel().tolist() == [1, 1, 0, 0]


def test_spelled_out_attention_hides_values_too():
    query, key, value = operands(shared=4)
    sees = np.arange(70) % 3 > 0

    def spelled(query, key, value):
        return tw.softmax(tw.select(sees, query @ key.transpose(0, 1, 3, 2) / 4, -INF)) @ value

    arrays = query, query, spoiled(key, ~sees), spoiled(value, ~sees)
    assert_like(tw.compile(with_gradients(spelled), *arrays)(*arrays), formula(query, key, value, query, sees))


def by_vjp(diff, *arrays, **keywords):
    return with_gradients(functools.partial(tw.attention, **keywords))(diff, *arrays)


def from_saved(diff, *arrays, **keywords):
    dst, stats = tw.attention(*arrays, return_stats=True, **keywords)
    return dst, *tw.backward.attention(diff, *arrays, dst=dst, stats=stats, **keywords)[:3]


def compiled(diff, *arrays, **keywords):
    return tw.compile(functools.partial(by_vjp, **keywords), diff, *arrays)(diff, *arrays)


def by_reference(diff, *arrays, **keywords):
    return reference(functools.partial(from_saved, **keywords), diff, *arrays)


@pytest.mark.parametrize("way", [by_vjp, from_saved, compiled, by_reference])
def test_a_finite_mask_on_every_key_shares_out_the_gradient(way):
    one, key, value = (np.float32(x)[:, None] for x in ([1], [0, 0], [1, 3]))
    assert way(one, one, key, value, mask=np.float32([-1e9, -1e9]))[3].tolist() == [[0.5], [0.5]]
    assert way(one, one, key + 1e9, value)[3].tolist() == [[0.5], [0.5]]


@pytest.mark.parametrize("dtype, queries, keys", [("f32", 1, 300), ("f32", 70, 530), ("bf16", 40, 70), ("f64", 9, 9)])
def test_gradients_under_a_large_finite_mask(isa, dtype, queries, keys):
    """A row that has only such keys is their mean, since the mask swallows their products."""
    query, key, value = operands(3, 2, 1, queries, keys, dtype=dtype)
    diff, real = normal(*query.shape, dtype=dtype, seed=3), np.float64 if dtype == "f64" else np.float32
    fills = np.array([-1e9 if real is np.float32 else -1e20, -1e30, np.finfo(real).min], real)[:, None, None, None]
    is_padding = (np.arange(2 * queries).reshape(2, -1, 1) % 11 == 1) | (np.arange(keys) % 4 == 3)
    mask = np.where(is_padding, fills, 0)
    sees = np.tri(queries, keys, keys - queries, bool)
    expected = formula(query, key, value, diff, sees, mask.astype(float) * (1 if real is np.float64 else 1e20))
    assert_like(from_saved(diff, query, key, value, mask=mask, causal="bottom_right"), expected, query.dtype)


def test_statistics_may_cover_more_keys_than_a_call_has():
    """As when the keys lie on several machines."""
    query, key, value = operands(keys=40)
    dst, stats = tw.attention(query, key, value, mask=np.float32([-300]), return_stats=True)
    half = key[:, :, :20], value[:, :, :20]
    gradients = tw.backward.attention(query, query, *half, mask=np.float32([-300]), dst=dst, stats=stats)
    expected = formula(query, key, value, query, True)
    for ours, right in zip(gradients[1:3], expected[2:4], strict=True):
        np.testing.assert_allclose(ours, right[:, :, :20], atol=1e-4)


@pytest.mark.parametrize("run", [lambda function, *arrays: function(*arrays), reference])
def test_the_gradient_of_a_scale_of_zero(run):
    """The second query sees nothing."""
    query, key, value, diff = (np.float32(x)[:, None] for x in ([1, NAN], [0, 1], [1, 3], [1, 1]))

    def attend(scale):
        return tw.attention(query, key, value, mask=np.array([[True], [False]]), scale=scale)

    assert run(with_gradients(attend), diff, np.zeros((), np.float32))[1] == 0.5


@pytest.mark.further
def test_torch_trains_under_a_large_finite_mask(torch):
    """The oracle is spelled out, since torch's own kernel loses the logarithm."""
    from tilewright.torch import backend, record

    mask = torch.zeros(7, 70)
    mask[:, 50:] = mask[2] = torch.finfo(torch.float32).min
    mask[4] = -1e9
    leaves = [torch.tensor(array, requires_grad=True) for array in operands(shared=4)]
    with record() as report:
        result = torch.compile(torch.nn.functional.scaled_dot_product_attention, backend=backend)(*leaves, mask)
        got = torch.autograd.grad(result, leaves, leaves[0])
    expected = torch.softmax(leaves[0] @ leaves[1].mT / 4 + mask, -1) @ leaves[2]
    torch.testing.assert_close(got, torch.autograd.grad(expected, leaves, leaves[0]))
    assert any(kernel.name == "attentionbackward" for program in report.programs for kernel in program.kernels)

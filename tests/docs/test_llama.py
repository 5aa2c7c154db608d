"""examples/llama.py, on a small model with seeded weights, against the same model in NumPy."""

import functools
import itertools
import re

import llama
import numpy as np
import pytest

import tilewright as tw
from tests.support import no_new_code

SETTINGS = {
    "model_type": "llama",
    "vocab_size": 64,
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500,
}
CONFIG, CONTEXT = llama.Config.read(SETTINGS), 300
TOKENS = np.random.default_rng(0).integers(0, 64, CONTEXT).tolist()


@functools.cache
def tensors():
    shapes = {"model.embed_tokens": (64, 64), "model.norm": (64,), "lm_head": (64, 64)}
    for layer in "model.layers.0", "model.layers.1":
        shapes |= {f"{layer}.{name}_layernorm": (64,) for name in ("input", "post_attention")}
        shapes |= {f"{layer}.self_attn.{name}_proj": (32 if name in "kv" else 64, 64) for name in "qkvo"}
        shapes |= {f"{layer}.mlp.{name}_proj": (64, 64) for name in ("gate", "up", "down")}
    rng = np.random.default_rng(1)
    return {f"{name}.weight": rng.normal(len(s) == 1, 1 / 8, s).astype(np.float32) for name, s in shapes.items()}


def in_numpy(tokens, weights):
    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def heads(x):
        return x.reshape(len(tokens), -1, 16).swapaxes(0, 1)

    def rotated(x):
        turned = (x[..., :8] + 1j * x[..., 8:]) * np.exp(1j * np.outer(range(len(tokens)), 500 ** -(np.arange(8) / 8)))
        return np.concatenate([turned.real, turned.imag], -1)

    x = weights["model.embed_tokens.weight"][tokens].astype(float)
    for layer in "model.layers.0", "model.layers.1":
        q, k, v = (heads(linear(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn.{n}_proj")) for n in "qkv")
        chances = np.tril(np.exp(rotated(q) @ rotated(k).repeat(2, 0).swapaxes(1, 2) / 4))
        mixed = chances / chances.sum(-1, keepdims=True) @ v.repeat(2, 0)
        x = x + linear(mixed.swapaxes(0, 1).reshape(x.shape), f"{layer}.self_attn.o_proj")
        gate, up = (
            linear(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp.{n}_proj") for n in ("gate", "up")
        )
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "lm_head")


@functools.cache
def compiled(precision):
    return llama.Decoder(llama.Llama(CONFIG, tensors(), precision, CONTEXT).compile())


@pytest.fixture
def decoder():
    compiled(llama.PRECISIONS["f32"]).tokens.clear()
    return compiled(llama.PRECISIONS["f32"])


def in_pieces(decoder):
    cuts = [0, 7, 8, 9, 70, *range(270, CONTEXT + 1)]
    return np.concatenate([decoder.feed(TOKENS[start:stop]) for start, stop in itertools.pairwise(cuts)])


def test_logits_are_the_same_however_the_tokens_come(decoder):
    np.testing.assert_allclose(in_pieces(decoder), in_numpy(TOKENS, tensors()), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "activations", ["s8", pytest.param("bf16", marks=pytest.mark.further)]
)  # each takes seconds to compile
def test_narrow_types_lose_only_what_their_rounding_does(activations):
    def rounded(name, matrix):
        dtype = "s8" if "v_proj" in name or "head" in name else "u4"
        return tw.dequantize(llama.converted(matrix, dtype)) if "proj" in name or "head" in name else matrix

    expected = in_numpy(TOKENS, {name: rounded(name, tensor) for name, tensor in tensors().items()})
    error = in_pieces(compiled(llama.PRECISIONS["int4"]._replace(activations=activations))) - expected
    assert error.std() < 0.03 * expected.std()  # a dozen roundings in a row, each of about 1/200


def test_nothing_compiles_after_the_first_token(decoder):
    tokens = decoder.generate(TOKENS[:5], llama.greedy)
    next(tokens)
    with no_new_code():
        assert len([*itertools.islice(tokens, 280)]) == 280
        for count in 1, 2, 3, 4, 5, 6, 7, 60, 290:
            next(decoder.generate(TOKENS[-count:], llama.greedy))


def test_a_prompt_reuses_what_the_cache_holds(decoder, monkeypatch):
    next(decoder.generate(TOKENS[:280], llama.greedy))
    prompt, fed, feed = TOKENS[:40] + TOKENS[101:111], [], decoder.feed
    monkeypatch.setattr(decoder, "feed", lambda tokens, skipped=0: fed.append(len(tokens)) or feed(tokens, skipped))
    reply = [*itertools.islice(decoder.generate(prompt, llama.greedy), 4)]
    assert reply == in_numpy(prompt + reply[:-1], tensors())[-4:].argmax(-1).tolist()
    assert next(decoder.generate(prompt, llama.greedy)) == reply[0]
    assert fed == [10, 1, 1, 1, 1]


def test_a_full_context_is_an_error_that_leaves_the_cache_usable(decoder):
    with pytest.raises(llama.ContextFull, match="room for 300 tokens, and 301 are needed"):
        next(decoder.generate([*TOKENS, 0], llama.greedy))
    reply = []
    with pytest.raises(llama.ContextFull):
        reply.extend(decoder.generate(TOKENS[:-2], llama.greedy))
    assert len(reply) == 3
    assert next(decoder.generate(TOKENS[:-2], llama.greedy)) == reply[0]


def test_sampling_draws_from_the_likeliest_tokens_in_proportion():
    logits = 2 * np.log(np.float32([0.05, 0.5, 0.15, 0.3]))
    sample, again = (llama.sampler(temperature=2, top_p=0.9, seed=3) for _ in range(2))
    draws = [sample(logits) for _ in range(2000)]
    np.testing.assert_allclose(np.bincount(draws) / 2000, np.array([0, 0.5, 0.15, 0.3]) / 0.95, atol=0.04)
    assert 0 not in draws
    assert draws[:20] == [again(logits) for _ in range(20)]
    assert {llama.sampler(temperature, top_p)(logits) for temperature, top_p in [(0, 1), (1e-30, 1), (9, 0.01)]} == {1}


@pytest.mark.parametrize(
    "change, message",
    [
        ({"model_type": "gpt2"}, "expected model_type 'llama', got 'gpt2'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "expected rope_type 'default', got 'llama3'"),
        ({"attention_bias": True}, "expected attention_bias False"),
        ({"hidden_size": "64"}, "a positive integer for hidden_size, got '64'"),
        ({"num_hidden_layers": 10**9}, "expected a tensor model.layers.2.input_layernorm.weight"),
        ({"vocab_size": 65}, "floats of shape (65, 64), got float32 of shape (64, 64)"),
    ],
)
def test_another_model_is_refused_by_name(change, message):
    with pytest.raises(llama.ModelError, match=re.escape(message)):
        llama.Llama(llama.Config.read(SETTINGS | change), tensors(), llama.PRECISIONS["f32"], 8)

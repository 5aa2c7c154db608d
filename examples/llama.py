"""A language model of the Llama architecture as one compiled Program. `chat.py` talks to it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import tilewright as tw

Tensor = Any  # an array, or the traced value that stands for one inside tw.compile
Choose = Callable[[np.ndarray], int]  # from logits to the next token

CHUNK = 256  # tokens of a prompt that run at once
GROUP = 32  # neighbours that share a scale, among 4-bit weights and among int8 activations


class ModelError(Exception):
    """The files do not hold a model that this module can run."""


class ContextFull(Exception):
    """The cache has no room for more tokens."""


class Precision(NamedTuple):
    """The residual stream and every sum are in f32 whatever these say."""

    matrices: str
    delicate: str  # the head, and the matrices that make the values, where 4 bits would cost the most
    cache: str
    activations: str  # what enters a matrix


PRECISIONS = {
    "f32": Precision("f32", "f32", "f32", "f32"),
    "bf16": Precision("bf16", "bf16", "bf16", "bf16"),
    "int8": Precision("s8", "s8", "bf16", "bf16"),
    "int4": Precision("u4", "s8", "bf16", "bf16"),
}


@dataclass(frozen=True)
class Config:
    vocabulary: int
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    positions: int
    eps: float = 1e-6
    theta: float = 10_000.0
    is_tied: bool = False  # whether the head is the embedding

    @staticmethod
    def read(settings: Mapping[str, Any]) -> "Config":
        """From a `config.json`."""
        rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
        if not isinstance(rope, dict):
            raise ModelError(f"expected the rotary embedding's parameters by name, got {rope!r}")
        for name, expected, got in (
            ("model_type", "llama", settings.get("model_type")),
            ("hidden_act", "silu", settings.get("hidden_act", "silu")),
            ("attention_bias", False, settings.get("attention_bias", False)),
            ("mlp_bias", False, settings.get("mlp_bias", False)),
            ("rope_type", "default", rope.get("rope_type", rope.get("type", "default"))),
        ):
            if got != expected:
                raise ModelError(f"not the plain Llama architecture: expected {name} {expected!r}, got {got!r}")

        def number(name: str, default: float | None = None, kind: Any = int) -> Any:
            value = default if settings.get(name) is None else settings[name]
            if not isinstance(value, kind) or not 0 < value < 2**31:
                raise ModelError(
                    f"expected a positive {'integer' if kind is int else 'number'} for {name}, got {value!r}"
                )
            return value

        width, heads = number("hidden_size"), number("num_attention_heads")
        return Config(
            vocabulary=number("vocab_size"),
            layers=number("num_hidden_layers"),
            width=width,
            inner=number("intermediate_size"),
            heads=heads,
            kv_heads=number("num_key_value_heads", heads),
            head_size=number("head_dim", width // heads),
            positions=number("max_position_embeddings", 2048),
            eps=number("rms_norm_eps", Config.eps, int | float),
            theta=number("rope_theta", rope.get("rope_theta", Config.theta), int | float),
            is_tied=bool(settings.get("tie_word_embeddings")),
        )


class Layer(NamedTuple):
    attention_norm: Tensor
    query_key: Tensor
    value: Tensor
    output: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor


class Llama:
    """`tensors` have the names and shapes that `transformers` saves. The cache has room for `context` tokens."""

    def __init__(self, config: Config, tensors: Mapping[str, np.ndarray], precision: Precision, context: int) -> None:
        self.config, self.precision, self.context = config, precision, context
        self._load(tensors)
        frequencies = config.theta ** -(np.arange(0, config.head_size, 2) / config.head_size)
        angles = np.arange(context).reshape(-1, 1, 1) * frequencies * [[-1], [1]]  # for each position and half
        self.turns = np.array([np.cos(angles), np.sin(angles)], np.float32)
        shape = config.layers, 2, 1, config.kv_heads, context, config.head_size
        self.cache = tw.Desc(shape, precision.cache)

    def compile(self, engine: str = "cpu") -> tw.Program:
        return tw.compile(self.logits, tw.Desc(("tokens",), "s64"), 0, 0, self.cache, engine=engine)

    def logits(self, tokens: Tensor, position: Tensor, skipped: Tensor, cache: Tensor) -> Tensor:
        """For what follows each of `tokens[skipped:]`. The cache holds `position` tokens, and gains these."""
        x = tw.gather(self.embedding, tokens, dtype="f32")
        turns = tw.reorder(self.turns)[:, position : position + tokens.shape[0]]  # NumPy takes no run-time bounds
        for number, layer in enumerate(self.layers):
            x = x + self.attend(layer, self.norm(x, layer.attention_norm), position, turns, cache[number])
            x = x + self.mlp(layer, self.norm(x, layer.mlp_norm))
        return linear(self.norm(x[skipped:], self.last_norm), self.head)

    def attend(self, layer: Layer, x: Tensor, position: Tensor, turns: Tensor, cache: Tensor) -> Tensor:
        count, heads, size = x.shape[0], self.config.heads, self.config.head_size
        query_key, value = (
            linear(x, weights).reshape(1, count, weights.shape[1] // size, size).transpose(0, 2, 1, 3)
            for weights in (layer.query_key, layer.value)
        )
        query, key = self.rotate(query_key[:, :heads], turns), self.rotate(query_key[:, heads:], turns)
        keys, values, end = cache[0], cache[1], position + count
        keys[:, :, position:end] = key
        values[:, :, position:end] = value
        mixed = tw.attention(query, keys[:, :, :end], values[:, :, :end], causal="bottom_right")
        return linear(self.narrow(mixed.transpose(0, 2, 1, 3).reshape(count, heads * size)), layer.output)

    def rotate(self, x: Tensor, turns: Tensor) -> Tensor:
        """The two halves of a head are the two coordinates of points, which turn by their token's position."""
        halves, cos, sin = x.reshape(*x.shape[:-1], 2, x.shape[-1] // 2), turns[0], turns[1]
        return tw.reorder(halves * cos + halves[..., ::-1, :] * sin, dtype=self.precision.cache).reshape(x.shape)

    def mlp(self, layer: Layer, x: Tensor) -> Tensor:
        both, inner = linear(x, layer.gate_up), self.config.inner
        return linear(self.narrow(tw.silu(both[:, :inner]) * both[:, inner:]), layer.down)

    def norm(self, x: Tensor, scale: Tensor) -> Tensor:
        return self.narrow(tw.rms_norm(x, scale, eps=self.config.eps))

    def narrow(self, x: Tensor) -> Tensor:
        """As a matrix takes it. A few channels dwarf the rest, so int8 needs a scale for each group."""
        dtype = self.precision.activations
        return tw.quantize(x, dtype, group=(1, GROUP)) if dtype == "s8" else tw.reorder(x, dtype=dtype)

    def _load(self, tensors: Mapping[str, np.ndarray]) -> None:
        config = self.config
        width, inner = config.width, config.inner
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size

        def tensor(name: str, *shape: int) -> np.ndarray:
            found = tensors.get(f"{name}.weight")
            if found is None or found.shape != shape or "float" not in found.dtype.name:
                got = "none" if found is None else f"{found.dtype} of shape {found.shape}"
                raise ModelError(f"expected a tensor {name}.weight, floats of shape {shape}, got {got}")
            return found

        def layer(name: str) -> Layer:
            def matrix(part: str, inputs: int, dtype: str = self.precision.matrices, **outputs: int) -> Tensor:
                """Matrices that read the same values lie side by side."""
                rows = [tensor(f"{name}.{part}.{key}_proj", count, inputs) for key, count in outputs.items()]
                return converted(np.concatenate(rows), dtype).T

            return Layer(
                attention_norm=tensor(f"{name}.input_layernorm", width),
                query_key=matrix("self_attn", width, q=queries, k=keys),
                value=matrix("self_attn", width, self.precision.delicate, v=keys),
                output=matrix("self_attn", queries, o=width),
                mlp_norm=tensor(f"{name}.post_attention_layernorm", width),
                gate_up=matrix("mlp", width, gate=inner, up=inner),
                down=matrix("mlp", inner, down=width),
            )

        self.embedding = tensor("model.embed_tokens", config.vocabulary, width)
        self.layers = [layer(f"model.layers.{number}") for number in range(config.layers)]
        self.last_norm = tensor("model.norm", width)
        head = self.embedding if config.is_tied else tensor("lm_head", config.vocabulary, width)
        self.head = converted(head, self.precision.delicate).T


def linear(x: Tensor, weights: Tensor) -> Tensor:
    return tw.matmul(x, weights, dtype="f32")


def converted(matrix: np.ndarray, dtype: str) -> Tensor:
    """Each row of `matrix` makes one output."""
    if dtype == "s8":
        return tw.quantize(matrix, dtype, group=(1, -1))
    if dtype == "u4":
        return tw.quantize(matrix, dtype, group=(1, GROUP), symmetric=False, scale_dtype="f16")
    return tw.reorder(matrix, dtype=dtype)


class Decoder:
    """A compiled model with its cache."""

    def __init__(self, program: tw.Program, engine: str = "cpu") -> None:
        self.program, self.engine, cache = program, engine, program.inputs[-1]
        self.cache, self.context = self._placed(tw.Memory(cache)), cache.shape[-2]
        self.tokens: list[int] = []  # those in the cache

    def feed(self, tokens: Sequence[int], skipped: int = 0) -> np.ndarray:
        """Adds `tokens` to the cache, and returns the logits after each but the first `skipped`."""
        self._require_room(len(self.tokens) + len(tokens))
        logits = self.program(self._placed(np.array(tokens, np.int64)), len(self.tokens), skipped, self.cache)
        self.tokens += tokens
        return logits if self.engine == "cpu" else np.asarray(tw.reorder(logits, engine="cpu"))

    def rewind(self, count: int) -> None:
        """Forgets all but the first `count` tokens."""
        del self.tokens[count:]

    def generate(self, prompt: Sequence[int], choose: Choose) -> Iterator[int]:
        """Yields tokens until the context is full. As much of `prompt` as the cache holds is not run again."""
        self._require_room(len(prompt))
        matches = [old == new for old, new in zip(self.tokens, prompt[:-1])]
        self.rewind([*matches, False].index(False))
        for start in range(len(self.tokens), len(prompt), CHUNK):
            chunk = prompt[start : start + CHUNK]
            logits = self.feed(chunk, skipped=len(chunk) - 1)
        while True:
            yield (token := choose(logits[0]))
            logits = self.feed([token])

    def _placed(self, array: Tensor) -> Tensor:
        return array if self.engine == "cpu" else tw.reorder(array, engine=self.engine)

    def _require_room(self, count: int) -> None:
        if count > self.context:
            raise ContextFull(f"the context is full: it has room for {self.context} tokens, and {count} are needed")


def greedy(logits: np.ndarray) -> int:
    return int(logits.argmax())


def sampler(temperature: float, top_p: float, seed: int | None = None) -> Choose:
    """Draws from the fewest tokens whose probabilities add up to `top_p`."""
    rng = np.random.default_rng(seed)

    def sample(logits: np.ndarray) -> int:
        chances = tw.softmax((logits - logits.max()) / np.float32(max(temperature, 1e-6)))
        likely = np.flatnonzero(chances >= (1 - top_p) / len(chances))  # the others add up to less than 1 - top_p
        ranked = likely[np.argsort(-chances[likely], kind="stable")]
        running = np.cumsum(chances[ranked], dtype=np.float64)
        running = running[: np.searchsorted(running, top_p) + 1]
        return int(ranked[np.searchsorted(running, rng.random() * running[-1])])

    return sample if temperature else greedy

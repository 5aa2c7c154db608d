"""The chat example's model: its race against transformers and llama.cpp, and its perplexity and llama.cpp's."""

import functools
import importlib.metadata
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from benchmarks.backends import gguf_file, llama_cpp
from benchmarks.harness import peers
from benchmarks.harness.results import Figure, Group, Race
from benchmarks.harness.timing import Side, burst, check, race, settle
from tilewright.core.tree import leaves

sys.path.append(str(peers.ROOT / "examples"))  # they import each other as scripts do

import chat
import llama

PRECISIONS = llama.PRECISIONS | {
    f"{name} with int8 activations": llama.PRECISIONS[name]._replace(activations="s8") for name in ("int8", "int4")
}
# What llama.cpp races with. It too quantizes activations to int8, in groups of 32.
GGUF_KINDS = {"int8 with int8 activations": "Q8_0", "int4 with int8 activations": "Q4_0"}
WINDOW = 512  # tokens of the text that are scored together
PROMPT, REPLY = 128, 40  # tokens. A reply has more positions than a Program remembers, so each is bound anew.
# The sides differ by their rounding, and by what low-precision weights lose. A wrong model is off by about 1.
TOLERANCE = {"f32": 0.1, "bf16": 0.1, "s8": 0.15, "u4": 0.4}

Decoder = Any  # the example's, or another library's with the same `feed` and `rewind`
Limit = Callable[[int, int, str], float]  # the least time for so many operations and bytes, in a type of arithmetic


@functools.cache
def checkpoint() -> chat.Checkpoint:
    return chat.Checkpoint()


@functools.cache
def _compiled(name: str) -> tuple[llama.Decoder, int, int, int]:
    """The decoder; the weights in its layers' matrices and in its head; and the bytes of both."""
    model = checkpoint().model(PRECISIONS[name], WINDOW)
    matrices = [matrix for layer in model.layers for matrix in layer if len(matrix.shape) == 2]
    nbytes = sum(getattr(part, "desc", part).nbytes for part in leaves([*matrices, model.head]).values())
    return (
        llama.Decoder(model.compile()),
        sum(math.prod(matrix.shape) for matrix in matrices),
        math.prod(model.head.shape),
        nbytes,
    )


@functools.cache
def text() -> list[int]:
    """The tokens of the descriptions of data sets in scikit-learn: their lines of prose, in paragraphs."""
    files = importlib.metadata.files("scikit-learn") or ()
    pages = sorted(file for file in files if file.match("sklearn/datasets/descr/*.rst"))
    paragraphs = (part for page in pages for part in page.read_text("utf-8").split("\n\n"))
    prose = [" ".join(part.split()) for part in paragraphs if part[:1].isalpha() and part.count(" ") > 20]
    return checkpoint().tokenizer.encode("\n\n".join(prose), add_special_tokens=False).ids


def perplexities(wants: Callable[[str], bool], threads: int) -> Iterator[Figure]:
    for name in filter(wants, PRECISIONS):
        yield Figure(f"SmolLM2's perplexity in {name}", _perplexity(_compiled(name)[0], text()), "")
        if kind := GGUF_KINDS.get(name):
            settings = llama_cpp.Settings(gguf_file.quantized(checkpoint(), kind), WINDOW, threads)
            yield Figure(
                f"SmolLM2's perplexity in llama.cpp's {kind}", _in_llama_cpp(settings, _perplexity, text()), ""
            )


def _perplexity(decoder: Decoder, tokens: Sequence[int]) -> float:
    surprises = []
    for start in range(0, len(tokens) - 1, WINDOW):
        *given, _ = window = tokens[start : start + WINDOW + 1]
        decoder.rewind(0)
        logits = decoder.feed(given)
        logits -= logits.max(1, keepdims=True)
        surprises += [*np.log(np.exp(logits).sum(1)) - logits[range(len(given)), window[1:]]]
    return math.exp(np.mean(surprises, dtype=np.float64))


def _greedily(decoder: Decoder, known: int, chunks: Sequence[Sequence[int]]) -> np.ndarray:
    decoder.rewind(known)
    for chunk in chunks:
        llama.greedy(logits := decoder.feed(chunk, len(chunk) - 1)[0])
    return logits


def _in_llama_cpp(settings: llama_cpp.Settings, function: Callable[..., Any], *arguments: object) -> Any:
    return llama_cpp.apart(llama_cpp.with_decoder, settings, function, *arguments)


class Transformers:
    """Bare calls of the model, which are quicker than `generate`."""

    def __init__(self, dtype: str, threads: int) -> None:
        import torch  # slow to import
        import transformers

        torch.set_num_threads(threads)
        self.torch, self.model = torch, transformers.AutoModelForCausalLM.from_pretrained(chat.MODEL, dtype=dtype)
        self.cache = transformers.DynamicCache(config=self.model.config)

    def rewind(self, count: int) -> None:
        if extra := self.cache.get_seq_length() - count:
            self.cache.crop(-extra)

    def feed(self, tokens: Sequence[int], skipped: int) -> np.ndarray:
        with self.torch.inference_mode():
            result = self.model(self.torch.tensor([tokens]), cache=self.cache, logits_to_keep=len(tokens) - skipped)
        return result.logits[0].float().numpy()


@dataclass(frozen=True)
class Stage:
    """After `known` tokens, `steps` calls with `count` more in each. Only the last token's logits are computed."""

    name: str
    title: str
    known: int
    steps: int
    count: int

    def races(self, names: Sequence[str], threads: int, rounds: int, has_bf16: bool, limit: Limit) -> Iterator[Race]:
        """One race of all the sides, so that each peer runs once. The times are those of a step."""
        ours = {name: self._side(name, functools.partial(_greedily, _compiled(name)[0])) for name in names}
        # A single row waits for memory, so there bf16 may be the faster even where it is emulated.
        dtypes = ["float32"] + ["bfloat16"] * (has_bf16 or self.count == 1)
        plain = _fastest([self._side(t, functools.partial(_greedily, Transformers(t, threads))) for t in dtypes])
        gguf = {name: _fastest([*self._llama_cpp(GGUF_KINDS[name], threads)]) for name in names if name in GGUF_KINDS}
        for name, side in (*ours.items(), *gguf.items()):
            check([side, plain], TOLERANCE[PRECISIONS[name].matrices])
        sides = [*ours.values(), *gguf.values(), plain]
        if gguf:
            sides = [replace(side, prepare=functools.partial(llama_cpp.apart, settle)) for side in sides]
        times = {
            side.name: time / self.steps for side, time in zip(sides, race(sides, max(TOLERANCE.values()), rounds))
        }
        for peer, rivals in ("transformers", dict.fromkeys(names, plain)), ("llama.cpp", gguf):
            group = Group(f"SmolLM2, {self.title}", threads, peer)
            for name, rival in rivals.items():
                _, in_layers, in_head, nbytes = _compiled(name)
                flops = 2 * (self.count * in_layers + in_head)
                least = limit(flops, nbytes, PRECISIONS[name].activations.replace("s8", "int8"))
                yield Race(group, f"{name} {self.name}", times[name], times[rival.name], rival.name, flops, least)

    def _side(self, name: str, run: Callable[[int, list[list[int]]], np.ndarray]) -> Side:
        def call() -> None:
            latest[:] = [run(self.known, chunks)]

        ends, latest = range(self.known, self.known + self.steps * self.count + 1, self.count), []
        chunks = [text()[start:end] for start, end in itertools.pairwise(ends)]
        if self.known:
            run(0, [text()[: self.known]])
        return Side(name, call, lambda: latest[0])

    def _llama_cpp(self, kind: str, threads: int) -> Iterator[Side]:
        """With and without flash attention, and the BLAS that it takes for many rows."""
        file = gguf_file.quantized(checkpoint(), kind)
        overhead = burst(functools.partial(llama_cpp.apart, np.zeros, checkpoint().config.vocabulary, "f"))
        for flash_attention, blas in itertools.product((True, False), {False, self.count > 1}):
            settings = llama_cpp.Settings(file, WINDOW, threads, flash_attention, blas)
            yield replace(
                self._side(str(settings), functools.partial(_in_llama_cpp, settings, _greedily)), overhead=overhead
            )


STAGES = (
    Stage("reply", "a token of a reply", PROMPT, REPLY, 1),
    Stage("prompt", f"a prompt of {PROMPT} tokens", 0, 1, PROMPT),
)


def _fastest(sides: Sequence[Side]) -> Side:
    return min(zip(race(sides, max(TOLERANCE.values()), 2), sides), key=lambda pair: pair[0])[1]

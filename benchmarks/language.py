"""The chat example's model: both sides of its race against transformers, and its perplexity."""

import functools
import importlib.metadata
import itertools
import math
import sys
from dataclasses import dataclass

import numpy as np

import tilewright as tw
from tilewright.core.tree import leaves

from . import peers
from .timing import Side, race

sys.path.append(str(peers.ROOT / "examples"))  # they import each other as scripts do

import chat
import llama

PRECISIONS = llama.PRECISIONS | {
    f"{name} with int8 activations": llama.PRECISIONS[name]._replace(activations="s8") for name in ("int8", "int4")
}
WINDOW = 512  # tokens of the text that are scored together
PROMPT, REPLY = 128, 40  # tokens. A reply has more positions than a Program remembers, so each is bound anew.
# The sides differ by their rounding, and by what narrow weights lose. A wrong model is off by about 1.
TOLERANCE = {"f32": 0.1, "bf16": 0.1, "s8": 0.15, "u4": 0.4}


@functools.cache
def checkpoint() -> chat.Checkpoint:
    return chat.Checkpoint()


@functools.lru_cache(1)
def model(name: str) -> llama.Llama:
    return checkpoint().model(PRECISIONS[name], WINDOW)


@functools.lru_cache(1)
def decoder(name: str) -> llama.Decoder:
    return llama.Decoder(model(name))


@functools.cache
def text() -> list[int]:
    """The tokens of the descriptions of data sets in scikit-learn: their lines of prose, in paragraphs."""
    files = importlib.metadata.files("scikit-learn") or ()
    pages = sorted(file for file in files if file.match("sklearn/datasets/descr/*.rst"))
    paragraphs = (part for page in pages for part in page.read_text("utf-8").split("\n\n"))
    prose = [" ".join(part.split()) for part in paragraphs if part[:1].isalpha() and part.count(" ") > 20]
    return checkpoint().tokenizer.encode("\n\n".join(prose), add_special_tokens=False).ids


def perplexity(name: str) -> float:
    surprises = []
    for start in range(0, len(text()) - 1, WINDOW):
        *given, _ = window = text()[start : start + WINDOW + 1]
        decoder(name).tokens.clear()
        surprises += [*-tw.log_softmax(decoder(name).feed(given))[range(len(given)), window[1:]]]
    return math.exp(np.mean(surprises, dtype=np.float64))


@functools.cache
def peer():
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(chat.MODEL, dtype="bfloat16").eval()


@dataclass(frozen=True)
class Stage:
    """After `known` tokens, `steps` calls with `count` more in each. Only the last token's logits are computed."""

    name: str
    title: str
    known: int
    steps: int
    count: int

    def race(self, name: str, threads: int, rounds: int) -> list[float]:
        """Each side's time for one step."""
        import torch

        torch.set_num_threads(threads)
        sides = self._ours(decoder(name)), self._theirs()
        return [time / self.steps for time in race(sides, TOLERANCE[PRECISIONS[name].matrices], rounds)]

    def work(self, name: str) -> tuple[int, int, str]:
        """A step's operations and bytes in the matrices, and the type of that arithmetic."""
        head = model(name).head
        matrices = [matrix for layer in model(name).layers for matrix in layer if len(matrix.shape) == 2]
        products = self.count * sum(math.prod(matrix.shape) for matrix in matrices) + math.prod(head.shape)
        nbytes = sum(getattr(part, "desc", part).nbytes for part in leaves([*matrices, head]).values())
        return 2 * products, nbytes, PRECISIONS[name].activations.replace("s8", "int8")

    def _chunks(self) -> list[list[int]]:
        ends = range(self.known, self.known + self.steps * self.count + 1, self.count)
        return [text()[start:end] for start, end in itertools.pairwise(ends)]

    def _ours(self, decoder: llama.Decoder) -> Side:
        def call() -> None:
            del decoder.tokens[self.known :]
            for chunk in chunks:
                latest[:] = decoder.feed(chunk, len(chunk) - 1)
                llama.greedy(latest[0])

        chunks, latest = self._chunks(), []
        decoder.tokens.clear()
        decoder.feed(text()[: self.known], self.known)
        return Side("tilewright", call, lambda: latest[0])

    def _theirs(self) -> Side:
        """A bare loop over the model, which is quicker than `generate`."""
        import torch
        import transformers

        @torch.inference_mode()
        def feed(tokens: list[int]) -> torch.Tensor:
            return peer()(torch.tensor([tokens]), cache=cache, logits_to_keep=1).logits[0, 0]

        def call() -> None:
            if extra := cache.get_seq_length() - self.known:
                cache.crop(-extra)
            for chunk in chunks:
                latest[:] = [feed(chunk)]
                latest[0].argmax()

        chunks, latest, cache = self._chunks(), [], transformers.DynamicCache(config=peer().config)
        if self.known:
            feed(text()[: self.known])
        return Side("transformers", call, lambda: latest[0].float().numpy())


STAGES = (
    Stage("reply", "a token of a reply", PROMPT, REPLY, 1),
    Stage("prompt", f"a prompt of {PROMPT} tokens", 0, 1, PROMPT),
)

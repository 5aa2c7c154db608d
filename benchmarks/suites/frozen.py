"""Frozen `torch.compile` against eager mode, on inputs of three shapes in turn.

Each side's peak memory comes from a process of its own. Ours then runs the race, since compiling again would be slow.
Our peak is cold if the kernel cache lacks something, so that LLVM is loaded. A second run gives the warm one.
"""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
import transformers

from benchmarks.harness import peers
from benchmarks.harness.flops import count_flops
from benchmarks.harness.memory import peak_bytes
from benchmarks.harness.results import Figure, Group, Race, Result
from benchmarks.harness.timing import Side, WrongResult, race

NEW_TOKENS = 16


def _tokens(count: int) -> torch.Tensor:
    return torch.randint(1000, 20000, (1, count))


def _prompt(count: int) -> dict:
    return {"input_ids": _tokens(count), "attention_mask": torch.ones(1, count, dtype=torch.int64)}


def _transcript(count: int) -> dict:
    return {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": _tokens(count), "use_cache": False}


def _recording(seconds: int) -> dict:
    return {"input_values": torch.randn(1, 16000 * seconds)}


def _image(side: int) -> dict:
    return {"pixel_values": torch.randn(1, 3, side, side)}


@dataclass(frozen=True)
class Model:
    repository: str
    kind: str
    inputs: Callable[[int], dict]
    sizes: tuple[int, int, int]
    unit: str

    def load(self) -> torch.nn.Module:
        return getattr(transformers, self.kind).from_pretrained(self.repository).eval()

    def each_input(self) -> list[dict]:
        torch.manual_seed(0)
        return [*map(self.inputs, self.sizes)]

    @torch.no_grad()
    def run(self, module: torch.nn.Module, inputs: dict) -> torch.Tensor:
        """A language model gives the logits of its last token, which depend on all those that it chose before."""
        if self.inputs is not _prompt:
            return module(**inputs)[0]
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "pad_token_id": 0}
        return module.generate(**inputs, **lengths, output_logits=True, return_dict_in_generate=True).logits[-1]

    def freeze(self, module: torch.nn.Module) -> None:
        """`generate` calls an encoder by itself."""
        has_encoder = self.inputs is _prompt and module.config.is_encoder_decoder
        for part in [module, module.get_encoder()] if has_encoder else [module]:
            part.compile(backend="tilewright", options={"freezing": True})


MODELS = {
    "DistilGPT2": Model("distilbert/distilgpt2", "AutoModelForCausalLM", _prompt, (12, 40, 100), "tokens"),
    "T5": Model("google-t5/t5-small", "AutoModelForSeq2SeqLM", _prompt, (12, 40, 100), "tokens"),
    "Whisper": Model("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", _transcript, (8, 24, 60), "tokens"),
    "wav2vec2": Model("facebook/wav2vec2-base-960h", "AutoModelForCTC", _recording, (2, 3, 5), "seconds"),
    "DINOv2": Model("facebook/dinov2-small", "AutoModel", _image, (224, 280, 336), "pixels"),
}


def results(wants: Callable[[str], bool], threads: int, rounds: int, peak_flops: float) -> Iterator[Result]:
    figures = []
    for name, model in MODELS.items():
        if wants(f"{name} shapes"):
            (eager, weights, flops), (ours, is_cold, *times) = (_in_process(name, threads, n) for n in (0, rounds))
            problem = f"{name}, {', '.join(map(str, model.sizes))} {model.unit}"
            group = Group("torch.compile, frozen, three shapes", threads, "eager torch")
            yield Race(group, problem, *times, "eager", int(flops), flops / peak_flops)
            title, cache = f"torch.compile: peak memory, {name}", "cold" if is_cold else "warm"
            figures += Figure(f"{title}, eager", eager / 1e9, "GB"), Figure(f"{title}, {cache}", ours / 1e9, "GB")
            figures.append(Figure(f"{title}, eager plus weights over {cache}", (eager + weights) / ours, "x"))
    yield from figures


def _in_process(name: str, threads: int, rounds: int) -> list[float]:
    command = sys.executable, "-m", __name__, name, str(threads), str(rounds)
    process = subprocess.run(command, cwd=peers.ROOT, capture_output=True, text=True)
    if process.returncode:
        raise (WrongResult if WrongResult.__name__ in process.stderr else RuntimeError)(process.stderr[-2000:])
    return json.loads(process.stdout.splitlines()[-1])


def _measure(model: Model, threads: int, rounds: int) -> list[float]:
    """With no rounds, eager mode's peak, weights and FLOPs. Else our peak, whether LLVM ran, and both sides' times."""

    def side(name: str, module: torch.nn.Module) -> Side:
        def call() -> list[torch.Tensor]:
            return [model.run(module, each) for each in inputs]

        return Side(name, call, lambda: np.concatenate([result.numpy().ravel() for result in call()]))

    torch.set_num_threads(threads)
    module, inputs = model.load(), model.each_input()
    if rounds:
        model.freeze(module)
    for each in inputs * 2:
        model.run(module, each)
    peak = peak_bytes()
    if not rounds:
        return [peak, sum(each.nbytes for each in module.parameters()), count_flops(side("eager", module).call)]
    times = race([side("tilewright", module), side("eager", model.load())], 1e-3, rounds)
    return [peak, "llvmlite.binding" in sys.modules, *times]


if __name__ == "__main__":
    print(json.dumps(_measure(MODELS[sys.argv[1]], *map(int, sys.argv[2:]))))

"""ONNX files through `tw.onnx.load`, against ONNX Runtime. Both sides are called by `run`."""

import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator

import numpy as np
from huggingface_hub import hf_hub_download

import tilewright as tw
from benchmarks.harness.results import Figure, Group, Race, Result
from benchmarks.harness.timing import Side, race
from benchmarks.suites import models
from benchmarks.suites.startup import numbers_from
from examples import classify

BATCH, TOKENS = 8, 128
MINILM_FLOPS = 2 * BATCH * TOKENS * 6 * (12 * 384**2 + 2 * TOKENS * 384)

# The clock starts before the import of onnx, which `tw.onnx` sets off.
START = """
import time
import numpy as np
import tilewright as tw
start = time.perf_counter()
model = tw.onnx.load({path!r})
model.run(None, {{each.name: np.ones((1, 128), np.int64) for each in model.get_inputs()}})
print(time.perf_counter() - start)
"""


def minilm(file: str = "model") -> str:
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx")


def _text(batch: int, tokens: int) -> dict[str, np.ndarray]:
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, tokens))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def races(wants: Callable[[str], bool], threads: int, rounds: int, peak_flops: float) -> Iterator[Result]:
    def raced(
        problem: str, source: bytes | str, feeds: dict, flops: int, tolerance: float = 1e-4, gain: int = 1
    ) -> Race:
        runners = {"tilewright": tw.onnx.load(source), "CPUExecutionProvider": models.best_session(source, threads)}
        calls = {name: lambda runner=runner: runner.run(None, feeds)[0] for name, runner in runners.items()}
        sides = [Side(name, call, call) for name, call in calls.items()]
        group = Group("From an ONNX file", threads, "ONNX Runtime")
        times = race(sides, tolerance, 3 * rounds)  # a burst holds few calls this long
        return Race(group, problem, *times, sides[1].name, flops, flops / (peak_flops * gain))

    if wants("ResNet-50"):
        model, flops = models.export(classify.load_resnet())
        pixels = np.ascontiguousarray(classify.preprocess(classify.load_photograph()))
        yield raced("ResNet-50, 1 x 224 x 224", model, {"pixels": pixels}, flops)
    size, feeds = f"{BATCH} x {TOKENS} tokens", _text(BATCH, TOKENS)
    if wants("MiniLM f32"):
        yield raced(f"MiniLM, {size}", minilm(), feeds, MINILM_FLOPS)
    if wants("MiniLM quantized"):  # once one near tie falls the other way, the later layers' ties are drawn anew
        yield raced(f"MiniLM quantized, {size}", minilm("model_quantized"), feeds, MINILM_FLOPS, 0.1, gain=4)


def figures(wants: Callable[[str], bool]) -> Iterator[Result]:
    if wants("MiniLM start"):
        best = {"an empty": math.inf, "a full": math.inf}
        for _ in range(2):
            with tempfile.TemporaryDirectory() as cache:
                for state, spent in best.items():
                    best[state] = min(spent, *numbers_from(START.format(path=minilm()), cache))
        for state, spent in best.items():
            yield Figure(f"MiniLM from ONNX: load to first result, with {state} cache", spent)
    if wants("MiniLM length"):
        model, extras = tw.onnx.load(minilm()), []
        model.run(None, _text(1, TOKENS))
        for tokens in range(5, 100, 11):
            feeds, clock = _text(1, tokens), [time.perf_counter()]
            for _ in range(2):
                model.run(None, feeds)
                clock.append(time.perf_counter())
            extras.append(2 * clock[1] - clock[0] - clock[2])
        yield Figure("MiniLM from ONNX: the extra time for a new length", statistics.median(extras))

"""ONNX files through `tw.onnx.load`, against ONNX Runtime. Both sides are called by `run`."""

from collections.abc import Callable, Iterator

import numpy as np

import tilewright as tw
from benchmarks.backends.published import minilm
from benchmarks.backends.sessions import onnxruntime_session
from benchmarks.harness.results import Group, Race, Result
from benchmarks.harness.timing import Side, race
from benchmarks.problems.tokens import text
from benchmarks.suites import models
from examples import classify

BATCH, TOKENS = 8, 128
MINILM_FLOPS = 2 * BATCH * TOKENS * 6 * (12 * 384**2 + 2 * TOKENS * 384)


def races(wants: Callable[[str], bool], threads: int, rounds: int, peak_flops: float) -> Iterator[Result]:
    def raced(
        problem: str, source: bytes | str, feeds: dict, flops: int, tolerance: float = 1e-4, gain: int = 1
    ) -> Race:
        runners = {"tilewright": tw.onnx.load(source), "CPUExecutionProvider": onnxruntime_session(source, threads)}
        calls = {name: lambda runner=runner: runner.run(None, feeds)[0] for name, runner in runners.items()}
        sides = [Side(name, call, call) for name, call in calls.items()]
        group = Group("From an ONNX file", threads, "ONNX Runtime")
        times = race(sides, tolerance, 3 * rounds)  # a burst holds few calls this long
        return Race(group, problem, *times, sides[1].name, flops, flops / (peak_flops * gain))

    if wants("ResNet-50"):
        model, flops = models.export(classify.load_resnet())
        pixels = np.ascontiguousarray(classify.preprocess(classify.load_photograph()))
        yield raced("ResNet-50, 1 x 224 x 224", model, {"pixels": pixels}, flops)
    size, feeds = f"{BATCH} x {TOKENS} tokens", text(BATCH, TOKENS)
    if wants("MiniLM f32"):
        yield raced(f"MiniLM, {size}", minilm(), feeds, MINILM_FLOPS)
    if wants("MiniLM quantized"):  # once one near tie falls the other way, the later layers' ties are drawn anew
        yield raced(f"MiniLM quantized, {size}", minilm("model_quantized"), feeds, MINILM_FLOPS, 0.1, gain=4)

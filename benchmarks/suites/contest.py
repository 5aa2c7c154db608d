"""Whole models against the fastest of ONNX Runtime, OpenVINO and torch, all in one race."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

import tilewright as tw
from benchmarks.harness import peers
from benchmarks.harness.results import Group, Race
from benchmarks.harness.timing import Side, race
from benchmarks.suites import compiled, loaded, models
from examples import classify

TOLERANCE = {"f32": 1e-3, "bf16": 0.1}


def races(
    wants: Callable[[str], bool], dtypes: Sequence[str], threads: int, rounds: int, peak: Callable[[str], float]
) -> Iterator[Race]:
    """Our time is that of the faster front end, with packed weights as the peers have.

    ONNX Runtime has no bf16, and runs in f32 there.
    """
    torch.set_num_threads(threads)
    for dtype in dtypes:
        group = Group(f"Whole models, {dtype}", threads, "the fastest peer")
        for model in filter(lambda model: wants(model.name), (compiled.RESNET, compiled.MINILM)):
            torch.compiler.reset()
            module, inputs = model.load(), model.inputs()
            source, feeds, flops = _as_onnx(model, {name: tensor.numpy() for name, tensor in inputs.items()})
            through_torch, *rivals = compiled.inference_sides(model, module, inputs, is_frozen=True, dtype=dtype)
            ours = [through_torch, *([_running("tw.onnx", tw.onnx.load(source), feeds)] if dtype == "f32" else [])]
            rivals += [_openvino(source, feeds, dtype, threads)]
            rivals += [_running("ONNX Runtime", models.best_session(source, threads), feeds)]
            times = race([*ours, *rivals], TOLERANCE[dtype], 2 * rounds)  # a burst holds few calls this long
            theirs, name = min(zip(times[len(ours) :], (rival.name for rival in rivals)))
            yield Race(group, model.problem(), min(times[: len(ours)]), theirs, name, flops, flops / peak(dtype))


def _as_onnx(model: compiled.Model, feeds: dict[str, np.ndarray]) -> tuple[bytes | str, dict[str, np.ndarray], int]:
    if model.tokens:
        return loaded.minilm(), feeds | {"token_type_ids": 0 * feeds["input_ids"]}, loaded.MINILM_FLOPS
    source, flops = models.export(classify.load_resnet())
    return source, {"pixels": feeds["pixel_values"]}, flops


def _running(name: str, session: object, feeds: dict[str, np.ndarray]) -> Side:
    def call() -> np.ndarray:
        return session.run(None, feeds)[0]

    return Side(name, call, call)


def _openvino(source: bytes | str, feeds: dict[str, np.ndarray], dtype: str, threads: int) -> Side:
    """With static shapes, and with the caller's arrays shared."""
    core = peers.openvino().Core()
    model = core.read_model(source)
    model.reshape({name: array.shape for name, array in feeds.items()})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": dtype}
    settings |= {"ENABLE_HYPER_THREADING": True, "ENABLE_CPU_PINNING": False}  # so that it has the others' threads
    request = core.compile_model(model, "CPU", settings).create_infer_request()

    def call() -> np.ndarray:
        return request.infer(feeds, share_inputs=True, share_outputs=True)[0]

    return Side("OpenVINO", call, call)

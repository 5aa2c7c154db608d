"""Whole models against the fastest of ONNX Runtime, OpenVINO and torch, all in one race."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

import tilewright as tw
from benchmarks.backends import onnx_files, published, sessions
from benchmarks.harness.flops import count_flops
from benchmarks.harness.results import Group, Race
from benchmarks.harness.roofline import has_bf16
from benchmarks.harness.timing import Side, race
from benchmarks.suites import compiled

MODELS = compiled.RESNET, compiled.MOBILENET, compiled.VIT, compiled.MINILM
TOLERANCE = {"f32": 1e-3, "bf16": 0.1, "int8": 0.2}  # once one near tie falls the other way, later ties are drawn anew


def races(
    wants: Callable[[str], bool], dtypes: Sequence[str], threads: int, rounds: int, peak: Callable[[str], float]
) -> Iterator[Race]:
    """Our time is that of the faster front end, with packed weights as the peers have."""
    torch.set_num_threads(threads)
    for dtype in dtypes:
        group = Group(f"Whole models, {dtype}", threads, "the fastest peer")
        for model in filter(lambda model: wants(model.name), MODELS):
            module, inputs, our_times, their_times = model.load(), model.inputs(), [], []
            for ours, rivals in _heats(model, module, inputs, dtype, threads):
                times = race([*ours, *rivals], TOLERANCE[dtype], 2 * rounds)  # a burst holds few calls this long
                our_times += times[: len(ours)]
                their_times += zip(times[len(ours) :], (rival.name for rival in rivals))
            flops = count_flops(torch.no_grad()(functools.partial(module, **inputs)))
            limit = flops / peak(dtype.replace("int8", "u8"))
            yield Race(group, model.problem(), min(our_times), *min(their_times), flops, limit)


def _heats(
    model: compiled.Model, module: torch.nn.Module, inputs: dict, dtype: str, threads: int
) -> Iterator[tuple[list[Side], list[Side]]]:
    """Our sides and their rivals, for each form of the model.

    For bf16, OpenVINO converts the f32 file, and ONNX Runtime, which has no bf16, runs it as it is.
    torch runs no int8 model without a further package.
    """
    files, feeds = as_onnx(model, module, inputs, dtype)
    for own in map(str, files):
        file = str(*as_onnx(model, module, inputs, "f32")[0]) if dtype == "bf16" else own
        ours, rivals = [_running("tw.onnx", tw.onnx.load(own), feeds)], []
        if dtype != "int8":
            torch.compiler.reset()
            through_torch, *rivals = compiled.inference_sides(model, module, inputs, is_frozen=True, dtype=dtype)
            ours.append(through_torch)
        hints = ["f32", "bf16"][: 1 + has_bf16()] if dtype == "int8" else [dtype]  # for what is not quantized
        rivals += [_openvino(file, feeds, hint, threads) for hint in hints]
        yield ours, [*rivals, _running("ONNX Runtime", sessions.onnxruntime_session(file, threads), feeds)]


def as_onnx(
    model: compiled.Model, module: torch.nn.Module, inputs: dict, dtype: str
) -> tuple[list[Path], dict[str, np.ndarray]]:
    feeds = {name: tensor.numpy() for name, tensor in inputs.items()}
    if model is compiled.MINILM:  # its publisher's file, whose attention ONNX Runtime recognises
        file, feeds = Path(published.minilm()), feeds | {"token_type_ids": 0 * feeds["input_ids"]}
    else:
        file = onnx_files.exported(model.name, module, inputs)
    is_transformer = model in (compiled.VIT, compiled.MINILM)
    if dtype == "int8":
        return onnx_files.quantized(model.name, file, feeds, is_transformer), feeds
    return [onnx_files.in_bf16(model.name, file) if dtype == "bf16" else file], feeds


def _running(name: str, session: object, feeds: dict[str, np.ndarray]) -> Side:
    def call() -> np.ndarray:
        return session.run(None, feeds)[0]

    return Side(name, call, call)


def _openvino(source: str, feeds: dict[str, np.ndarray], dtype: str, threads: int) -> Side:
    run = sessions.openvino_run(source, threads, dtype, {name: array.shape for name, array in feeds.items()})

    def call() -> np.ndarray:
        return run(feeds)[0]

    return Side("OpenVINO", call, call)

"""What `benchmarks.compare` times: a part of every class, on our side alone."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import tilewright as tw
from benchmarks.backends import our_passes, ours
from benchmarks.harness.timing import Side
from benchmarks.problems import draws, networks, shapes
from benchmarks.problems.passes import Pass
from benchmarks.problems.products import Problem

DTYPES = "f32", "bf16", "int8"
RANDOM = 150


@dataclass(frozen=True)
class ModelFile:
    name: str
    path: str
    feeds: dict[str, np.ndarray]
    tolerance: float
    flops = 0


def problems(wants: Callable[[str], bool]) -> Iterator[tuple[str, Any]]:
    """Each with the title of its class."""
    layers, batched = ([*shapes.resnet_layers(n), *networks.convolutions(n)] for n in (1, 16))
    products = {"conv, batch 1": layers, "conv, batch 16": batched[::6], "matmul": shapes.matmuls(True)}
    products["matmul, plain weights"] = networks.matmuls(False)
    classes = {f"{title}, {d}": [shapes.typed(x, d) for x in each] for title, each in products.items() for d in DTYPES}
    rows = (shapes.compressed(m, 4096, 4096, "f32", dtype) for m in (1, 256) for dtype in shapes.COMPRESSED_TYPES)
    classes |= {
        "small": shapes.small() + networks.small(),
        "conv, other": shapes.other_layers()[::2] + networks.other_layers(),
        "conv, backward": shapes.gradients(batched[::4]),
        "compressed weights": [*rows],
        "memory-bound": shapes.memory_forward() + networks.memory_forward() + networks.memory_backward(),
        "random problems": [*map(draws.problem, range(RANDOM))],
    }
    yield from ((title, problem) for title, found in classes.items() for problem in found if wants(problem.name))
    yield from _models(wants)


def _models(wants: Callable[[str], bool]) -> Iterator[tuple[str, ModelFile]]:
    for name in filter(wants, ("ResNet-50", "MobileNetV2", "MiniLM")):
        from benchmarks.suites import contest  # slow to import

        model = next(model for model in contest.MODELS if model.name == name)
        for dtype in DTYPES:
            [path, *_], feeds = contest.as_onnx(model, model.load(), model.inputs(), dtype)
            yield "whole models", ModelFile(f"{name} {dtype}", str(path), feeds, contest.TOLERANCE[dtype])


def sides(problem: Problem | Pass | ModelFile) -> list[Side]:
    if isinstance(problem, ModelFile):
        call = functools.partial(tw.onnx.load(problem.path).run, None, problem.feeds)
        return [Side(problem.name, call, lambda: call()[0])]
    operands = problem.operands()
    return our_passes.sides(problem, operands) if isinstance(problem, Pass) else [ours.side(problem, operands)]

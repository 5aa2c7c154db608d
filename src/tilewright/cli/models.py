"""The formats that `tilewright run` reads. Each has one function, from a file to a program and its arguments."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tilewright as tw
from tilewright.bench.data import Array
from tilewright.bench.graph import inputs
from tilewright.bench.graph.rewriting import with_shapes
from tilewright.core.errors import invalid


class Model(NamedTuple):
    program: tw.Program
    arguments: dict[str, Any]  # by name, in the program's order
    outputs: list[str]


def graph_model(path: Path, given: Mapping[str, Array], seed: int) -> Model:
    """Tensors are named by their ids. A size that neither the file nor a given array tells is 1."""
    graph = tw.graph.load(path)
    tensors, names = dict(graph.tensors), {str(tensor.id): tensor for tensor in graph.inputs}
    for name in given.keys() - names.keys():
        raise invalid("--input", f"one of the inputs {', '.join(names)}", name)
    for name, tensor in names.items():
        if name in given and not tensor.admits(given[name].shape):
            raise invalid(f"--input {name}", f"shape {tensor.shape}", given[name].shape)
        shape: Any = tensor.shape and [1 if n is None else n for n in tensor.shape]
        tensors[tensor.id] = replace(tensor, shape=given[name].shape if name in given else shape)
    graph = with_shapes(graph, graph.ops, tensors)
    values = inputs.values_for(graph, seed)
    values |= {int(name): tw.reorder(array, dtype=names[name].dtype) for name, array in given.items()}
    program = graph.compile()
    arguments = dict(zip(names, inputs.operands(graph, program, values)))
    return Model(program, arguments, [str(tensor.id) for tensor in graph.outputs])


def onnx_model(path: Path, given: Mapping[str, Array], seed: int) -> Model:
    """A size that no given array tells is 1 on the first axis, and else 64. Random integers are 0 or 1."""
    from tilewright.onnx import limits  # it needs an extra

    model, rng, feeds = tw.onnx.load(path), np.random.default_rng(seed), dict(given)
    shapes = {each.name: each.shape or [] for each in model.get_inputs()}
    sizes = {n: size for name in given for n, size in zip(shapes.get(name, ()), given[name].shape) if n is not None}
    for each in model.get_inputs():
        if each.name in given:
            continue
        if each.shape is None:
            raise invalid("--input", "an array for each input of which the model has no shape", each.name)
        shape = [
            n if isinstance(n, int) else sizes.setdefault(n or f"{axis}", 64 if axis else 1)
            for axis, n in enumerate(each.shape)
        ]
        limits.check_shape(shape, f"run: input {each.name!r}")
        values = rng.standard_normal(shape) if "float" in str(each.dtype) else rng.integers(0, 2, shape)
        feeds[each.name] = np.asarray(values, each.dtype)
    return Model(*model.program_for(feeds), [each.name for each in model.get_outputs()])


# By the file's suffix. A function takes the path, the arrays that the user gave, and a seed for the others.
FORMATS: dict[str, Callable[[Path, Mapping[str, Array], int], Model]] = {".onnx": onnx_model, ".json": graph_model}

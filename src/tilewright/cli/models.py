"""The formats that `tilewright run` reads. Each has one function, from a file to a program and its arguments."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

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
        shape: Any = (
            given[name].shape if name in given else tensor.shape and [1 if n is None else n for n in tensor.shape]
        )
        tensors[tensor.id] = replace(tensor, shape=shape)
    graph = with_shapes(graph, graph.ops, tensors)
    values = inputs.values_for(graph, seed)
    values |= {int(name): tw.reorder(array, dtype=names[name].dtype) for name, array in given.items()}
    program = graph.compile()
    arguments = dict(zip(names, inputs.operands(graph, program, values)))
    return Model(program, arguments, [str(tensor.id) for tensor in graph.outputs])


# By the file's suffix. A function takes the path, the arrays that the user gave, and a seed for the others.
FORMATS: dict[str, Callable[[Path, Mapping[str, Array], int], Model]] = {".json": graph_model}

"""A traced function: its graph, and how its arguments and results are named and nested."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.core.devices import HOST
from tilewright.core.errors import InvalidArgument, invalid
from tilewright.core.sparse import take_sparse
from tilewright.core.tree import leaves, map_leaves, outline
from tilewright.primitives.base.graph import Graph


@dataclass
class Signature:
    """The leaves of `inputs` and `outputs` are the graph's, in order."""

    graph: Graph
    names: tuple[str, ...]
    inputs: tuple[Any, ...]
    outputs: Any
    title: str = "program"
    device: str = HOST  # the first GPU that its examples or constants lie on
    partition: Callable[[], str] | None = None  # its fields in the verbose log, if it is one of a graph
    result_names: tuple[str, ...] = ()  # where a model has its own

    def __post_init__(self) -> None:
        nests = zip((*self.names, "out"), (*self.inputs, self.outputs))
        self.places = [f"{self.title}: {path}" for name, nest in nests for path in leaves(nest, name)]  # for errors
        self._outlines = [*map(outline, self.inputs)], outline(self.outputs)

    def flat_inputs(self, arguments: Sequence[Any]) -> list[Any]:
        if len(arguments) != len(self.inputs):
            raise invalid("program: arguments", f"{len(self.inputs)} ({', '.join(self.names)})", len(arguments))
        return [leaf for triple in zip(self.names, arguments, self._outlines[0]) for leaf in _flat(*triple)]

    def flat_outputs(self, out: Any) -> list[Any]:
        return _flat("out", out, self._outlines[1])


def _flat(name: str, nest: Any, expected: str) -> list[Any]:
    if "Sparse" in expected:
        nest = map_leaves(lambda leaf, path: take_sparse(leaf, f"program: {path}"), nest, name)
    if (got := outline(nest)) != expected:
        raise InvalidArgument(f"program: {name}: expected {expected}, got {got}")
    return [nest] if expected == "array" else list(leaves(nest).values())

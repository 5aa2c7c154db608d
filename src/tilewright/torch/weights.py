"""Which tensors a graph may prepack, and the programs that hold them."""

import weakref
from collections.abc import Callable, Sequence
from operator import attrgetter

import torch
from torch.fx import GraphModule, Node

from tilewright.compiler.program import Program

_version = attrgetter("_version")


def literals(module: GraphModule) -> set[Node]:
    """The tensors that the code spells out, as in `torch.tensor([1, 2])`. Nobody else holds them, so they never change.

    `torch.from_numpy` leaves the same nodes, over memory that is the user's. Its storage cannot be resized.
    """
    return {
        node
        for node in module.graph.find_nodes(op="get_attr")
        if all(user.target is torch.ops.aten.lift_fresh_copy.default for user in node.users)
        and isinstance(tensor := attrgetter(str(node.target))(module), torch.Tensor)
        and tensor.untyped_storage().resizable()
    }


class _Prepacked:
    def __init__(self, weights: Sequence[torch.Tensor], program: Program, forget: Callable[[object], object]) -> None:
        self.program = program
        self._storages = [tensor.untyped_storage() for tensor in weights]  # held, so that no other gets an address
        self._watchers = [weakref.ref(tensor, forget) for tensor in weights]
        self._is_counted = [not tensor.is_inference() for tensor in weights]
        self._state = self._state_of(weights)

    def holds(self, weights: Sequence[torch.Tensor]) -> bool:
        """As far as torch knows."""
        return self._state_of(weights) == self._state

    def _state_of(self, weights: Sequence[torch.Tensor]) -> list[int]:
        counted = (tensor for tensor, is_counted in zip(weights, self._is_counted) if is_counted)
        return [*map(torch.Tensor.data_ptr, weights), *map(_version, counted)]


class PrepackedPrograms:
    """One for each set of weights that is alive, since the modules of one class share a graph."""

    def __init__(self) -> None:
        self._programs: dict[tuple[int, ...], _Prepacked] = {}

    def find(self, weights: Sequence[torch.Tensor], compile: Callable[[Sequence[torch.Tensor]], Program]) -> Program:
        """The program that holds these very weights."""
        key = tuple(map(id, weights))
        if (found := self._programs.get(key)) is None or not found.holds(weights):
            found = _Prepacked(weights, compile(weights), lambda _: self._programs.pop(key, None))
            self._programs[key] = found
        return found.program

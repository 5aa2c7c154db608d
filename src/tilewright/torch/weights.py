"""Which tensors a graph may prepack, and the programs that hold them."""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch.fx import GraphModule, Node

from tilewright.compiler.constants.folding import SMALL
from tilewright.compiler.program import Program
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.arrays import describe
from tilewright.core.memory import Fetched, bytes_of
from tilewright.core.tensors import borrowed
from tilewright.ops.tracing import constant, current_trace
from tilewright.primitives.base.graph import Value

_version, _WHERE = attrgetter("_version"), "torch.compile: weights"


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


def can_be_prepacked(node: Node) -> bool:
    """A GPU reads weights where they lie, which saves its memory a copy. So does a lookup, which would gain nothing."""
    value = node.meta.get("val")
    is_table = all(user.target is torch.ops.aten.embedding.default and user.args[0] is node for user in node.users)
    is_fixed = isinstance(value, torch.Tensor) and value.is_cpu and all(isinstance(size, int) for size in value.shape)
    return is_fixed and not is_table


def as_constant(tensor: torch.Tensor) -> Traced:
    """Tracing would copy it. This way, compiling copies only what the program keeps, and no other has already."""
    desc = describe(borrowed(tensor, _WHERE), _WHERE)
    if desc.nbytes < SMALL or not desc.is_dense:
        return constant(tensor, _WHERE)
    trace, value = current_trace(), Value(desc.shape, desc.dtype)
    trace.graph.constants[value] = Fetched(desc, functools.partial(_bytes, tensor.detach()))
    return Traced(trace, value)


def _bytes(tensor: torch.Tensor) -> Any:
    return bytes_of(borrowed(tensor, _WHERE))


class _Prepacked:
    def __init__(self, weights: Sequence[torch.Tensor], program: Program, forget: Callable[[object], object]) -> None:
        self.program = program
        self._storages = [tensor.untyped_storage() for tensor in weights]  # held, so that no other gets an address
        self._watchers = [weakref.ref(tensor, forget) for tensor in weights]
        self._is_counted = [not tensor.is_inference() for tensor in weights]
        self._state = self._state_of(weights)

    def holds(self, weights: Sequence[Any]) -> bool:
        """As far as torch knows."""
        return self._state_of(weights) == self._state

    def is_stale(self) -> bool:
        weights = [watcher() for watcher in self._watchers]
        return any(tensor is None for tensor in weights) or not self.holds(weights)

    def _state_of(self, weights: Sequence[torch.Tensor]) -> list[int]:
        return [*map(torch.Tensor.data_ptr, weights), *map(_version, itertools.compress(weights, self._is_counted))]


class PrepackedPrograms:
    """One for each set of weights that is alive, since the modules of one class share a graph."""

    _all: ClassVar["weakref.WeakValueDictionary[int, PrepackedPrograms]"] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self._programs: dict[tuple[int, ...], _Prepacked] = {}
        self._all[id(self)] = self

    def find(self, weights: Sequence[torch.Tensor], compile: Callable[[Sequence[torch.Tensor]], Program]) -> Program:
        """The program that holds these very weights."""
        key = tuple(map(id, weights))
        if (found := self._programs.get(key)) is not None and found.holds(weights):
            return found.program
        if found:
            del found
            self._drop_stale()
        self._programs[key] = made = _Prepacked(weights, compile(weights), lambda _: self._programs.pop(key, None))
        return made.program

    @classmethod
    def _drop_stale(cls) -> None:
        """A graph that never runs again would hold the old weights for good."""
        for owner in filter(None, (reference() for reference in cls._all.valuerefs())):
            for key, prepacked in [*owner._programs.items()]:
                if prepacked.is_stale():
                    owner._programs.pop(key, None)

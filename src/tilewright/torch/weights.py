"""Noticing that weights have changed, and deciding when packing them again is worth a compilation."""

import operator
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import torch

from tilewright.compiler.program import Program
from tilewright.core.arrays import Array, as_numpy

SAMPLES = 8  # elements of each tensor that every call compares
WORTH_PACKING = 64  # calls. Weights that changed sooner than this must hold still for longer the next time.
_version = operator.attrgetter("_version")


class Snapshot:
    """Torch counts writes in place, except those through `.data` or NumPy, which the samples are for."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._is_counted = [not tensor.is_inference() for tensor in weights]
        self._probes = [*map(_probe, weights)]  # these keep the memory, so no other tensor gets its address
        self._marks, self._samples = self._marks_of(weights), self._read()

    def matches(self, weights: Sequence[torch.Tensor]) -> bool:
        return self._marks_of(weights) == self._marks and self._read() == self._samples

    def _marks_of(self, weights: Sequence[torch.Tensor]) -> list[int]:
        counted = (tensor for tensor, is_counted in zip(weights, self._is_counted) if is_counted)
        return [*map(torch.Tensor.data_ptr, weights), *map(_version, counted)]

    def _read(self) -> list[bytes]:
        return [*map(np.ndarray.tobytes, self._probes)]


class _Packing:
    def __init__(self, weights: Sequence[torch.Tensor], patience: int) -> None:
        self.snapshot, self.patience = Snapshot(weights), patience
        self.calls = 0
        self.program: Program | None = None


class Packings:
    """One for each set of weights that is alive, since the modules of one class share a graph."""

    def __init__(self) -> None:
        self._packings: dict[tuple[int, ...], _Packing] = {}
        self._watchers: dict[tuple[int, ...], list[weakref.ref[torch.Tensor]]] = {}
        self._patience = 0  # the calls for which new weights must hold still

    def find(
        self, weights: Sequence[torch.Tensor], compile: Callable[[Sequence[torch.Tensor]], Program]
    ) -> Program | None:
        """The program that holds these very weights, unless they are better read where they lie for now."""
        key = tuple(map(id, weights))
        packing = self._packings.get(key)
        if packing is None or not packing.snapshot.matches(weights):
            self._forget(key)
            packing = self._packings[key] = _Packing(weights, self._patience)
            self._watchers[key] = [weakref.ref(tensor, lambda _: self._forget(key)) for tensor in weights]
        if packing.program is None and packing.calls >= packing.patience:
            packing.program = compile(weights)
        packing.calls += 1
        return packing.program

    def _forget(self, key: tuple[int, ...]) -> None:
        self._watchers.pop(key, None)
        if (packing := self._packings.pop(key, None)) and packing.program:
            was_worth_it = packing.calls - packing.patience >= WORTH_PACKING
            self._patience = 0 if was_worth_it else min(2 * self._patience + 2, WORTH_PACKING)


def _probe(tensor: torch.Tensor) -> Array:
    array = as_numpy(tensor, "torch.compile: weights")
    line: Array = array.reshape(-1) if array.flags.c_contiguous else array[(0,) * (array.ndim - 1)]
    return line[:: len(line) // SAMPLES | 1]

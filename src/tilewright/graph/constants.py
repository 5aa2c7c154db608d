"""Programs with inputs of the constant property, which keep what they derive from those."""

import operator
import re
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from tilewright.api.operations import reorder
from tilewright.compiler.program import Program
from tilewright.compiler.tracing.active import active
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.arrays import address_of
from tilewright.core.errors import invalid
from tilewright.core.memory import Memory, desc_of, hand_back, layout_of, take_in, tensor_behind
from tilewright.core.settings import ignore_invalid, leading_number, setting
from tilewright.core.tensors import is_torch, writes_to
from tilewright.core.tree import map_leaves
from tilewright.engine.machine import KernelInfo
from tilewright.graph.translation import Translation
from tilewright.ops.tracing import constant

_SMALL = 1024  # bytes. Callers tend to make a scale anew for each call.
_kept: "weakref.WeakKeyDictionary[Program, int]" = weakref.WeakKeyDictionary()  # the bytes of each one's constants


class _Prepared(NamedTuple):
    constants: list[Any]  # held, like the storages, so that no other array can take the address of one
    keys: list[Hashable]
    program: Program
    tensors: list[Any]  # among the constants, or behind them
    storages: list[Any]
    state: list[Hashable]


class ProgramWithConstants(Program):
    """A call runs a second program, which closes over the constants, and is kept until they are seen to change."""

    def __init__(self, translation: Translation, constants: Sequence[int], engine: str) -> None:
        super().__init__(translation.traced(), engine)
        self._translation, self._constants = translation, constants
        self._variables = [place for place in range(len(self.inputs)) if place not in constants]
        self._latest: _Prepared | None = None
        _kept[self] = _bytes(translation, constants)

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        if active.get() and any(isinstance(array, Traced) for array in arrays):  # the caller's program folds constants
            return super().__call__(*arrays, out=out)
        variables = [arrays[place] for place in self._variables if place < len(arrays)]
        results = (prepared := self._prepared_for(arrays)).program(*variables, out=out)
        if prepared.tensors and out is None and not any(map(is_torch, variables)) and any(map(is_torch, arrays)):
            return map_leaves(lambda result, _: hand_back(result, as_torch=True), results)
        return results

    @property
    def kernels(self) -> tuple[KernelInfo, ...]:
        """Those of the latest call. Before the first, they include the work on the constants."""
        return self._latest.program.kernels if self._latest else super().kernels

    def explain(self) -> str:
        return self._latest.program.explain() if self._latest else super().explain()

    def profile(self, *arrays: Any, trace: Any = None) -> str:
        return self._prepared_for(arrays).program.profile(*[arrays[place] for place in self._variables], trace=trace)

    def _prepared_for(self, arrays: Sequence[Any]) -> _Prepared:
        if len(arrays) != len(self.inputs):
            self._signature.flat_inputs(arrays)  # which says so
        constants, latest = [arrays[place] for place in self._constants], self._latest
        if latest and all(map(operator.is_, constants, latest.constants)) and latest.state == _state(latest.tensors):
            return latest
        keys = [self._key(place, arrays[place]) for place in self._constants]
        program = latest.program if latest and latest.keys == keys else self._closed_over(arrays)
        tensors = [tensor for tensor in map(tensor_behind, constants) if tensor is not None]
        storages = [tensor.untyped_storage() for tensor in tensors]
        self._latest = prepared = _Prepared(constants, keys, program, tensors, storages, _state(tensors))
        return prepared

    def _key(self, number: int, array: Any) -> Hashable:
        """Equal for views that show the same memory alike, and for small arrays of equal values."""
        where, wanted = self._signature.places[number], self.inputs[number]
        data = take_in(array, where)
        got = desc_of(data, where)
        if (got.shape, got.dtype.logical) != (wanted.shape, wanted.dtype.logical):
            raise invalid(where, f"shape {wanted.shape} and type {wanted.dtype}", got)
        if not isinstance(data, Memory) and data.nbytes <= _SMALL:
            return data.dtype, data.tobytes()
        address = data.address if isinstance(data, Memory) else address_of(data)
        return address, layout_of(data), writes_to(tensor_behind(array))

    def _closed_over(self, arrays: Sequence[Any]) -> Program:
        """It takes and gives the layouts that this program has announced."""
        translation = self._translation

        def function(*variables: Any) -> Any:
            given = dict(zip(self._variables, variables)) | {n: constant(arrays[n]) for n in self._constants}
            values = translation.values([given[place] for place in range(len(arrays))])
            results = tuple(reorder(values[id], desc) for id, desc in zip(translation.outputs, self.outputs))
            return results[0] if len(results) == 1 else results

        own = {translation.inputs[place]: self.inputs[place] for place in self._variables}
        declared = {id: own[id] if translation.tensors[id].layout == "any" else translation.declared(id) for id in own}
        return Program(translation.trace(function, declared), self._engine_name)


def _state(tensors: Sequence[Any]) -> list[Hashable]:
    """What torch knows of a change: another storage, or a write that it has counted."""
    return [(tensor.data_ptr(), tensor.stride(), writes_to(tensor)) for tensor in tensors]


def has_room(translation: Translation, constants: Sequence[int], engine: str) -> bool:
    """Whether the capacity, if one is set, allows for these beside those that are kept."""
    name = "GRAPH_CONSTANT_TENSOR_CACHE_CAPACITY"
    if not (text := setting(name).lower()):
        return True
    if not re.fullmatch(r"0|((cpu|gpu):[0-9]{1,18}(;|$))+", text):
        ignore_invalid(name, "megabytes for each engine, as in cpu:1024;gpu:512")
    megabytes = leading_number(text.partition("cpu:" if engine == "cpu" else "gpu:")[2], 0)
    return sum(_kept.values()) + _bytes(translation, constants) <= megabytes << 20


def _bytes(translation: Translation, constants: Sequence[int]) -> int:
    declared = (translation.declared(translation.inputs[place]) for place in constants)
    return sum(getattr(each, "nbytes", 1) for each in declared)

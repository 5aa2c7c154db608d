"""Kernels with their machine code, ready to be bound to sizes."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.core.arrays import Array, address_of, require_room
from tilewright.core.dims import Dim, Sizes, evaluate, symbols
from tilewright.core.locks import cached_property
from tilewright.cpu.attention.launch import AttentionBackwardLaunch, AttentionLaunch
from tilewright.cpu.codegen import jit
from tilewright.cpu.codegen.args import Dispatch, Launch
from tilewright.cpu.gemm.launch import ContractLaunch, NextWeights, next_weights
from tilewright.cpu.loops.launch import NestLaunch, WindowLaunch
from tilewright.cpu.runtime.native import Bound, Parameter
from tilewright.cpu.runtime.steps import as_one
from tilewright.cpu.target.isa import Isa
from tilewright.cpu.twins import Twins, twins
from tilewright.engine.machine import KernelInfo
from tilewright.engine.memory_plan import MemoryPlan, Places
from tilewright.kernels.attention import Attention, AttentionBackward
from tilewright.kernels.formula import Buffer
from tilewright.kernels.plan import Contract, Kernel, Window
from tilewright.kernels.repeat import STEP, gathered, groups, moves_evenly
from tilewright.kernels.view import View

_SLACK = 1 << 20  # bytes


def launch(kernel: Kernel, isa: Isa, following: NextWeights | None = None) -> Launch:
    if isinstance(kernel, Attention):
        return AttentionLaunch(kernel, isa)
    if isinstance(kernel, AttentionBackward):
        return AttentionBackwardLaunch(kernel, isa)
    if isinstance(kernel, Contract):
        return ContractLaunch(kernel, isa, following)
    isa = isa.keeping_subnormals()
    return (isinstance(kernel, Window) and WindowLaunch.of(kernel, isa)) or NestLaunch(kernel, isa)


class _Latest(NamedTuple):
    sizes: Sizes
    threads: int
    room: dict[Dim, int]
    places: Places
    bound: Bound


class Executable:
    def __init__(
        self, kernels: Sequence[Kernel], arguments: Sequence[View], resident: Mapping[Buffer, Array], isa: Isa
    ) -> None:
        kernels = gathered(kernels)
        self.kernels, self.arguments, self.resident = kernels, arguments, resident
        addresses = {buffer: address_of(data) for buffer, data in resident.items()}
        following = next_weights(kernels, addresses)
        self.launches = [launch(kernel, isa, following.get(number)) for number, kernel in enumerate(kernels)]
        self.memory = MemoryPlan(kernels, arguments, addresses)
        self._shaping = symbols(dim for view in arguments for dim in (*view.shape, *view.desc.strides))
        self._can_patch = not any(kernel.repeat for kernel in kernels)
        self._latest: _Latest | None = None

    def kernel_infos(self) -> tuple[KernelInfo, ...]:
        return tuple(
            KernelInfo(kernel.name, kernel.ops, launch.codes[0].isa.name, [*dict.fromkeys(launch.codes)], jit.assembly)
            for kernel, launch in zip(self.kernels, self.launches)
        )

    def bind(self, sizes: Sizes, threads: int) -> Bound:
        """Where it can, by changing the latest binding, since a decoder comes with a new length at every token."""
        latest = self._latest
        had = latest.room if latest else {}
        room = {dim: _room_for(evaluate(dim, sizes), had.get(dim)) for dim in self.memory.open_sizes}
        if latest and (latest.threads, had) == (threads, room) and (bound := self._patched(latest, sizes)):
            places = latest.places
        else:
            places, end = self.memory.places(room)
            require_room(end)
            bound = self._bound(sizes, places, end, threads)
        self._latest = _Latest(sizes, threads, room, places, bound) if self._can_patch else None
        return bound

    def bind_afresh(self, sizes: Sizes, threads: int) -> Bound:
        """For kernels whose schedules change. It leaves nothing for a later binding to build on."""
        bound, self._latest = self.bind(sizes, threads), None
        return bound

    @cached_property
    def twins(self) -> list[Twins]:
        return twins(self.kernels, self.launches)

    def _patched(self, latest: _Latest, sizes: Sizes) -> Bound | None:
        changed = {symbol for symbol, size in sizes.items() if latest.sizes.get(symbol) != size}
        changes = {
            numbers: self.launches[numbers[0]].call(sizes, latest.places, latest.threads)
            for numbers, depends_on in self.twins
            if not changed.isdisjoint(depends_on)
        }
        return latest.bound.patched(changes, () if changed.isdisjoint(self._shaping) else self._parameters(sizes))

    def _parameters(self, sizes: Sizes) -> list[Parameter]:
        return [Parameter(view.desc.at(sizes), flag) for view, flag in zip(self.arguments, self.memory.is_written)]

    def _bound(self, sizes: Sizes, places: Places, scratch_bytes: int, threads: int) -> Bound:
        calls: list[Dispatch] = []
        numbers: list[int] = []
        for group in groups(self.kernels):
            if repeat := self.kernels[group[0]].repeat:
                count, team = evaluate(repeat.count, sizes), 1 if repeat.private else threads
                steps = [*zip(*(self._at_each_step(number, count, sizes, places, team) for number in group))]
                calls += [as_one(steps, self.memory.private_slot)] if repeat.private else itertools.chain(*steps)
                numbers += group[:1] if repeat.private else [*group] * count
            else:
                calls.append(self.launches[group[0]].call(sizes, places, threads))
                numbers += group
        faults = [kernel.fault for kernel in self.kernels]
        return Bound(calls, self._parameters(sizes), scratch_bytes, threads, faults, numbers)

    def _at_each_step(self, number: int, count: int, sizes: Sizes, places: Places, threads: int) -> list[Dispatch]:
        def call(step: int) -> Dispatch:
            return self.launches[number].call({**sizes, STEP: step}, places, threads)

        if count <= 2 or not moves_evenly(self.kernels[number]):
            return list(map(call, range(count)))
        function, tasks, first, cycles, _ = call(0)  # the args of two steps give all the others
        start, second = np.array([first, call(1).args], np.int64)
        return [Dispatch(function, tasks, args, cycles) for args in start + np.outer(range(count), second - start)]


def _room_for(needed: int, had: int | None) -> int:
    """What a buffer of run-time size gets. While that stays the same nothing moves, so one that grows gets more."""
    if had is None or had > 2 * needed + _SLACK:
        return needed
    return had if needed <= had else needed + min(needed, _SLACK)

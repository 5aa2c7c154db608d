"""A Repeat whose steps are independent, as one kernel: a task runs all the kernels of one step, on one thread."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.cpu.codegen import jit
from tilewright.cpu.codegen.args import KERNEL_TYPES, LOCAL_BYTES, Dispatch
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.codegen.value import POINTER
from tilewright.cpu.target.isa import PORTABLE

_HEADER, _CALL = (
    2,
    3,
)  # words: the private slot and the kernels of a step; a function, where its args lie, and its tasks


@dataclass(frozen=True)
class Steps(jit.Code):
    def emit(self, e: Emitter) -> None:
        with e.function("kernel", *KERNEL_TYPES) as (args, bases, local, step):
            slot, kernels = e.field(args, 0), e.field(args, 1)
            own = e.stack(slot * 8 + 8)  # the base addresses, and after them that of the thread's private buffers
            with e.loop(0, slot * 8, 8) as at:
                e.store(own.at(at), e.load(bases.at(at)))
            e.store(own.at(slot * 8), local.at(LOCAL_BYTES))
            with e.loop(step * kernels, (step + 1) * kernels) as number:
                call = args.at(8 * _HEADER).at(number * (8 * _CALL))
                with e.loop(0, e.field(call, 2)) as task:
                    e.call(e.field(call, 0, POINTER), args.at(e.field(call, 1)), own, local, task)


def as_one(steps: Sequence[Sequence[Dispatch]], private_slot: int) -> Dispatch:
    calls = [call for step in steps for call in step]
    starts = np.cumsum([_HEADER + _CALL * len(calls), *(len(call.args) for call in calls)])
    table = [word for call, start in zip(calls, starts) for word in (call.function.address, 8 * start, call.tasks)]
    parts = [private_slot, len(steps[0]), *table], *(call.args for call in calls)
    args = np.concatenate([np.asarray(part, np.int64) for part in parts])
    return Dispatch(jit.load(Steps(PORTABLE)), len(steps), args, sum(call.cycles for call in calls), steps[0])

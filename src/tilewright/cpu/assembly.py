"""From kernels and their machine code to an image: the plan that binds them, and the linking."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from tilewright.core.arrays import Array
from tilewright.core.dims import Symbol, Symbolic
from tilewright.cpu.codegen import jit
from tilewright.cpu.codegen.bytecode import Assembler
from tilewright.cpu.codegen.control import Control
from tilewright.cpu.codegen.emitter import words_in
from tilewright.cpu.codegen.launch import Launch, Placing
from tilewright.cpu.codegen.linker import joined
from tilewright.cpu.runtime.image import Image
from tilewright.cpu.runtime.native import KINDS
from tilewright.cpu.runtime.table import Argument, Part, Plan, Source, Table, as_array, dlpack_type, offset_of
from tilewright.cpu.target.isa import PORTABLE, Isa
from tilewright.engine.machine import Conditions
from tilewright.engine.memory_plan import MemoryPlan
from tilewright.kernels.control import Marker, Reserve
from tilewright.kernels.formula import Buffer
from tilewright.kernels.plan import Kernel
from tilewright.kernels.ranges import capacities
from tilewright.kernels.repeat import groups
from tilewright.kernels.view import View

SIGNAL_CYCLES = 300_000_000  # about 100 ms
STRETCH_CYCLES = 1_000_000_000


def assembled(
    kernels: Sequence[Kernel],
    launches: Mapping[int, Launch],
    compiled: Mapping[jit.Code, jit.Compiled],
    memory: MemoryPlan,
    resident: Mapping[Buffer, Array],
    conditions: Conditions,
    isa: Isa = PORTABLE,
) -> Image:
    linked, starts = joined(each.linked for each in compiled.values())
    plan = Assembler({code: start + each.offsets["kernel"] for (code, each), start in zip(compiled.items(), starts)})
    for number, gap in enumerate(conditions.gaps):
        plan.require(gap, number)
    descs = [as_array(view.desc) for view in memory.arguments]
    layouts = tuple((desc.nbytes, *itertools.chain(*zip(desc.shape, desc.strides))) for desc in descs)
    plan.keep(layouts, offset_of(Table, "layouts"))
    constants = {id(data): data for data in resident.values()}  # several buffers may share one
    addresses = {key: plan.address(1 + number) for number, key in enumerate(constants)}
    places, end = memory.places(plan.word, {buffer: addresses[id(data)] for buffer, data in resident.items()})
    plan.keep(end, offset_of(Table, "scratch_bytes"))
    if memory.counts_runs:
        plan.keep(plan.address(1 + len(constants)), offset_of(Table, "runs"))
    control = Control(plan, kernels, places, offset_of(Table, "wanted"))
    for group in groups(kernels):
        if isinstance(kernels[group[0]], Marker):
            control.mark(group[0])
            continue
        with control.repeated(group, memory.private_slot) as threads:
            for number in group:
                plan.step(number, launches[number].binder, *launches[number].step(Placing(plan, places, threads)))
    plan.flush()

    dtypes, code = [desc.dtype for desc in descs], plan.instructions
    arguments = [
        Argument(dlpack_type(desc.dtype), KINDS.index(desc.dtype), desc.dtype.bits // 8, desc.ndim, is_written)
        for desc, is_written in zip(descs, memory.is_written)
    ]
    found = _sources(memory.arguments, conditions.bounds) if plan.symbols else {}
    reserves = {n: capacities([kernel.most])[0] for n, kernel in enumerate(kernels) if isinstance(kernel, Reserve)}
    found |= dict.fromkeys(reserves.values(), Source(0, Part.CAPACITY, 0))
    sources = [found.get(symbol, Source(len(descs), Part.SIZE, 0)) for symbol in plan.symbols]
    guess = words_in(Table) + plan.table_words + len(plan.literals) + plan.registers + len(sources) + 64
    counts = len(arguments), len(sources), len(plan.literals), plan.registers, len(code), guess
    head = Plan(*counts, SIGNAL_CYCLES, STRETCH_CYCLES)
    words = np.array([*itertools.chain(head, *arguments, *sources, reversed(plan.literals))], np.int64)
    words = np.concatenate([words, np.array(code + [0] * (len(code) % 2), np.int32).view(np.int64)])
    faults = [reserves.get(number, kernel.fault) for number, kernel in enumerate(kernels)]
    return Image(isa, linked, words, [*constants.values()], plan.symbols, dtypes, [*conditions.gaps.values()], faults)


def _sources(arguments: Sequence[View], bounds: Mapping[Buffer, Symbol]) -> dict[Symbol, Source]:
    """The first that tells each. A size is trusted before a stride, which an axis of one element leaves open."""
    found = {bounds[view.buffer]: Source(n, Part.VALUE, 0) for n, view in enumerate(arguments) if view.buffer in bounds}
    for part, (number, view) in itertools.product((Part.SIZE, Part.STRIDE), enumerate(arguments)):
        for axis, dim in enumerate(view.shape if part == Part.SIZE else view.desc.strides):
            if isinstance(dim, Symbolic) and dim.symbol and view.desc.is_array:
                found.setdefault(dim.symbol, Source(number, part, axis))
    return found

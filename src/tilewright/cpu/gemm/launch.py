"""The engine's entry point for a Contract: its schedule, its code, and what its binder needs."""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tilewright.core.dims import evaluate, product
from tilewright.cpu.codegen import jit
from tilewright.cpu.codegen.args import Fields
from tilewright.cpu.codegen.binder import baseline
from tilewright.cpu.codegen.bytecode import Operand
from tilewright.cpu.codegen.launch import Placing
from tilewright.cpu.gemm.blocking import A_CYCLES, B_CYCLES, GemmBinder, Problem, TuningParams, Variant
from tilewright.cpu.gemm.driver import NextKernel
from tilewright.cpu.gemm.emit import emit
from tilewright.cpu.gemm.regions import reduced_axes, row_axes
from tilewright.cpu.gemm.schedule import block_bytes, choose
from tilewright.cpu.target import host
from tilewright.cpu.target.isa import Isa
from tilewright.kernels.formula import Buffer, Load
from tilewright.kernels.loops import with_axes_merged
from tilewright.kernels.plan import Contract, Kernel


class NextWeights(NamedTuple):
    """A Contract's constant B, and the next one's."""

    own: Buffer
    later: Buffer


def next_weights(kernels: Sequence[Kernel], constants: Collection[Buffer]) -> dict[int, NextWeights]:
    """By the number of the kernel that prefetches them, where there are too many to stay in the L2 cache."""
    gemms = ((number, kernel.b) for number, kernel in enumerate(kernels) if isinstance(kernel, Contract))
    weights = [(number, b.buffer) for number, b in gemms if isinstance(b, Load) and b.buffer in constants]
    if sum(evaluate(buffer.nbytes) for _, buffer in weights) <= host.caches().l2:
        return {}
    pairs = itertools.pairwise(weights)
    return {number: NextWeights(own, later) for (number, own), (_, later) in pairs if not kernels[number].repeat}


class ContractLaunch:
    tuning = TuningParams()

    def __init__(self, kernel: Contract, isa: Isa, following: NextWeights | None = None) -> None:
        self._kernel = kernel = with_axes_merged(kernel)
        self.schedule, self._fields = choose(kernel, isa, host.caches(), bool(following)), Fields(kernel.writes())
        self._following, self.binder = following, GemmBinder(baseline(isa.triple))
        self._variants = variants = emit(kernel, self.schedule, self._fields)
        self.codes = [x for driver, table in variants.values() for x in (driver, *table) if isinstance(x, jit.Code)]

    def step(self, placing: Placing) -> tuple[Problem, list[Operand]]:
        kernel, schedule, tile, b = self._kernel, self.schedule, self.schedule.tile, self._kernel.b
        variants: list[Operand] = []
        for source in (schedule.b_sources[0], schedule.b_sources[-1]):
            driver, table = self._variants[source]
            variants += Variant(source == "prepacked", source == "packed", B_CYCLES[source], driver, tuple(table))
        rows, reduced = row_axes(kernel), reduced_axes(kernel)
        batch_stride = b.stride(kernel.batches - 1) if schedule.b_layout == "panels" and isinstance(b, Load) else 0
        problem = Problem(
            threads=placing.threads,
            task_factor=self.tuning.task_factor,
            batches=product(kernel.sizes[: kernel.batches]),
            n=kernel.sizes[kernel.column],
            k=product(kernel.sizes[kernel.kept :]),
            rows=(len(rows), *itertools.chain(*rows)),
            reduced=(len(reduced), *itertools.chain(*reduced)),
            **tile._asdict(),
            k_pack=schedule.numerics.dot.k_pack,
            step_bytes=schedule.step_bytes,
            acc_bytes=kernel.dot.acc.bits // 8,
            tile_info_bytes=driver.tile_info_bytes,
            budget=block_bytes(schedule.caches, self.tuning.cache_factor),
            l1=schedule.caches.l1,
            is_a_contiguous=schedule.a_source == "contiguous",
            a_cycles=A_CYCLES[schedule.a_source],
            is_b_plain=schedule.b_layout == "plain",
            batch_stride=batch_stride * schedule.step_bytes,
            prefetch_shares=schedule.prefetch_shares,
            unpacked=schedule.unpacked,
            variants=tuple(variants),
        )
        following = NextKernel(0, 0, 0)
        if self._following:
            own, later = (placing.places[buffer][1] for buffer in self._following)
            following = NextKernel(own, later, self._following.later.nbytes)
        return problem, [*following, *placing.filled(self._fields)]

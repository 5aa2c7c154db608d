"""The GEMM of a Contract. Each program sums one block_m x block_n tile over K, which includes a convolution's taps."""

import math

from tilewright.core.dims import Dim, ceil_div, evaluate, minimum, product
from tilewright.core.dtypes import F32
from tilewright.gpu import hardware
from tilewright.gpu.code import Code, Facts, Schedule
from tilewright.gpu.emitter import Emitter, Value, unravel
from tilewright.gpu.hardware import dot_block, power_of_two
from tilewright.gpu.target import Target
from tilewright.gpu.tile import Block, Tile, overwrites
from tilewright.kernels.formula import Load, accumulator, nodes_of
from tilewright.kernels.loops import with_axes_merged
from tilewright.kernels.plan import Contract

_GROUP_M = 8  # blocks of M that go through N together, so that both operands stay in the L2 cache

# block_m, block_n and warps, and how fast such a tile runs beside the best.
_ON_MATRIX_UNITS = {
    (128, 256, 8): 1.0,
    (256, 128, 8): 0.95,
    (128, 128, 4): 0.88,
    (128, 128, 8): 0.85,
    (128, 64, 4): 0.7,
    (64, 128, 4): 0.7,
    (64, 64, 4): 0.5,
    (32, 32, 2): 0.2,
}
_ON_MULTIPLY_ADDS = {(128, 128, 8): 1.0, (128, 64, 4): 0.95, (64, 64, 4): 0.8, (32, 32, 2): 0.5}
_WITHOUT_A_DOT = {(32, 32, 4): 1.0}


class Gemm:
    """`batch`, `m`, `n` and `k` are size hints. A Span may cut M, or the first axis of K."""

    def __init__(self, kernel: Contract, target: Target) -> None:
        self.kernel = kernel = with_axes_merged(kernel)
        self.target, self.scaling = target, kernel.product(0).operands[2:]
        self.m_axes, self.k_axes = range(kernel.batches, kernel.column), range(kernel.kept, len(kernel.sizes))
        groups = range(kernel.batches), self.m_axes, [kernel.column], self.k_axes
        self.batch, self.m, self.n, self.k = (max(evaluate(product(kernel.sizes[a] for a in g)), 1) for g in groups)
        terms = (term for place in nodes_of(Load, *self.scaling) for term in place.terms)
        self.scale_group = math.gcd(*(term.divisor for term in terms if term.axis in self.k_axes))  # or 0

    def programs(self, block_m: int, block_n: int) -> int:
        return int(self.batch * ceil_div(self.m, block_m) * ceil_div(self.n, block_n))

    def schedules(self) -> list[Schedule]:
        """The likely best first. None changes the order of a sum."""
        dot, target = self.kernel.dot, self.target
        shapes = _ON_MATRIX_UNITS if dot in hardware.DOTS else _ON_MULTIPLY_ADDS
        times: dict[Schedule, float] = {}
        for (block_m, block_n, warps), speed in (shapes if hardware.has_instruction(dot) else _WITHOUT_A_DOT).items():
            if block_m * block_n * dot.acc.bits * (1 + bool(self.scale_group)) > 256 * 32 * 32 * warps // 2:
                continue  # the accumulators may take half of the registers
            block_m, block_n = dot_block(self.m, block_m), dot_block(self.n, block_n)
            block_k, programs = self._block_k(block_m, block_n), self.programs(block_m, block_n)
            stage_bits = (block_m + block_n) * block_k * dot.a.bits
            stages = min(target.shared_bytes * 7 // stage_bits, 4, ceil_div(self.k, block_k))
            warps = min(warps, max(block_m * block_n // 1024, 4))
            time = ceil_div(programs, target.processors) * block_m * block_n / speed
            schedule = Schedule(block_m, block_n, block_k, warps, max(stages, 1))
            times[schedule] = min(time, times.get(schedule, math.inf))
            if stages == 4 and (block_m, block_n, warps) == (128, 128, 4):
                schedule = schedule._replace(stages=3)  # two then fit a processor, and overlap their ends
                times[schedule] = time * 1.02
            if target.has_tma and dot in hardware.DOTS and block_m >= 64 and speed > 0.6:
                is_long = 2 * self.batch * self.m * self.n * self.k > 1e10  # a descriptor costs microseconds a launch
                times[schedule._replace(tma=True)] = time * (0.95 if is_long else 1.1)
                if programs > target.processors and not self.kernel.spans:
                    times[schedule._replace(tma=True, persistent=target.processors)] = time * 1.05
        return sorted(times, key=times.__getitem__)

    def _block_k(self, block_m: int, block_n: int) -> int:
        dot = self.kernel.dot
        if not hardware.has_instruction(dot):
            return 8
        most = 1024 // dot.a.bits if dot in hardware.DOTS else 32 if dot.a is F32 and block_m * block_n < 8192 else 16
        most *= 2 if block_m <= 32 and dot in hardware.DOTS else 1
        inner, least = evaluate(self.kernel.sizes[-1]), hardware.min_block_k(dot)
        if len(self.k_axes) > 1 and inner % least == 0:  # a block then keeps to one tap
            most = math.gcd(most, inner)
        return max(power_of_two(self.k, math.gcd(most, self.scale_group)), least)

    def code(self, schedule: Schedule, facts: Facts) -> Code:
        e, kernel = Emitter(facts, schedule), self.kernel
        whole = Tile(e, kernel.sizes)
        m_blocks = ceil_div(whole.count(self.m_axes), schedule.block_m)
        n_blocks = ceil_div(kernel.sizes[kernel.column], schedule.block_n)
        programs: Dim = whole.count(range(kernel.batches)) * m_blocks * n_blocks
        if not schedule.persistent:
            self._tile(whole, e.program(), m_blocks, n_blocks)
            return e.code("contract", programs)
        with e.loop(e.program(), e.number(programs, 1), schedule.persistent, options="flatten=True") as pid:
            self._tile(whole, pid, m_blocks, n_blocks)
        return e.code("contract", minimum(programs, schedule.persistent))

    def _tile(self, whole: Tile, pid: Value, m_blocks: Dim, n_blocks: Dim) -> None:
        e, kernel, schedule = whole.e, self.kernel, whole.e.schedule
        num_m, num_n = e.number(m_blocks, 1), e.integer(n_blocks)
        if kernel.batches:
            whole = whole.at(dict(enumerate(unravel(pid // (num_m * num_n), kernel.sizes[: kernel.batches]))))
            pid %= num_m * num_n
        first_m, in_group = pid // (num_n * _GROUP_M) * _GROUP_M, pid % (num_n * _GROUP_M)
        group_m = (num_m - first_m).minimum(_GROUP_M)
        m = whole.block(self.m_axes, (first_m + in_group % group_m) * schedule.block_m, schedule.block_m)
        n = whole.block([kernel.column], in_group // group_m * schedule.block_n, schedule.block_n)
        spans = {axis: [e.integer(whole.value(bound)) for bound in bounds] for axis, *bounds in kernel.spans}
        if kernel.batches in spans:
            start, stop = spans[kernel.batches]
            m = m._replace(start=m.start + start, stop=stop, ends_early=True)
            e.return_if(m.start >= stop)
        inner = e.integer(whole.count(self.k_axes[1:]))
        start, stop = spans.get(kernel.kept, (e.integer(0), e.integer(kernel.sizes[kernel.kept])))
        acc = self.k_loop(whole, m, n, start * inner, stop * inner, kernel.kept in spans)
        whole.over(m, n).given({accumulator(acc.dtype): acc}).store(kernel.stores, overwrites(kernel))

    def k_loop(self, whole: Tile, m: Block, n: Block, start: Value, stop: Value, ends_early: bool) -> Value:
        e, kernel, dot = whole.e, self.kernel, self.kernel.dot
        shape, step = (m.width, n.width), math.gcd(e.schedule.block_k, self.scale_group)
        acc = [e.constant(0, kernel.product(0).dtype).broadcast(shape)]
        is_loaded = isinstance(kernel.b, Load)
        with e.loop(start, stop, step, acc) as first:
            k = Block(tuple(self.k_axes), first, e.schedule.block_k, stop, ends_early)
            if step < k.width:  # a scale's group is shorter than the instruction
                k = k._replace(stop=(first + step).minimum(stop), ends_early=True)
            a = whole.over(m, k).windowed(kernel.window_axes).dot_operand(kernel.a, dot.a)
            b = whole.over(k, n).dot_operand(kernel.b, dot.b)
            if not self.scaling:
                acc[0] = hardware.dot_step(dot, a, b, acc[0], is_loaded)
            else:
                part = hardware.dot_step(dot, a, b, e.constant(0, dot.acc).broadcast(shape), is_loaded)
                scale, *initial = map(whole.at({kernel.kept: first}).over(m, n).value, self.scaling)
                for compensation in initial:
                    part += (first % self.scale_group).eq(0).select(compensation, 0)
                acc[0] = part.to(scale.dtype).fma(scale, acc[0])
        return acc[0]

"""A kernel with its schedule chosen, and its launch for one set of run-time dimensions."""

import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from tilewright.core.dims import Sizes, Symbol, evaluate, product, symbols
from tilewright.engine.memory_plan import Places
from tilewright.gpu import nibbles
from tilewright.gpu.attention import Forward
from tilewright.gpu.attention_backward import Backward
from tilewright.gpu.code import ALIGNMENT, Address, Code, Descriptor, Facts, Number, Scalar, Schedule
from tilewright.gpu.contract import Gemm
from tilewright.gpu.device import Device, descriptor_maker
from tilewright.gpu.nest import Nest
from tilewright.gpu.serial import InOrder
from tilewright.gpu.target import Target
from tilewright.kernels.attention import Attention, AttentionBackward, OverScores
from tilewright.kernels.plan import Contract, Kernel
from tilewright.kernels.repeat import STEP, groups
from tilewright.kernels.serial import Serial

_MAX_32_BIT = (1 << 31) - (1 << 20)  # with room for the lanes beyond the end
_ADDRESSES = 1 << 64
_ANYWHERE = 256  # an address for an empty tensor's descriptor, which is never followed


class Generator(Protocol):
    """Chooses schedules for one kernel, and prints it under any of them. Neither needs Triton or a GPU."""

    def schedules(self) -> list[Schedule]: ...

    def code(self, schedule: Schedule, facts: Facts) -> Code: ...


class Step(NamedTuple):
    """Lacks only what lies in a call's `bases`: addresses and host scalars."""

    launch: Callable[..., None]
    arguments: list[Any]
    addresses: list[tuple[int, int, int]]  # position, slot and offset
    scalars: list[tuple[int, int]]
    descriptors: list[tuple[int, int, int]]

    def run(self, bases: Sequence[Any], stream: int) -> None:
        arguments = self.arguments.copy()
        for position, slot, offset in self.addresses:
            arguments[position] = (bases[slot] + offset) % _ADDRESSES  # an empty tensor lies at 0, and may be flipped
        for position, slot in self.scalars:
            arguments[position] = bases[slot]
        for position, slot, offset in self.descriptors:
            arguments[position] = arguments[position](bases[slot] + offset or _ANYWHERE)
        self.launch(*arguments, stream=stream)


class Launch:
    def __init__(self, kernel: Kernel, device: Device) -> None:
        self.kernel, self.device = kernel, device
        self.generator = generator_for(kernel, device.target)
        self.schedules = self.generator.schedules()  # the one to use comes first
        self._buffers, self._symbols = frozenset(kernel.buffers()), symbols(kernel.dims())
        self.code = functools.cache(self.generator.code)

    def facts(self, call: Facts, sizes: Sizes | None) -> Facts:
        """Those of a call that concern this kernel."""
        kernel, buffers = self.kernel, self._buffers
        reaches = [8 * place.buffer.nbytes // place.dtype.bits for place in kernel.places()]
        kept = kernel.sizes[: kernel.kept]
        reaches += [product(kept), 0 if isinstance(kernel, OverScores) else product(kernel.sizes[len(kept) :])]
        is_wide = max(abs(evaluate(reach, sizes)) for reach in reaches) > _MAX_32_BIT
        return Facts(call.scalars & buffers, call.unaligned & buffers, call.aligned & self._symbols, is_wide)

    def compiled(self, facts: Facts) -> Code:
        """With the first schedule that the device has room for."""
        last = self.schedules[-1]._replace(stages=1, tma=False)
        codes = (self.code(schedule, facts) for schedule in self.schedules)
        return next((code for code in codes if self.device.fits(code.source)), None) or self.code(last, facts)

    def step(self, code: Code, sizes: Sizes | None, places: Places) -> Step | None:
        """None if there is nothing to do."""
        if (programs := evaluate(code.programs, sizes)) <= 0:
            return None
        step = Step(self.device.launcher(code.source, programs), [], [], [], [])

        def place(address: Address) -> tuple[int, int, int]:
            slot, start = places[address.buffer]
            return len(step.arguments), slot, start + evaluate(address.offset, sizes)

        for argument in code.arguments:
            known: Any = None
            match argument:
                case Address():
                    step.addresses.append(place(argument))
                case Number(dim):
                    known = evaluate(dim, sizes)
                case Scalar(buffer):
                    step.scalars.append((len(step.arguments), places[buffer][0]))
                case Descriptor(address, shape, strides, block_shape):
                    step.descriptors.append(place(address))
                    extents = [evaluate(dim, sizes) or 1 for dim in shape]
                    steps = [evaluate(dim, sizes) or ALIGNMENT for dim in strides]
                    known = descriptor_maker(address.dtype, extents, steps, list(block_shape))
            step.arguments.append(known)
        return step


def generator_for(kernel: Kernel, target: Target) -> Generator:
    if isinstance(kernel, Contract):
        gemm = Gemm(kernel, target)
        return nibbles.NibbleGemm(kernel, target) if nibbles.suits(gemm) else gemm
    if isinstance(kernel, Serial):
        return InOrder(kernel, target)
    if isinstance(kernel, Attention):
        return Forward(kernel, target)
    return Backward(kernel, target) if isinstance(kernel, AttentionBackward) else Nest(kernel, target)


class Stretch:
    """`launches` has each by its kernel's number in the plan."""

    def __init__(self, launches: Mapping[int, Launch], measured: Collection[Symbol]) -> None:
        self._launches, self.stop = launches, max(launches) + 1
        kernels = [launch.kernel for launch in launches.values()]
        dims = [dim for kernel in kernels for dim in (*kernel.dims(), *(each.nbytes for each in kernel.buffers()))]
        used = symbols([*dims, *(kernel.repeat.count for kernel in kernels if kernel.repeat)])
        self.measured = [symbol for symbol in measured if symbol in used]

    def steps(self, facts: Facts, sizes: Sizes, places: Places) -> list[tuple[int, Step]]:
        """With each Repeat unrolled."""
        numbers, launches = zip(*self._launches.items())
        codes = [launch.compiled(launch.facts(facts, sizes)) for launch in launches]
        steps = []
        for group in groups([launch.kernel for launch in launches]):
            repeat = launches[group[0]].kernel.repeat
            for turn, n in itertools.product(range(evaluate(repeat.count, sizes) if repeat else 1), group):
                if step := launches[n].step(codes[n], {**sizes, STEP: turn}, places):
                    steps.append((numbers[n], step))
        return steps


def stretches(launches: Mapping[int, Launch], measured: Collection[Symbol]) -> dict[int, Stretch]:
    """By the number of the first kernel. A marker has no launch, and so leaves a gap in the numbers."""
    found = {}
    for first in (number for number in launches if number - 1 not in launches):
        numbers = itertools.takewhile(launches.__contains__, itertools.count(first))
        found[first] = Stretch({number: launches[number] for number in numbers}, measured)
    return found

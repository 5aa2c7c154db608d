"""What the compiler needs of the CPU and of a GPU alike. It reaches an engine through nothing else."""

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextvars import Context, ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from tilewright.core.arrays import Array
from tilewright.core.desc import MAX_ELEMENTS, Desc
from tilewright.core.devices import HOST
from tilewright.core.dims import Dim, Sizes, Symbol, evaluate, product
from tilewright.core.errors import OverCapacity, invalid
from tilewright.core.locks import imported
from tilewright.core.memory import Data
from tilewright.engine.memory_plan import MemoryPlan
from tilewright.kernels.formula import Buffer
from tilewright.kernels.plan import Kernel, TargetInfo
from tilewright.kernels.view import View

# Which products are timed. The CPU leaves "large" ones to its model, which is seldom far off.
Tuning = Literal["none", "large", "all"]
# What a run returns. After MISMATCH (arrays unlike those it was bound for) and OVERLAP, no kernel has run.
DONE, MISMATCH, OVERLAP = 0, -1, -2
WHOLE, DEFERRED = -1, -2  # in place of a task's number: all of a step, and instructions that choose or bind steps
MAX_SPANS = 1 << 20  # in a timeline
# Targets that tests put in place of the processor's own. They are part of the key of every cached Program.
overrides: list[Any] = []
# A long run on the CPU calls it now and then, and stops if it raises.
stop_check: ContextVar[Callable[[], object]] = ContextVar("stop_check")


@dataclass(frozen=True)
class KernelInfo:
    """One kernel of a Program: its kind, the operations that it computes and the instruction set that it runs on."""

    name: str
    ops: tuple[str, ...]
    isa: str
    _codes: Sequence[Any] = field(repr=False)
    _assembly: Callable[[Any], str] = field(repr=False)

    def asm(self) -> str:
        """Returns its assembly."""
        return "\n".join(map(self._assembly, self._codes))


class Runs:
    """What the buffer RUN starts with at each call, for the engines that run from Python."""

    def __init__(self) -> None:
        self._count, self._entropy = itertools.count(), int.from_bytes(os.urandom(8), signed=True)
        self._unfinished: list[int] = []

    @contextlib.contextmanager
    def one(self) -> Iterator[tuple[int, int, int]]:
        """A run that must start again keeps its number."""
        try:
            number = self._unfinished.pop()
        except IndexError:
            number = next(self._count)
        try:
            yield number, self._entropy, 0
        except OverCapacity:
            self._unfinished.append(number)
            raise


class Conditions(NamedTuple):
    """Of a call, beyond its arguments' layouts."""

    scalars: Collection[Buffer] = ()  # the arguments that come as Python numbers
    bounds: Mapping[Buffer, Symbol] = {}  # those of them whose values are sizes
    gaps: Mapping[Dim, str] = {}  # what must not be negative, and the message that says so


NO_CONDITIONS = Conditions()


class Spans(NamedTuple):
    """Of one run on the CPU."""

    seconds: list[float]  # of each kernel
    rows: Array  # a kernel, a task, a thread, and two times as `time.monotonic_ns` has them
    threads: dict[int, str]  # their names
    lost: int  # rows that there was no room for


class Bound(Protocol):
    """Kernels that are ready to run, for one set of run-time dimensions."""

    nbytes: int  # that it holds

    def fits(self, inputs: Sequence[Any]) -> bool:
        """A quick test, before any result is allocated. `run` may still refuse them."""

    def run(self, arrays: Sequence[Any]) -> int:
        """For a user's own arrays, which may be anything."""

    def run_checked(self, arrays: Sequence[Data], may_overlap: bool = False) -> int: ...

    def time_steps(self, arrays: Sequence[Data]) -> list[float]: ...


class Runnable(Protocol):
    def bind(self, sizes: Sizes, threads: int) -> Bound: ...

    @property
    def symbols(self) -> Sequence[Symbol]:
        """Those whose values `solve` gives."""

    def solve(self, inputs: Sequence[Any]) -> tuple[int, ...] | None:
        """Finds the sizes in a user's own arrays, which may be anything."""


class Executable(Runnable, Protocol):
    """With the kernels that it was made from."""

    @property
    def kernels(self) -> Sequence[Kernel]: ...

    @property
    def image(self) -> Any:
        """On the CPU, what can be stored of it: a Runnable that pickles, with its `constants`."""

    @property
    def memory(self) -> MemoryPlan: ...

    def kernel_infos(self) -> tuple[KernelInfo, ...]: ...


class Machine(Hashable, Protocol):
    device: str  # where its data lies
    statistics: Counter[str]  # how many of its kernels were "compiled" and how many came "from disk", so far

    @property
    def target_info(self) -> TargetInfo: ...

    @property
    def cache_key(self) -> object:
        """All of the machine that decides a program's code and its bits."""

    @property
    def folding(self) -> "Machine":
        """The one that computes and packs constants for it. That is itself, unless it is another processor."""

    def threads(self) -> int:
        """How many would share each kernel of a call made now."""

    def with_prepack(self, kernel: Kernel) -> list[Kernel]: ...

    def executable(
        self,
        kernels: Sequence[Kernel],
        arguments: Sequence[View],
        resident: Mapping[Buffer, Any],
        conditions: Conditions = NO_CONDITIONS,
        tune: Tuning = "none",
    ) -> Executable:
        """`resident` has flat bytes."""

    def constants(self, sizes: Sequence[int]) -> list[Any]:
        """Flat bytes of zeros for each. Any may outlive the others, in a program that shares it."""

    def allocator(self, desc: Desc, for_torch: bool = False) -> Callable[[], Any]:
        """Makes a result as users get it: an array or a tensor, or a Memory for what neither can hold."""


def machine_for(device: str) -> Machine:
    """Engines are found by name, so that the GPU's, which is slow to import, loads only when it is needed."""
    engine = imported(f"tilewright.{'cpu' if device == HOST else 'gpu'}.machine")
    machine: Machine = engine.machine_of(device)
    return machine


def with_own_threads(owner: object, count: int) -> Context:
    """A context in which the CPU uses a pool of `count` threads, which is `owner`'s alone for as long as that lives."""
    context: Context = imported("tilewright.cpu.runtime.threads").with_own_pool(owner, count)
    return context


def check_size(desc: Desc) -> None:
    if max(evaluate(product(desc.shape)), desc.nbytes) > MAX_ELEMENTS:
        raise invalid("program: result", "at most 2**56 elements", desc.shape)

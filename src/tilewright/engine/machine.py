"""What the compiler needs of the CPU and of a GPU alike. It reaches an engine through nothing else."""

import importlib
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from tilewright.core.desc import MAX_ELEMENTS, Desc
from tilewright.core.devices import HOST
from tilewright.core.dims import Sizes, evaluate, product
from tilewright.core.errors import invalid
from tilewright.core.memory import Data
from tilewright.engine.memory_plan import MemoryPlan
from tilewright.kernels.formula import Buffer
from tilewright.kernels.plan import Kernel, TargetInfo
from tilewright.kernels.view import View

# Which products are timed. The CPU leaves "large" ones to its model, which is seldom far off.
Tuning = Literal["none", "large", "all"]
# What a run returns. After MISMATCH (arrays unlike those it was bound for) and OVERLAP, no kernel has run.
DONE, MISMATCH, OVERLAP = 0, -1, -2
# Targets that tests put in place of the processor's own. They are part of the key of every cached Program.
overrides: list[Any] = []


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


class Bound(Protocol):
    """Kernels that are ready to run, for one set of run-time dimensions."""

    def run(self, arrays: Sequence[Any]) -> int:
        """For a user's own arrays, which may be anything."""

    def run_checked(self, arrays: Sequence[Data], may_overlap: bool = False) -> int: ...

    def time_steps(self, arrays: Sequence[Data]) -> list[float]: ...


class Runnable(Protocol):
    @property
    def kernels(self) -> Sequence[Kernel]: ...

    @property
    def memory(self) -> MemoryPlan: ...

    def kernel_infos(self) -> tuple[KernelInfo, ...]: ...

    def bind(self, sizes: Sizes, threads: int) -> Bound: ...


class Machine(Hashable, Protocol):
    device: str  # where its data lies
    target_info: TargetInfo
    statistics: Counter[str]  # how many of its kernels were "compiled" and how many came "from disk", so far

    def threads(self) -> int:
        """How many would share each kernel of a call made now."""

    def with_prepack(self, kernel: Kernel) -> list[Kernel]: ...

    def executable(
        self,
        kernels: Sequence[Kernel],
        arguments: Sequence[View],
        resident: Mapping[Buffer, Any],
        scalars: Collection[Buffer] = (),
        tune: Tuning = "none",
    ) -> Runnable:
        """`resident` has flat bytes, and `scalars` are the arguments that come as Python numbers."""

    def empty(self, nbytes: int) -> Any:
        """Flat bytes."""

    def allocator(self, desc: Desc, for_torch: bool = False) -> Callable[[], Any]:
        """Makes a result as users get it: an array or a tensor, or a Memory for what neither can hold."""


def machine_for(device: str) -> Machine:
    """Engines are found by name, so that the GPU's, which is slow to import, loads only when it is needed."""
    engine = importlib.import_module(f"tilewright.{'cpu' if device == HOST else 'gpu'}.machine")
    machine: Machine = engine.machine_of(device)
    return machine


def check_size(desc: Desc) -> None:
    if max(evaluate(product(desc.shape)), desc.nbytes) > MAX_ELEMENTS:
        raise invalid("program: result", "at most 2**56 elements", desc.shape)

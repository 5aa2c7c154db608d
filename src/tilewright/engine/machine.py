"""What the compiler needs of the CPU and of a GPU alike."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from tilewright.core.desc import Desc
from tilewright.core.dims import Sizes
from tilewright.core.memory import Data
from tilewright.kernels.formula import Buffer
from tilewright.kernels.plan import Kernel, TargetInfo
from tilewright.kernels.view import View

# Which products are timed. The CPU leaves "large" ones to its model, which is seldom far off.
Tuning = Literal["none", "large", "all"]


@dataclass(frozen=True)
class KernelInfo:
    name: str
    ops: tuple[str, ...]
    isa: str
    _codes: Sequence[Any] = field(repr=False)
    _assembly: Callable[[Any], str] = field(repr=False)

    def asm(self) -> str:
        return "\n".join(map(self._assembly, self._codes))


class Bound(Protocol):
    """Kernels that are ready to run, for one set of run-time dimensions. They return the runner's statuses."""

    def run(self, arrays: Sequence[Any]) -> int:
        """For a user's own arrays, which may be anything."""

    def run_checked(self, arrays: Sequence[Data], may_overlap: bool = False) -> int: ...

    def time_steps(self, arrays: Sequence[Data]) -> list[float]: ...


class Runnable(Protocol):
    @property
    def kernels(self) -> Sequence[Kernel]: ...

    @property
    def is_written(self) -> Sequence[bool]:
        """Of each argument."""

    def kernel_infos(self) -> tuple[KernelInfo, ...]: ...

    def bind(self, sizes: Sizes, threads: int) -> Bound: ...


class Machine(Hashable, Protocol):
    @property
    def device(self) -> str:
        """Where its data lies."""

    @property
    def target_info(self) -> TargetInfo: ...

    def with_packing(self, kernel: Kernel) -> list[Kernel]: ...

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

    def allocator(self, desc: Desc) -> Callable[[], Any]:
        """Makes a result as users get it: an array, or a Memory for what no array can hold."""

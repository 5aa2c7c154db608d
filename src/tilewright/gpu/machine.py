"""A GPU, as the compiler sees it."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.core import devices, tensors
from tilewright.core.desc import Desc
from tilewright.core.memory import Memory
from tilewright.engine.machine import NO_CONDITIONS, Conditions, Tuning, check_size
from tilewright.gpu.device import Device
from tilewright.gpu.executable import GpuExecutable
from tilewright.kernels.formula import Buffer
from tilewright.kernels.plan import Kernel
from tilewright.kernels.view import View


class GpuMachine:
    def __init__(self, gpu: Device) -> None:
        self.gpu, self.device, self.target_info = gpu, gpu.name, gpu.target.target_info
        self.statistics, self.folding, self.cache_key = Counter[str](), self, gpu.target

    def threads(self) -> int:
        return 1

    def with_prepack(self, kernel: Kernel) -> list[Kernel]:
        return [kernel]

    def executable(
        self,
        kernels: Sequence[Kernel],
        arguments: Sequence[View],
        resident: Mapping[Buffer, Any],
        conditions: Conditions = NO_CONDITIONS,
        tune: Tuning = "none",
    ) -> GpuExecutable:
        self.statistics["compiled"] += len(kernels)  # Triton does not say which it found in its own cache
        return GpuExecutable(kernels, arguments, resident, self.gpu, frozenset(conditions.scalars), tune)

    def empty(self, nbytes: int) -> Any:
        return devices.empty(nbytes, self.device)

    def constants(self, sizes: Sequence[int]) -> list[Any]:
        return [self.empty(nbytes).zero_() for nbytes in sizes]

    def allocator(self, desc: Desc, for_torch: bool = True) -> Callable[[], Any]:
        check_size(desc)
        nbytes, dtype, torch = desc.nbytes, tensors.tensor_type(desc), devices.needed("torch", self.device)
        if dtype is None:
            return lambda: Memory(desc, self.empty(nbytes) if desc.is_dense else self.empty(nbytes).zero_())
        if not desc.is_dense:
            return lambda: devices.strided(self.empty(nbytes).zero_(), desc)
        make = functools.partial(
            torch.empty_strided, desc.shape, desc.strides, dtype=dtype, device=torch.device(self.device)
        )

        def allocate() -> Any:
            try:
                return make()
            except torch.OutOfMemoryError as error:
                raise devices.too_little_memory(nbytes, self.device) from error

        return allocate


@functools.cache
def _machine(device: str) -> GpuMachine:
    return GpuMachine(Device(device))


def machine_of(device: str) -> GpuMachine:
    return _machine(devices.resolved(device, "compile: engine"))

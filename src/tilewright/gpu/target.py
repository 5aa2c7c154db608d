"""The GPU that code is generated for."""

from typing import NamedTuple

from tilewright.gpu import hardware, nvidia
from tilewright.kernels.plan import TargetInfo


class Target(NamedTuple):
    backend: str  # the first three are Triton's GPUTarget
    arch: int | str
    warp_size: int
    processors: int
    shared_bytes: int  # that one program may use

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, such as 90, or 0 for another maker's GPU."""
        return int(self.arch) if self.backend == "cuda" else 0

    @property
    def name(self) -> str:
        return f"sm_{self.capability}" if self.capability else self.backend

    @property
    def has_tma(self) -> bool:
        return self.capability >= nvidia.TMA_SINCE

    @property
    def target_info(self) -> TargetInfo:
        """Weights lie with K innermost, which the matrix units take in every type."""
        dots = [dot for dot in hardware.DOTS if dot != hardware.TF32 or self.capability >= nvidia.TF32_SINCE]
        return TargetInfo(dots, lambda acc, n: 1, reads_any_stride=True, square=128)

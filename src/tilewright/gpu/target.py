"""What code is generated for."""

from typing import Any, NamedTuple

from tilewright.gpu import hardware, nvidia
from tilewright.kernels.plan import TargetInfo


class Target(NamedTuple):
    triton: Any  # its GPUTarget
    processors: int
    shared_bytes: int  # that one program may use

    @property
    def name(self) -> str:
        return f"sm_{number}" if (number := nvidia.generation(self.triton)) else str(self.triton.backend)

    @property
    def copies_tiles(self) -> bool:
        return nvidia.copies_tiles(self.triton)

    @property
    def target_info(self) -> TargetInfo:
        """Weights lie with their depth innermost, which the matrix units take in every type."""
        dots = [dot for dot in hardware.DOTS if dot != hardware.TF32 or nvidia.has_tf32(self.triton)]
        return TargetInfo(dots, lambda total, columns: 1, reads_any_stride=True, square=128)

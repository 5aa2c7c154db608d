"""One primitive's forward or backward pass, in terms that favour neither side."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks.problems.tensors import Tensor

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Pass:
    """It is a backward pass if it names `gradients`. Each side may lay out the images as suits it."""

    name: str
    operation: str  # a function of tilewright's
    inputs: Mapping[str, Tensor]  # its arrays in order, by oneDNN's names
    dst: Tensor
    keywords: Mapping[str, Any] = field(default_factory=dict)
    gradients: tuple[str, ...] = ()  # of these inputs
    rereads: tuple[str, ...] = ()  # what any backward pass must read of the forward one's tensors
    flops: int = 0
    keeps_layouts: bool = False  # both sides read and write the images as they are given

    arithmetic, rotates = "f32", False

    @property
    def tolerance(self) -> float:
        """Sums in another order, and a rounding or two."""
        if self.dst.is_integer:
            return 0.01
        return 1e-4 + 2 * float(self.dst.limits.eps)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {**self.inputs, "dst": self.dst}

    @property
    def nbytes(self) -> int:
        """The least that must be read and written."""
        names = ("dst", *self.rereads, *self.gradients) if self.gradients else self.tensors
        return sum(self.tensors[name].nbytes for name in names)

    @property
    def has_free_layout(self) -> bool:
        return len(self.dst.shape) == 4 and self.operation != "reorder" and not self.keeps_layouts

    def operands(self) -> Arrays:
        rng = np.random.default_rng(0)
        tensors = {**self.inputs, "diff_dst": self.dst} if self.gradients else self.inputs
        arrays = {name: tensor.random(rng).values for name, tensor in tensors.items()}
        if self.gradients and self.operation == "rms_norm":
            # oneDNN subtracts each row's mean of scale * diff_dst, which the true gradient does not. Here it is 0.
            diff, scale = arrays["diff_dst"], arrays["scale"]
            diff -= np.outer(diff @ scale, scale / (scale @ scale))
        return arrays

    def joined(self, results: Iterable[np.ndarray]) -> np.ndarray:
        """The results as one array. A long sum is scaled down to the order of its terms, lest it hide the others."""
        size = math.prod(self.dst.shape)
        return np.concatenate([np.float32(result).ravel() * math.sqrt(result.size / size) for result in results])

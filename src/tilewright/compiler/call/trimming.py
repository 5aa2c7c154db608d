"""Results whose shapes depend on the data. The kernels write each to a vector that is long enough for any data, and
one more result tells the shapes.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.core.desc import Desc
from tilewright.core.tensors import is_torch
from tilewright.core.tree import leaves, refill


class Trimming(NamedTuple):
    outputs: Any  # values, nested as the function returns them
    ranks: dict[int, int]  # of those that are trimmed, by their number

    def __call__(self, padded: Sequence[Any]) -> Any:
        *results, shapes = padded
        sizes = iter(shapes.tolist())
        for number, rank in self.ranks.items():
            shape, whole = [next(sizes) for _ in range(rank)], results[number]
            part = whole[: math.prod(shape)]
            if 2 * len(part) < len(whole):  # a view would keep all of it alive
                part = part.clone() if is_torch(part) else part.copy()
            results[number] = part.reshape(shape)
        return refill(self.outputs, results)

    def described(self, descs: Sequence[Desc]) -> Any:
        """From the padded results' Descs to the function's."""
        pairs = enumerate(zip(leaves(self.outputs).values(), descs))
        return refill(self.outputs, (Desc.dense(x.shape, x.dtype) if n in self.ranks else d for n, (x, d) in pairs))

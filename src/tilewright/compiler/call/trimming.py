"""Results whose shapes depend on the data. The kernels write each to a vector that is long enough for any data, and
one more result tells the shapes.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.core.desc import Desc
from tilewright.core.dims import Dim
from tilewright.core.tensors import is_torch
from tilewright.core.tree import refill


class Trimming(NamedTuple):
    outputs: Any  # values, nested as the function returns them
    descs: dict[int, Desc]  # of those that are trimmed, by their number
    capacities: tuple[Dim, ...] = ()  # the symbols that bound those sizes which nothing else does

    def trim(self, padded: Sequence[Any]) -> Any:
        *results, shapes = padded
        sizes = iter(shapes.tolist())
        for number, desc in self.descs.items():
            shape, whole = [next(sizes) for _ in desc.shape], results[number]
            part = whole[: math.prod(shape)]
            if 2 * len(part) < len(whole):  # a view would keep all of it alive
                part = part.clone() if is_torch(part) else part.copy()
            results[number] = part.reshape(shape)
        return refill(self.outputs, results)

"""Which op a call of `matmul` means: the dense, the sparse or the grouped product."""

from typing import Any

import numpy as np

from tilewright.core.errors import invalid_kind
from tilewright.core.sparse import Sparse, take_sparse
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.matmul.matmul import GroupedMatmul, Matmul
from tilewright.primitives.matmul.sparse import SparseMatmul


def matrix_product(src: Any, weights: Any, bias: Any = None, group_ends: Any = None) -> Operation:
    if type(src) is not np.ndarray or type(weights) is not np.ndarray:
        src, weights = take_sparse(src, "matmul: src"), take_sparse(weights, "matmul: weights")
        if isinstance(src, Sparse) or isinstance(weights, Sparse):
            if group_ends is not None:
                raise invalid_kind("matmul: group_ends", "none, beside a sparse operand", group_ends)
            return SparseMatmul(src=src, weights=weights, bias=bias)
    if group_ends is None:
        return Matmul(src=src, weights=weights, bias=bias)
    return GroupedMatmul(src=src, weights=weights, bias=bias, group_ends=group_ends)

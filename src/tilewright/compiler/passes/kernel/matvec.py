"""A matrix times a vector becomes a Reduce, which can take in the formula that makes the matrix.

Each element is used once, so a Contract's register tiles would gain nothing.
"""

from tilewright.compiler.passes.kernel.flow import Flow
from tilewright.compiler.passes.kernel.fusing import is_large
from tilewright.compiler.passes.kernel.inverse import is_affine
from tilewright.core.dtypes import F32, F64
from tilewright.kernels.formula import Load
from tilewright.kernels.plan import Contract, Dot, Reduce, Reduction

_PLAIN = Dot(F32, F32, F32), Dot(F64, F64, F64)


def reduce_matvecs(flow: Flow) -> None:
    for number, kernel in [*flow.kernels.items()]:
        if isinstance(kernel, Contract) and _is_matvec(kernel) and is_large(kernel):
            sums = (Reduction("sum", kernel.a * kernel.b),)
            flow.put(
                number, Reduce(sizes=kernel.sizes, reduced=1, reductions=sums, stores=kernel.stores, ops=kernel.ops)
            )


def _is_matvec(kernel: Contract) -> bool:
    if kernel.reduced != 1 or kernel.window_axes or kernel.spans or kernel.repeat or kernel.scale is not None:
        return False
    is_read_in_place = all(isinstance(x, Load) and is_affine(x) for x in (kernel.a, kernel.b))
    return is_read_in_place and kernel.dot in _PLAIN and kernel.sizes[kernel.column] == 1

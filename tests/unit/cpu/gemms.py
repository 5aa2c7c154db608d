"""Contracts written by hand, as the CPU's schedule gets them."""

from tilewright.core.dtypes import F32, U4
from tilewright.cpu.gemm.prepack import with_prepack
from tilewright.cpu.gemm.schedule import tile_for
from tilewright.cpu.target.host import Caches
from tilewright.kernels.conversion import decode, stored_as
from tilewright.kernels.formula import Buffer, Term, accumulator, load
from tilewright.kernels.loops import with_axes_merged
from tilewright.kernels.plan import Contract, Dot, Reduction, Store

FMA = Dot(F32, F32, F32)
CACHES = Caches(32 << 10, 1 << 20, 8 << 20)
M, N, K = range(3)


def strided(dtype, strides, is_constant=False):
    return load(dtype, Buffer(0, is_constant), 0, [Term(axis, 1, stride) for axis, stride in strides.items()])


def contract(sizes, dot, *operands):
    store = Store(strided(dot.acc, {M: sizes[N], N: 1}), accumulator(dot.acc))
    return Contract(
        sizes=sizes, batches=0, reduced=1, reductions=(Reduction.of_products(dot, *operands),), stores=(store,)
    )


def gemm(isa, m, n, k, dot=FMA, is_constant=False, transposed=""):
    """Row-major operands, but for those named in `transposed`."""
    a = strided(dot.a, {M: 1, K: m} if "a" in transposed else {M: k, K: 1})
    b = strided(dot.b, {N: k, K: 1} if "b" in transposed else {N: 1, K: n}, is_constant)
    return with_axes_merged(with_prepack(contract((m, n, k), dot, a, b), isa)[-1])


def four_bit_gemm(isa, m, n, k, group):
    """Weights in panels of 32-bit words, with a scale for each group of K."""
    a = strided(F32, {M: k, K: 1})
    nr = tile_for(contract((m, n, k), FMA, a, a), isa).nr
    terms = Term(N, 1, 8), Term(N, nr, nr * k - 8 * nr), Term(K, 1, 1), Term(K, 8, 8 * nr - 8)
    b = decode(load(stored_as(U4), Buffer(0, is_constant=True), 0, terms), U4).to(F32)
    scale = load(F32, Buffer(0), 0, [Term(N, 1, 1), Term(K, group, n)])
    return with_axes_merged(with_prepack(contract((m, n, k), FMA, a, b, scale), isa)[-1])

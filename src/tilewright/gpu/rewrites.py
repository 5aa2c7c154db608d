"""Kernels that a GPU would run badly as they are, as several that it runs well. Shapes alone decide."""

from dataclasses import replace

from tilewright.core.desc import Desc
from tilewright.core.dims import ceil_div, evaluate, product
from tilewright.core.dtypes import F64
from tilewright.gpu import attention_backward, nibbles
from tilewright.gpu.attention import FEW_QUERIES
from tilewright.gpu.contract import Gemm
from tilewright.gpu.target import Target
from tilewright.kernels.attention import Attention, AttentionBackward
from tilewright.kernels.formula import Load, axes_of
from tilewright.kernels.plan import Contract, Kernel, Map, Reduction
from tilewright.kernels.split import split_by_spans
from tilewright.kernels.view import View

_SHORTEST_SPLIT = 256  # terms


def fitted(kernel: Kernel, target: Target) -> list[Kernel]:
    if isinstance(kernel, AttentionBackward):
        return [*attention_backward.halves(kernel)]
    if isinstance(kernel, Attention):
        return _with_split_kv(kernel, target)
    if isinstance(kernel, Contract):
        packing, kernel = _with_packing(Gemm(kernel, target))
        return [*packing, *_with_split_k(kernel, target)]
    return [kernel]


def _with_packing(gemm: Gemm) -> tuple[list[Kernel], Contract]:
    """The matrix units read straight from memory only what needs no arithmetic, so an operand may be packed first."""
    kernel = gemm.kernel
    if nibbles.suits(gemm):
        pack_a, kernel = nibbles.with_a_packed(kernel)
        return [pack_a], kernel
    is_bare = isinstance(kernel.b, Load) and kernel.b.dtype.bits >= 8
    if is_bare or (kernel.dot.acc is not F64 and (gemm.m <= nibbles.MAX_M or kernel.spans)):
        return [], kernel
    varying = axes_of(kernel.b)
    shape = tuple(extent if axis in varying else 1 for axis, extent in enumerate(kernel.sizes))
    view = View.new(Desc.dense(shape, kernel.b.dtype))
    pack_b = Map(sizes=shape, stores=(view.write_bits(kernel.b),), ops=kernel.ops, repeat=kernel.repeat)
    a, _, *rest = kernel.product(0).operands
    return [pack_b], replace(kernel, reductions=(Reduction.of_products(kernel.dot, a, view.element(), *rest),))


def _with_split_k(kernel: Contract, target: Target) -> list[Kernel]:
    """A long sum with few results would leave most of the processors idle."""
    gemm = Gemm(kernel, target)
    wanted = target.processors * (4 if gemm.m <= 32 else 1)  # a small M waits on memory, which takes more to keep busy
    most = min(gemm.k // (2 * _SHORTEST_SPLIT), evaluate(kernel.sizes[kernel.kept]))
    splits = min(wanted // gemm.programs(128, 128), most)
    if splits < 2 or kernel.spans:
        return [kernel]
    return split_by_spans(kernel, splits, _SHORTEST_SPLIT if kernel.reduced == 1 else 1)


def _with_split_kv(kernel: Attention, target: Target) -> list[Kernel]:
    rows = evaluate(product(kernel.sizes[kernel.batches : kernel.query + 1]))
    programs = evaluate(product(kernel.sizes[: kernel.batches])) * ceil_div(rows, 128)
    keys = kernel.sizes[kernel.key]
    splits = min(2 * target.processors // max(programs, 1), keys // _SHORTEST_SPLIT if isinstance(keys, int) else 32)
    if splits < 2 or kernel.second_pass or not kernel.results or evaluate(kernel.sizes[kernel.query]) >= FEW_QUERIES:
        return [kernel]
    return split_by_spans(kernel, splits, _SHORTEST_SPLIT // 2)

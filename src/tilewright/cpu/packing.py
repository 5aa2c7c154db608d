"""Laying out the right operand of a Contract in panels, one register tile wide."""

from dataclasses import replace

from tilewright.core.desc import Desc
from tilewright.core.dims import evaluate, is_static
from tilewright.core.dtypes import DType
from tilewright.cpu.brgemm import Tile
from tilewright.cpu.isa import Isa
from tilewright.kernels.conversion import computed_as
from tilewright.kernels.formula import ZERO, Expr, axes_of, nodes
from tilewright.kernels.plan import Contract, Fold, Kernel, Map, Panels
from tilewright.kernels.view import View


def panels(isa: Isa, a: DType, b: DType, columns: int) -> Panels:
    common = max(computed_as(a), computed_as(b), key=lambda dtype: (dtype.is_float, dtype.bits))
    return Panels(common, common, Tile.choose(isa, common, columns).width)


def tile_for(kernel: Contract, isa: Isa) -> Tile:
    return Tile.choose(isa, kernel.b.dtype, evaluate(kernel.sizes[kernel.column]))


def is_packed(b: Expr, column: int, depth: int, width: int) -> bool:
    if b.op != "load" or b.operands[0] is not ZERO:
        return False
    return (
        b.detail.stride(column) == 1 and b.detail.divisors(column) == [width] and b.detail.stride(depth) in (0, width)
    )


def with_packing(kernel: Kernel, isa: Isa) -> list[Kernel]:
    """Adds a Map that packs `b` whole, where it is constant, or where its taps and depth do not count as one axis."""
    if not isinstance(kernel, Contract):
        return [kernel]
    b, column, rank, width = kernel.b, kernel.column, len(kernel.sizes), tile_for(kernel, isa).width
    varying = axes_of(b) | {*range(column, rank)}
    shape = tuple(extent if axis in varying else 1 for axis, extent in enumerate(kernel.sizes))
    packed = View.new(Desc.dense(shape, b.dtype, None, ((column, width),)))
    packing = Map(sizes=shape, stores=(packed.write(b),), ops=kernel.ops)
    is_constant = all(buffer.is_constant for buffer in packing.reads()) and is_static(*packing.dims())
    if _is_flat(kernel) and (not is_constant or is_packed(b, column, rank - 1, width)):
        return [kernel]
    return [packing, replace(kernel, folds=(Fold("sum", kernel.a * packed.read()),))]


def _is_flat(kernel: Contract) -> bool:
    axes = [axis for axis in range(kernel.kept, len(kernel.sizes)) if kernel.sizes[axis] != 1]
    if len(axes) <= 1:
        return True
    if kernel.b.op != "load" or nodes([kernel.b], "index") or any(map(kernel.b.detail.divisors, axes)):
        return False
    stride = kernel.b.detail.stride
    return all(stride(outer) == stride(inner) * kernel.sizes[inner] for outer, inner in zip(axes, axes[1:]))

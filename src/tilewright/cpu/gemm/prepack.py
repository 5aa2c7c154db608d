"""Laying out the right operand of a Contract in panels, one register tile wide."""

import functools
import itertools
import math
from dataclasses import replace

from tilewright.core.desc import Desc
from tilewright.core.dims import evaluate, is_static
from tilewright.core.dtypes import DType
from tilewright.cpu.gemm.brgemm import RegisterTile
from tilewright.cpu.gemm.k_packed import in_words
from tilewright.cpu.gemm.small_n import narrow_tile
from tilewright.cpu.target.isa import Isa
from tilewright.kernels.formula import ZERO, Access, Expr, Index, axes_of, nodes_of
from tilewright.kernels.loops import flattened
from tilewright.kernels.plan import Contract, Kernel, Map, Reduction, TargetInfo
from tilewright.kernels.view import View


def target_info(isa: Isa) -> TargetInfo:
    return TargetInfo(isa.dots, functools.partial(_width, isa))


def _width(isa: Isa, total: DType, columns: int) -> int:
    return RegisterTile.choose(isa, total, columns).nr


def tile_for(kernel: Contract, isa: Isa) -> RegisterTile:
    spare = 2 + bool(kernel.dot.widening)  # for `a`, a product, and the ones that widen it
    return RegisterTile.choose(isa, kernel.dot.acc, evaluate(kernel.sizes[kernel.column]), spare)


def values_of(b: Expr, depth: int) -> Expr:
    """The load that `b` is computed from, as opposed to those of its scales and zero points."""

    def sharing(place: Expr) -> float:
        return min((term.divisor for term in place.terms if term.axis == depth), default=math.inf)

    return min(nodes_of(Access, b), key=sharing)


def is_in_panels(b: Expr, column: int, depth: int, width: int) -> bool:
    place = values_of(b, depth)
    steps = [term.stride for term in place.terms if term.axis == depth]
    is_blocked = place.stride(column) == 1 and place.divisors(column) == [width]
    return is_blocked and place.further is ZERO and steps in ([], [width])


def is_bare_along(b: Expr, depth: int) -> bool:
    """Whether it is in memory as it is, with its depths side by side."""
    is_bare = isinstance(b, Access) and b.is_direct
    return is_bare and b.stride(depth) == 1 and not b.divisors(depth)


def with_packing(kernel: Contract, isa: Isa) -> list[Kernel]:
    """Adds a Map that packs `b` whole: where its taps and depth do not count as one axis, and where it is constant,
    unless it lies in panels already and is no larger as it is."""
    is_small = values_of(kernel.b, len(kernel.sizes) - 1).dtype.bits <= kernel.dot.b.bits
    kernel = in_words(kernel, isa)
    b, column, rank, width = kernel.b, kernel.column, len(kernel.sizes), tile_for(kernel, isa).nr
    varying = axes_of(b) | {*range(column, rank)}
    shape = tuple(extent if axis in varying else 1 for axis, extent in enumerate(kernel.sizes))
    is_narrow = narrow_tile(kernel, isa) is not None
    packed = View.new(Desc.dense(shape, b.dtype, None, () if is_narrow else ((column, width),)))
    packing = Map(sizes=shape, stores=(packed.write_bits(b),), ops=kernel.ops)
    is_constant = all(buffer.is_constant for buffer in packing.reads()) and is_static(*packing.dims())
    may_stay = not is_constant or (is_small and is_in_panels(b, column, rank - 1, width))
    if _is_flat(kernel) and (is_bare_along(b, rank - 1) if is_narrow else may_stay):
        return [kernel]
    a, _, *scale = kernel.reductions[0].term.operands
    packing = _in_reading_order(packing, b, range(kernel.kept, rank))
    return [packing, replace(kernel, reductions=(Reduction.of_products(kernel.dot, a, packed.element(), *scale),))]


def _in_reading_order(packing: Map, b: Expr, reduced: range) -> Map:
    """Where taps lie innermost, a loop for each would go through all of `b` again. As one loop, they are transposed."""
    places, run, count = nodes_of(Access, b), list[int](), 1
    strides = {values_of(b, reduced[-1]).stride(axis): axis for axis in reduced}
    while count in strides and isinstance(extent := packing.sizes[strides[count]], int) and extent > 1:
        run.insert(0, strides[count])
        count *= extent
    has_divisors = any(place.divisors(axis) for place in places for axis in run)
    is_plain = not has_divisors and not nodes_of(Index, b)
    return flattened(packing, run) if is_plain and run != sorted(run) else packing


def _is_flat(kernel: Contract) -> bool:
    axes = [axis for axis in range(kernel.kept, len(kernel.sizes)) if kernel.sizes[axis] != 1]
    if len(axes) <= 1:
        return True
    maps = nodes_of(Access, kernel.b)
    if nodes_of(Index, kernel.b) or any(place.divisors(axis) for place in maps for axis in axes):
        return False
    pairs = itertools.product(maps, itertools.pairwise(axes))
    return all(place.stride(outer) == place.stride(inner) * kernel.sizes[inner] for place, (outer, inner) in pairs)

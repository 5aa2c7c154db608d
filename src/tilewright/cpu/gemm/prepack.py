"""Prepacking: laying out the whole of B in panels, NR wide, ahead of the GEMM. For constant weights it runs once."""

import itertools
from dataclasses import replace

from tilewright.core.desc import Desc
from tilewright.core.dims import is_static
from tilewright.cpu.codegen.args import PRIVATE_BYTES
from tilewright.cpu.gemm.flips import with_flips
from tilewright.cpu.gemm.k_packed import k_packed
from tilewright.cpu.gemm.schedule import RegisterTile, is_in_panels, is_stored_along, small_n_tile, tile_for, weights_of
from tilewright.cpu.target import host
from tilewright.cpu.target.isa import Isa
from tilewright.kernels.formula import Expr, Index, Load, axes_of, load, nodes_of
from tilewright.kernels.loops import flattened
from tilewright.kernels.plan import Contract, Kernel, Map, Reduction, TargetInfo
from tilewright.kernels.view import View


def target_info(isa: Isa) -> TargetInfo:
    room = 0 if isa.tile_dots else min(host.caches().l2 // 2, PRIVATE_BYTES // 2)  # a matrix unit's sums depend on M
    return TargetInfo(
        isa.dots, lambda acc, n: RegisterTile.for_gemm(isa, acc, n).nr, cache_bytes=room, cores=host.system.cores()
    )


def with_prepack(kernel: Contract, isa: Isa) -> list[Kernel]:
    """Adds a Map that prepacks B: where its reduced axes do not lie as one K, and where it is constant,
    unless it lies in panels already and is no larger as it is."""
    is_compact = weights_of(nodes_of(Load, kernel.b), len(kernel.sizes) - 1).dtype.bits <= kernel.dot.b.bits
    kernel = k_packed(kernel, isa)
    b, column, rank, nr = kernel.b, kernel.column, len(kernel.sizes), tile_for(kernel, isa).nr
    varying = axes_of(b) | {*range(column, rank)}
    shape = tuple(extent if axis in varying else 1 for axis, extent in enumerate(kernel.sizes))
    is_small_n = small_n_tile(kernel, isa) is not None
    packed = View.new(Desc.dense(shape, b.dtype, None, () if is_small_n else ((column, nr),)))
    packing = Map(sizes=shape, stores=(packed.write_bits(b),), ops=kernel.ops)
    is_constant = all(buffer.is_constant for buffer in packing.reads()) and is_static(*packing.dims())
    may_stay = not is_constant or (is_compact and is_in_panels(b, column, rank - 1, nr))
    if _is_flat(kernel) and not kernel.dot.may_saturate and (is_stored_along(b, rank - 1) if is_small_n else may_stay):
        return [kernel]
    a, _, *scale = kernel.product(0).operands
    packings = [] if _lies_as(b, packed.element()) else [_in_reading_order(packing, b, range(kernel.kept, rank))]
    if packings:
        kernel = replace(kernel, reductions=(Reduction.of_products(kernel.dot, a, packed.element(), *scale),))
    return [*packings, *(with_flips(kernel, tile_for(kernel, isa)) if kernel.dot.may_saturate else [kernel])]


def _lies_as(b: Expr, place: Load) -> bool:
    """Whether packing it to there would copy a whole buffer as it is."""
    if not isinstance(b, Load) or b.buffer.nbytes != place.buffer.nbytes:
        return False
    return b is load(place.dtype, b.buffer, place.offset, place.terms)


def _in_reading_order(packing: Map, b: Expr, reduced: range) -> Map:
    """Where taps lie innermost, a loop for each would go through all of B again. As one loop, they are transposed."""
    places, axes, count = nodes_of(Load, b), list[int](), 1
    strides = {weights_of(places, reduced[-1]).stride(axis): axis for axis in reduced}
    while count in strides and isinstance(extent := packing.sizes[strides[count]], int) and extent > 1:
        axes.insert(0, strides[count])
        count *= extent
    return flattened(packing, axes) if axes != sorted(axes) else packing


def _is_flat(kernel: Contract) -> bool:
    axes = [axis for axis in range(kernel.kept, len(kernel.sizes)) if kernel.sizes[axis] != 1]
    if len(axes) <= 1:
        return True
    places = nodes_of(Load, kernel.b)
    if nodes_of(Index, kernel.b) or any(place.divisors(axis) for place in places for axis in axes):
        return False
    pairs = itertools.product(places, itertools.pairwise(axes))
    return all(place.stride(outer) == place.stride(inner) * kernel.sizes[inner] for place, (outer, inner) in pairs)

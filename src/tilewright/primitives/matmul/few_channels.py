"""Folding the taps of a row into K, so that a first layer's few channels fill the words of a dot instruction.

Three channels and seven taps then take six words, not seven. The last word reads on into the next pixel, against
weights of zero. So this is for integers, where that pixel cannot hold a NaN.
"""

from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Shape, ceil_div, evaluate, is_static
from tilewright.kernels.formula import Affine, Expr, const, loop
from tilewright.kernels.plan import Dot, Store
from tilewright.kernels.view import View
from tilewright.primitives.base.indices import element_at, identity, replaced, varying
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.matmul.dot_operands import Loops

MOST_CHANNELS = 15


def folds_taps(loops: Loops, dot: Dot) -> bool:
    if not loops.window_axes or dot.acc.is_float:
        return False
    along, (taps, channels) = loops.window_axes[-1], loops.sizes[-2:]
    if along.dilation != 1 or not is_static(*along, loops.sizes[along.axis], channels) or evaluate(along.padding) < 0:
        return False
    return taps != 1 and channels % dot.k_pack != 0 and evaluate(channels) <= MOST_CHANNELS


def with_taps_folded(plan: Lowering, a: Expr, b: Expr, loops: Loops, dot: Dot) -> tuple[Expr, Expr, Loops]:
    """Copies of both operands, and loops in which the last window is a part of K."""
    along, (taps, channels), rank = loops.window_axes[-1], loops.sizes[-2:], len(loops.sizes)
    k = ceil_div(taps * channels, dot.k_pack) * dot.k_pack
    folded = loops._replace(sizes=(*loops.sizes[:-2], 1, k), window_axes=loops.window_axes[:-1])

    reach = (loops.sizes[along.axis] - 1) * along.stride + ceil_div(k, channels)
    shape = varying([a], loops.src_sizes, [along.axis, rank - 1])
    source = _zero_padded(
        plan, a, shape, along.axis, along.padding, max(evaluate(reach - along.padding - along.extent), 0)
    )
    strides = replaced((*source.desc.strides[:-1], 1), along.axis, along.stride * channels)
    rows = source.restrided(replaced((*shape[:-1], k), along.axis, loops.sizes[along.axis]), strides)

    shape = varying([b], loops.sizes, [rank - 2, rank - 1])
    weights = View.new(Desc.dense((*shape[:-2], 1, k), b.dtype))
    by_tap = weights.restrided(shape, (*weights.desc.strides[:-2], channels, 1))
    plan.add_map(shape, by_tap.write_bits(b))
    _clear(plan, weights, rank - 1, taps * channels, k)
    return rows.element(), weights.element(), folded


def _zero_padded(plan: Lowering, formula: Expr, shape: Shape, axis: int, before: Dim, after: Dim) -> View:
    """A dense copy, with zeros on either side along one axis."""
    end = before + shape[axis]
    view = View.new(Desc.dense(replaced(shape, axis, end + after), formula.dtype))
    plan.add_map(shape, Store(element_at(view, _shifted(len(shape), axis, before)), formula))
    _clear(plan, view, axis, 0, before)
    _clear(plan, view, axis, end, end + after)
    return view


def _clear(plan: Lowering, view: View, axis: int, start: Dim, stop: Dim) -> None:
    if start != stop:
        place = element_at(view, _shifted(view.desc.ndim, axis, start))
        plan.add_map(replaced(view.shape, axis, stop - start), Store(place, const(0, place.dtype)))


def _shifted(rank: int, axis: int, by: Dim) -> tuple[Affine, ...]:
    return replaced(identity(rank), axis, loop(axis) + by)

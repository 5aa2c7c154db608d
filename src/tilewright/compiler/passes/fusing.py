"""What the two ways of fusing share: putting a stored formula for a load of it, and judging the outcome."""

from tilewright.compiler.passes.flow import Flow
from tilewright.core.dims import Shape
from tilewright.core.dtypes import F32
from tilewright.kernels.conversion import decode, encode
from tilewright.kernels.formula import Expr, axes_of, nodes
from tilewright.kernels.plan import Kernel

MOST_PARTS = 512  # of a kernel's formulas, which bounds the time to fuse and to compile it
MOST_STREAMS = 16  # with more, addresses spill and prefetching fails
NEIGHBOURS = 16  # elements that an engine wants to find side by side
_ENCODING_PARTS = 12


def forwarded(flow: Flow, place: Expr, stored: Expr, is_last_use: bool) -> dict[Expr, Expr]:
    """What stands for `place`, where `stored` would have been. A rounding goes only if nobody else sees it."""
    given = {place: stored}
    if is_last_use and (dtype := flow.roundings.get(place.detail.buffer)):
        for part in nodes([stored])[-_ENCODING_PARTS:]:
            if part.dtype is F32 and encode(part, dtype) is stored:
                given[decode(place, dtype)] = part
    return given


def is_sound(kernel: Kernel) -> bool:
    """Whether it is small enough, and reads nothing that it may have overwritten."""
    loads, written = kernel.loads(), kernel.writes()
    is_in_place = any(place.detail.buffer in written for place in loads)
    if is_in_place and (len(kernel.stores) > 1 or kernel.overwrites_its_input()):
        return False
    streams = sum(len(place.detail.terms) > 0 for place in loads) + len(kernel.stores) - 1
    return streams <= MOST_STREAMS and len(nodes(kernel.formulas())) <= MOST_PARTS


def unit_axis(place: Expr, sizes: Shape) -> int | None:
    return next((axis for axis, extent in enumerate(sizes) if extent != 1 and place.detail.stride(axis) == 1), None)


def runs_along(place: Expr, axis: int | None) -> bool:
    """Whether neighbours along `axis` lie side by side, or are one element."""
    if axis is None:
        return True
    is_even = all(divisor % NEIGHBOURS == 0 for divisor in place.detail.divisors(axis))
    return place.detail.stride(axis) in (0, 1) and is_even and axis not in axes_of(place.operands[0])

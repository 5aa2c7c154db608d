"""When a kernel's stores should go past the caches."""

from tilewright.core.dims import evaluate, product
from tilewright.cpu.target import host
from tilewright.kernels.formula import Load, axes_of
from tilewright.kernels.plan import Kernel

_SHARE = 0.6  # of the L3 cache, that one kernel can count on


def outgrows_the_cache(kernel: Kernel, axis: int, lanes: int, caches: host.Caches) -> bool:
    """Whether its first result, in whole vectors along `axis`, would only push out what is still to be read."""
    target = kernel.stores[0].place
    is_plain = target.stride(axis) == 1 and not target.divisors(axis) and target.is_regular
    if not is_plain or lanes * target.dtype.bits < 256 or target.buffer in kernel.reads():
        return False

    def nbytes(place: Load) -> int:
        visited = place.dtype.bits * evaluate(product(kernel.sizes[own] for own in axes_of(place))) // 8
        return min(visited, evaluate(place.buffer.nbytes))  # windows overlap

    return kernel.sizes[axis] % lanes == 0 and sum(map(nbytes, [target, *kernel.loads()])) > _SHARE * caches.l3

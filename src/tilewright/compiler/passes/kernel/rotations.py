"""A rotation, as by `np.roll`, is two copies into one buffer. As one Map with masked loads, it can be inlined."""

from dataclasses import replace

from tilewright.compiler.passes.kernel.flow import Flow
from tilewright.compiler.passes.kernel.fusing import is_large, is_plain, is_single_map
from tilewright.compiler.passes.kernel.inverse import is_affine
from tilewright.core.dims import Dim
from tilewright.kernels.formula import Expr, Load, index, load, loop, nodes_of, reindex, size
from tilewright.kernels.plan import Kernel, Store


def merge_rotations(flow: Flow) -> None:
    for buffer, writers in [*flow.writers.items()]:
        if len(writers) != 2 or buffer in flow.external or buffer in flow.plan.overwritten or buffer.is_constant:
            continue
        first, second = writers
        if not all(is_plain(flow.kernels[n]) for n in flow.readers[buffer]) or not flow.can_move(first, second):
            continue
        if (merged := _merged(flow.kernels[first], flow.kernels[second])) and is_large(merged):
            flow.take(first)
            flow.put(second, merged)


def _merged(head: Kernel, tail: Kernel) -> Kernel | None:
    if not all(map(_is_copy, (head, tail))) or head.reads() != tail.reads() or len(head.sizes) != len(tail.sizes):
        return None
    if 0 in tail.sizes:
        return head
    target = head.stores[0].place
    for axis, cut in enumerate(head.sizes):
        sizes = (*head.sizes[:axis], cut + tail.sizes[axis], *head.sizes[axis + 1 :])
        at = [loop(n) + (-cut if n == axis else 0) for n in range(len(sizes))]
        rest, second = reindex(tail.stores[0], at)
        if rest is target and all(n == axis or extent == sizes[n] for n, extent in enumerate(tail.sizes)):
            parts = [*zip(nodes_of(Load, head.stores[0].value) + nodes_of(Load, second), (cut, tail.sizes[axis]))]
            value = _either(index(axis) < size(cut), parts, axis, is_inner=target.stride(axis) == 1)
            return replace(head, sizes=sizes, stores=(Store(target, value),))
    return None


def _is_copy(kernel: Kernel) -> bool:
    return is_single_map(kernel) and all(isinstance(x, Load) and is_affine(x) for x in kernel.stores[0])


def _either(is_first: Expr, parts: list[tuple[Load, Dim]], axis: int, is_inner: bool) -> Expr:
    """From the two sources and their lengths. Between rows it chooses an address, and within a row it masks them."""
    terms, others = ([term for term in x.terms if term.axis != axis] for x, _ in parts)
    if not is_inner and terms == others:
        offsets = (index(axis) * size(x.stride(axis)) + size(x.offset) for x, _ in parts)
        return load(parts[0][0].dtype, parts[0][0].buffer, 0, terms, is_first.select(*offsets))
    # A mask would make a gather of a single element.
    sides = zip(parts, (is_first, ~is_first))
    return is_first.select(*(x if n == 1 and not x.stride(axis) else x.only_where(mask) for (x, n), mask in sides))

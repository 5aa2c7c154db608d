"""Fusing a Map into the kernel that reads it, which then computes its formula and loads nothing."""

from dataclasses import replace

from tilewright.compiler.passes.kernel.deferred import Deferred, deferred, expanded, most_nodes
from tilewright.compiler.passes.kernel.flow import Flow
from tilewright.compiler.passes.kernel.fusing import MAX_NODES, forwarded, is_contiguous, is_legal, is_reused, unit_axis
from tilewright.compiler.passes.kernel.inverse import RowMajorMap, position, split_for
from tilewright.core.dims import evaluate, product
from tilewright.kernels.formula import Buffer, Expr, Load, axes_of, nodes, nodes_of, rewrite
from tilewright.kernels.plan import Kernel, Map, Reduce, stages

FREE = 2  # operations that cost less than a load from memory
CHEAP = 16  # those that may be done again in each pass over a row
_WORK = {"load": 0, "const": 0, "size": 0, "convert": 0, "bitcast": 0, "div": 6, "rem": 6, "sqrt": 6}  # else 1


def inline_generators(flow: Flow) -> None:
    """What is made of indices and scalars alone, such as a causal mask, would otherwise be folded into a table."""
    for number in sorted(flow.kernels):
        if not any(place.terms for place in flow.loads[number]) and product(flow.kernels[number].sizes) != 1:
            _inline(flow, number, may_repeat=True, is_generator=True)


def inline(flow: Flow, may_repeat: bool = False) -> None:
    """From the last kernel back, so that the branches from a shared value have met again when its turn comes."""
    for number in sorted(flow.kernels, reverse=True):
        _inline(flow, number, may_repeat)
    for number, kernel in [*flow.kernels.items()]:
        if any(isinstance(formula, Deferred) for formula in kernel.formulas()):
            flow.put(number, expanded(kernel))


def inline_into_passes(flow: Flow) -> None:
    """A short formula that found no better place goes into a Reduce, even one that works it out several times."""
    inline(flow, may_repeat=True)


def _inline(flow: Flow, number: int, may_repeat: bool, is_generator: bool = False) -> None:
    kernel = flow.kernels[number]
    if type(kernel) is not Map or len(kernel.stores) != 1:
        return
    [(target, value)] = kernel.stores
    if value is target:  # as Python's `x[1:] += y` ends with
        flow.take(number)
        return
    buffer = target.buffer
    readers = [*flow.readers[buffer]]
    if buffer in flow.external or flow.producer(buffer) is None:
        return
    if not all(_takes_formulas(flow.kernels[reader]) for reader in readers):
        return
    if not is_generator and any(map(flow.is_constant, readers)):  # small and common kernels are quicker to compile
        return
    work = sum(_WORK.get(node.op, 1) for node in nodes([value]))
    is_scalar = product(kernel.sizes) == 1 and not flow.is_constant(number)
    is_free = is_scalar or (work <= (CHEAP if is_generator else FREE) and _reads_no_more(flow, number))
    if not is_free and flow.is_constant(number):
        return
    if len(readers) > 1:
        # The parts of a split reduction, for one, read it once between them.
        is_once = sum(_visits(flow.kernels[reader], buffer) for reader in readers) <= evaluate(product(kernel.sizes))
        if buffer in flow.roundings or not (is_once or (is_free and _is_outer(flow, number))):
            return
    if (row_major := RowMajorMap.of(kernel, target)) is None:
        return
    found = [_into(flow, row_major, flow.kernels[n], is_free, may_repeat and work <= CHEAP) for n in readers]
    for reader, fused in zip(readers, found):  # with none, it only goes
        if fused is None or None in found or not flow.can_move(number, reader):
            return
        if not is_generator:  # those go forwards, so the reader's own turn is still to come
            fused = deferred(fused, lambda x: bool(x.terms or flow.writers[x.buffer]) or not x.is_regular)
        flow.put(reader, replace(fused, ops=kernel.ops + fused.ops))
    flow.take(number)


def _takes_formulas(kernel: Kernel) -> bool:
    return type(kernel) in (Map, Reduce) and not (kernel.window_axes or kernel.spans or kernel.repeat)


def _is_outer(flow: Flow, number: int) -> bool:
    """Whether it makes much from little, as `x[:, None] - y` does. Each reader then does better to work it out."""
    return bool(loads := flow.loads[number]) and all(is_reused(flow.kernels[number], place) for place in loads)


def _reads_no_more(flow: Flow, number: int) -> bool:
    """Than it writes, with room for a small operand beside."""
    kernel = flow.kernels[number]

    def bits(place: Load) -> int:
        return place.dtype.bits * evaluate(product(kernel.sizes[axis] for axis in axes_of(place)))

    return sum(map(bits, flow.loads[number])) < 1.5 * bits(kernel.stores[0].place)


def _visits(reader: Kernel, buffer: Buffer) -> int:
    return evaluate(product(reader.sizes)) * sum(place.buffer is buffer for place in reader.loads())


def _into(flow: Flow, row_major: RowMajorMap, reader: Kernel, is_free: bool, may_repeat: bool) -> Kernel | None:
    [(target, value)] = row_major.kernel.stores
    buffer, given = target.buffer, dict[Expr, Expr]()
    loads = reader.loads()
    places = [place for place in loads if place.buffer is buffer]
    is_once = _visits(reader, buffer) <= evaluate(product(row_major.kernel.sizes)) and not buffer.is_constant
    if not is_free and not (is_once and (may_repeat or _passes(reader, places[0]) == 1)):
        return None
    for place in places:
        if place.dtype is not target.dtype or (found := position(row_major, place, reader.sizes)) is None:
            return None
        if split := split_for(reader, found):
            return _into(flow, row_major, split, is_free, may_repeat)
        if not is_free and any(extent != 1 and place.stride(n) == 0 for n, extent in enumerate(reader.sizes)):
            return None
        [moved] = found.moved([value])
        # A Map can transpose what it reads once. Anywhere else the copy was what made the loads quick.
        if found.quotients or not (is_once and type(reader) is Map):
            axis = unit_axis(place, reader.sizes)
            if not all(is_contiguous(x, axis) or x in loads or is_reused(reader, x) for x in nodes_of(Load, moved)):
                return None
        given |= forwarded(flow, place, moved, is_last_use=True)
    fused = reader.rewritten(lambda formulas: rewrite(formulas, given=given))
    if most_nodes(*fused.formulas()) > MAX_NODES:  # only the whole formula has the exact count
        fused = expanded(fused)
    return fused if is_legal(fused) else None


def _passes(reader: Kernel, place: Load) -> int:
    """At most how often it goes over `place`."""
    terms = ([reader.reductions[number].term for number in stage] for stage in stages(reader.reductions))
    return sum(place in nodes_of(Load, *each) for each in (*terms, [store.value for store in reader.stores]))

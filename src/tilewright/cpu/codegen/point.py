"""Formulas, evaluated at one vector of points in a kernel's loops."""

import contextlib
import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tilewright.core.dtypes import F32, S32, S64, U8, U16, U32, DType
from tilewright.cpu.codegen.args import ArgLoad, ArgSize, ArgStore, ArgTerm, Frame
from tilewright.cpu.codegen.bfloat import to_bfloat
from tilewright.cpu.codegen.emitter import Carried, Emitter
from tilewright.cpu.codegen.lanes import interleaved, joined
from tilewright.cpu.codegen.value import Value
from tilewright.kernels.conversion import with_usual_nan
from tilewright.kernels.formula import ALWAYS, Access, Accumulator, Const, Expr, Index, Iterate, axes_of, nodes
from tilewright.kernels.plan import Reduction

Vector = tuple[Value, Value | None]  # its first index, and the count of its lanes unless it is whole
SHORT_STRIDE = 4  # up to which it is quicker to load whole vectors, and pick the elements from those
SHORT_ROW = 256  # elements, up to which a loop of known length is unrolled


class Lookup(Expr):
    """The entry of a table, which fills one register, at its operand."""

    table: tuple[float, ...]


@dataclass
class Point:
    """`lanes` neighbours along `axis`, starting at `indices`; only the first `count` exist, if that is given.

    What is the same in all lanes stays a scalar.
    """

    frame: Frame
    indices: Sequence[Value]
    axis: int | None = None
    lanes: int = 0
    count: Value | None = None
    accs: Sequence[Value] = ()  # what `Accumulator` nodes read
    values: dict[Expr, Value] = field(default_factory=dict)
    is_step: bool = False  # of a hot loop along the last axis

    @property
    def mask(self) -> Value | None:
        return None if self.count is None else self.frame.e.constants(range(self.lanes), S32) < self.count.to(S32)

    def value(self, formula: Expr) -> Value:
        if formula not in self.values:
            evaluate_together([formula], [self])
        return self.values[formula]

    def value_or(self, formula: Expr, otherwise: float) -> Value:
        """The formula in the lanes that exist."""
        value = self.value(formula).splat(self.lanes)
        return value if (mask := self.mask) is None else mask.select(value, otherwise)

    def store(self, *stores: ArgStore) -> None:
        for store in stores:
            self._store(store)

    def address(self, place: ArgLoad) -> Value:
        """Of the first lane's element."""
        if place.dtype.bits == 4:
            return self.frame.address(place.address).at(self._nibble(place)[0].lane(0) >> 1)
        return self._locate(place)[0].lane(0)

    def offset(self, terms: Iterable[ArgTerm]) -> Value:
        return sum(self._parts(terms), self.frame.e.constant(0))

    def _store(self, store: ArgStore) -> None:
        e, value = self.frame.e, self.value(store.value)
        pointer, step, mask = self._locate(store.place)
        tail = self.count if store.place.valid is ALWAYS else None
        is_dense = step.known == 1 and not pointer.lanes
        if mask is not None and not mask.lanes and (self.axis is None or is_dense):
            with e.when(mask):
                e.store(pointer, value.splat(self.lanes))
        elif tail is not None and is_dense and e.isa.masked_bits > 8:
            e.store_first(pointer, value.splat(self.lanes), tail)
        elif self.axis is None or is_dense:
            e.store(pointer, value.splat(self.lanes), mask)
        elif mask is None:
            for lane, address in enumerate(self._each_lane(pointer, step * _size(store.place))):
                e.store(address, value.lane(lane))
        else:
            e.store(pointer.at(self._numbers() * (step * _size(store.place))), value.splat(self.lanes), mask)

    def _compute(self, node: Expr) -> Value:
        operands = [self.values[operand] for operand in node.operands]
        match node:
            case Const():
                return self.frame.e.constant(node.value, node.dtype)
            case ArgSize():
                return self.frame.number(node.number)
            case Index():
                return self._index(node.axis)
            case Accumulator():
                return self.accs[node.number]
            case ArgLoad() if node.dtype.bits == 4:
                return self._load_nibbles(node)
            case ArgLoad() if self._is_clustered(node):
                return self._load_cluster(node)
            case ArgLoad():
                return self._load(node.dtype, *self._locate(node), node)
            case Lookup(op="lookup"):
                e, lanes = self.frame.e, len(node.table)
                return e.intrinsic(e.isa.lookup, F32, lanes, e.constants(node.table, F32), operands[0].splat(lanes))
            case Lookup():  # in each half of each lane
                e, lanes = self.frame.e, len(node.table)
                table, places = e.constants(node.table, U16), operands[0].splat(lanes // 2).reinterpret(U16, lanes)
                return e.intrinsic(e.isa.lookup_halves, U16, lanes, table, places).reinterpret(U32, lanes // 2)
            case Iterate():
                return self._iterate(node, *operands)
            case Expr(op="word"):
                lanes = max(operand.lanes for operand in operands)
                return interleaved([part.splat(lanes or 1) for part in operands]).reinterpret(node.dtype, lanes)
            case Expr(op="convert"):
                return operands[0].to(node.dtype)
            case Expr(op="lt" | "le") if self.lanes and (mask := self._bounded(node, *operands)) is not None:
                return mask
        return operands[0].apply(node.op, node.dtype, *operands)

    def _iterate(self, node: Iterate, *operands: Value) -> Value:
        e, iteration, lanes = self.frame.e, node.iteration, max(operand.lanes for operand in operands)
        count = 1 + len(iteration.results)
        carried = [operand.splat(lanes) for operand in operands[:count]]
        with e.when(carried[0].any(), carried), e.repeat(carried) as again:
            running, *state = carried
            body = Point(self.frame, [], values=dict(zip(iteration.arguments, [*state, *operands[count:]])))
            carried[0] = (running & body.value(iteration.again)).splat(lanes)
            carried[1:] = (running.select(body.value(new), old) for new, old in zip(iteration.results, state))
            again(carried[0].any())
        self.values.update(zip(Iterate.results(iteration, node.operands), carried[1:]))
        return carried[1 + node.number]

    def _bounded(self, comparison: Expr, left: Value, right: Value) -> Value | None:
        """A position that counts up along the lanes, against one bound: that needs no vectors of 64 bits."""
        low, high = map(self._ramp_start, comparison.operands)
        lanes, is_strict = self.frame.e.constants(range(self.lanes), S32), comparison.op == "lt"
        if low is not None and not right.lanes:
            return lanes < (right.clamp(low - 1, low + self.lanes) - low + int(not is_strict)).to(S32)
        if high is not None and not left.lanes:
            return lanes > (left.clamp(high - 1, high + self.lanes) - high - int(not is_strict)).to(S32)
        return None

    def _ramp_start(self, formula: Expr) -> Value | None:
        """Its value in the first lane, if it is one more in each next."""
        if isinstance(formula, Index) and formula.axis == self.axis:
            return self.indices[formula.axis]
        if formula.op == "add" and formula.dtype is S64:
            for ramp, other in formula.operands, formula.operands[::-1]:
                if not self.value(other).lanes and (start := self._ramp_start(ramp)) is not None:
                    return start + self.value(other)
        return None

    def _numbers(self) -> Value:
        return self.frame.e.constants(range(self.lanes), S64)

    def _index(self, axis: int) -> Value:
        return self.indices[axis] + self._numbers() if axis == self.axis else self.indices[axis]

    def _parts(self, terms: Iterable[ArgTerm], *further: Value) -> list[Value]:
        """What each term adds, outermost loop first so that sums hoist. Unit steps between lanes are left out."""
        parts = [*further]
        for axis, divisor, stride in terms:
            first = self.indices[axis]
            together = (
                axis != self.axis or divisor == 1 or (divisor % self.lanes == 0 and first.divisible_by(self.lanes))
            )
            parts.append((first if together else self._index(axis)) // divisor * self.frame.number(stride))
        return sorted(parts, key=lambda part: (part.lanes, part.depth))

    def _step_and_mask(self, place: ArgLoad) -> tuple[Value, Value | None]:
        step = self.frame.number(0 if self.axis is None else place.stride(self.axis))
        if place.valid is ALWAYS:
            return step, self.mask
        valid = self.value(place.valid)
        return step, valid if self.mask is None else valid & self.mask

    def _locate(self, place: ArgLoad) -> tuple[Value, Value, Value | None]:
        """(pointer, or one per lane; elements from lane to lane on top of that; mask)"""
        pointer = self.frame.address(place.address)
        for part in self._parts(place.terms, self.value(place.further)):
            if self.is_step and pointer.depth < part.depth == self.indices[-1].depth and not pointer.lanes:
                pointer = self.frame.e.loop_start(pointer)
            pointer = pointer.at(part * _size(place))
        return pointer, *self._step_and_mask(place)

    def _nibble(self, place: ArgLoad) -> tuple[Value, Value, Value | None]:
        offset = self.frame.number(place.offset) + self.offset(place.terms)
        return offset + self.value(place.further), *self._step_and_mask(place)

    def _each_lane(self, pointer: Value, step: Value) -> Iterator[Value]:
        return (pointer.lane(lane).at(step * lane) for lane in range(self.lanes))

    def _load(self, dtype: DType, pointer: Value, step: Value, mask: Value | None, place: ArgLoad) -> Value:
        e, is_guarded = self.frame.e, place.valid is not ALWAYS
        read = e.load if place.is_ordered else e.read
        if not pointer.lanes and step.known == 0 and not is_guarded:
            return read(pointer, dtype)
        if not pointer.lanes and step.known == 0 and mask is not None and not mask.lanes:
            found = [e.constant(0, dtype)]
            with e.when(mask, found):
                found[0] = e.load(pointer, dtype)
            return found[0]
        if not pointer.lanes and step.known == 1 and mask is not None and is_guarded and dtype.bits < e.isa.masked_bits:
            return self._load_mostly_whole(dtype, pointer, mask)
        if not pointer.lanes and step.known == 1:
            return read(pointer, dtype, self.lanes) if mask is None else e.load(pointer, dtype, self.lanes, mask)
        step = step * (dtype.bits // 8)
        if mask is None:
            return e.vector([read(address, dtype) for address in self._each_lane(pointer, step)])
        return e.load(pointer.at(self._numbers() * step).splat(self.lanes), dtype, self.lanes, mask)

    def _is_clustered(self, place: ArgLoad) -> bool:
        if self.axis is None or not is_clustered(place, self.axis, self.lanes):
            return False
        return not place.divisors(self.axis) or self.indices[self.axis].divisible_by(self.lanes)

    def _load_cluster(self, place: ArgLoad) -> Value:
        """Loads all that lies between the lanes' elements, and picks those out."""
        e, dtype, first = self.frame.e, place.dtype, replace(self, axis=None).address(place)
        offsets = [_lane_offset(place, self.axis, lane) for lane in range(self.lanes)]
        width = min(1 << (span := offsets[-1] + 1).bit_length() - 1, self.lanes)
        if self.count is not None:
            end = _lane_offset(place, self.axis, self.count.clamp(1, self.lanes) - 1) + (self.count > 0).to(S64)
            width = 1 << (span - 1).bit_length()
            return e.load(first, dtype, width, e.constants(range(width), S32) < end.to(S32)).shuffle(offsets)
        read, starts = e.load if place.is_ordered else e.read, range(0, span, width)
        back = starts[-1] + width - span  # the last vector is moved, to end with the last element
        whole = joined([read(first.at(min(start, span - width) * _size(place)), dtype, width) for start in starts])
        return whole.shuffle([offset + back * (offset >= starts[-1]) for offset in offsets])

    def _load_mostly_whole(self, dtype: DType, pointer: Value, mask: Value) -> Value:
        e, found = self.frame.e, [self.frame.e.constant(0, dtype, self.lanes)]
        is_whole = mask.all()
        with e.when(is_whole, found):
            found[0] = e.load(pointer, dtype, self.lanes)
        if mask.lanes:
            with e.when(~is_whole, found):
                found[0] = e.load(pointer, dtype, self.lanes, mask)
        return found[0]

    def _load_nibbles(self, place: ArgLoad) -> Value:
        """The even offset is the low half of a byte."""
        e, base = self.frame.e, self.frame.address(place.address)
        (offset, step, mask), read = self._nibble(place), e.load if place.is_ordered else e.read

        def half(data: Value, position: Value) -> Value:
            return data >> ((position & 1) << 2).to(U8) & 15

        if step.known == 1 and not offset.lanes and mask is None:
            even, odd = (half(read(base.at(at >> 1), U8, self.lanes // 2), at) for at in (offset, offset + 1))
            return even.shuffle([lane // 2 + lane % 2 * even.lanes for lane in range(self.lanes)], odd)
        if step.known != 0:
            offset = offset + self._numbers() * step
        return half(self._load(U8, base.at(offset >> 1), e.constant(0), mask, place), offset)


def evaluate_together(formulas: Iterable[Expr], points: Sequence[Point]) -> None:
    """Step by step across the points. One's chain alone would fill the processor's queue with work that must wait."""
    known = functools.reduce(operator.and_, [point.values.keys() for point in points]) if points else ()
    for node in nodes(formulas, known):
        if not (waiting := [point for point in points if node not in point.values]):
            continue
        if node.op == "convert" and node.dtype in waiting[0].frame.e.isa.flushes and waiting[0].lanes:
            single = node.operands[0]
            is_encoded = single.op == "select" and single is with_usual_nan(single.operands[2])
            singles = [p.value(single.operands[2] if is_encoded else single).splat(p.lanes) for p in waiting]
            found: Iterable[Value] = to_bfloat(singles)
        else:
            found = (point._compute(node) for point in waiting)
        for point, value in zip(waiting, found):
            point.values[node] = value


def store_together(store: ArgStore, points: Sequence[Point], streams: bool = False) -> None:
    """With `streams`, the points are neighbours, and whole vectors go past the caches."""
    evaluate_together([store.value], points)  # before any store, which may alias and would order the loads
    if streams and points[-1].count is None:
        values = [point.value(store.value).splat(point.lanes) for point in points]
        points[0].frame.e.stream(points[0].address(store.place), values)
        return
    for point in points:
        point.store(store)


def accumulated(reduction: Reduction, partial: Value, point: Point) -> Value:
    term = reduction.term
    if reduction.op == "sum" and term.op == "mul":
        a, b = map(point.value, term.operands)
        return a.fma(b, partial)
    if reduction.op == "sum" and term.op == "select" and term.operands[2] is term.lift(0):  # one masked add
        condition, addend, _ = map(point.value, term.operands)
        return condition.select(partial + addend, partial)
    result: Value = reduction.combine(partial, point.value(term))
    return result


def _size(place: ArgLoad) -> int:
    return place.dtype.bits // 8


def is_contiguous(place: Access[object], axis: int, lanes: int) -> bool:
    """Whether one instruction reaches a vector's worth along `axis`, be they neighbours or all the same element."""
    whole_blocks = all(divisor % lanes == 0 for divisor in place.divisors(axis))
    return place.stride(axis) in (0, 1) and whole_blocks and axis not in axes_of(place.further)


def is_clustered(place: Access[object], axis: int, lanes: int) -> bool:
    """Whether a vector's elements are not neighbours, but lie in a known pattern within a few vectors' length."""
    terms = [term for term in place.terms if term[0] == axis]
    is_known = all(isinstance(stride, int) and stride > 0 and lanes % divisor == 0 for _, divisor, stride in terms)
    is_plain = is_known and place.is_regular and place.dtype.bits >= 8 and not is_contiguous(place, axis, lanes)
    return is_plain and _lane_offset(place, axis, lanes - 1) < SHORT_STRIDE * lanes


def cluster_strides(places: Iterable[Access[Any]], axis: int, lanes: int) -> set[int]:
    """Those that must be in the code for clusters to show."""
    clusters = (place for place in places if is_clustered(place, axis, lanes))
    return {stride for place in clusters for own, _, stride in place.terms if own == axis}


def _lane_offset(place: Access[Any], axis: int | None, lane: Any) -> Any:
    return sum(lane // divisor * stride for own, divisor, stride in place.terms if own == axis)


def vectors(
    e: Emitter, start: Value, stop: Value, lanes: int, unroll: int, has_tail: bool, carried: Carried | None = None
) -> Iterator[list[Vector]]:
    """Emits the loops over [start, stop), and yields the vectors in each loop's body."""
    is_known = start.known is not None and stop.known is not None and stop.known - start.known <= SHORT_ROW
    for width in dict.fromkeys([unroll, 1]):
        end = start + (stop - start) // (width * lanes) * (width * lanes)
        if is_known:
            for at in range(start.known, end.known, width * lanes):
                yield [(e.constant(at + number * lanes), None) for number in range(width)]
        else:
            with e.loop(start, end, width * lanes, carried) as first:
                yield [(first + number * lanes, None) for number in range(width)]
        start = end
    if has_tail:
        with contextlib.nullcontext() if is_known and start.known < stop.known else e.when(start < stop, carried):
            yield [(start, stop - start)]

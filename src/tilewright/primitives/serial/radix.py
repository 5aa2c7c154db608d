"""A stable radix sort inside a Serial kernel, from the most significant digit, so that its parts soon fit the cache.

A part's digit is the leading bits of how far each key lies above the part's least. So keys that are close together, or
that have 64 bits, need no more passes than others.
"""

from collections.abc import Callable
from typing import NamedTuple

from tilewright.core.dims import Dim, minimum
from tilewright.core.dtypes import F64, S32, S64, U64, DType
from tilewright.kernels.formula import Expr
from tilewright.kernels.functions import FORMATS
from tilewright.kernels.steps import Position, Steps

LONGEST = 1 << 32  # row, since a position has half a word
_LEAF = 64  # items, up to which comparing all pairs in vectors is quicker than a further pass
_DIGIT = 11  # bits at most, so that the counts and a line of each bucket stay in the cache
_DEPTH = 64  # passes at most, since each takes a bit or more from the keys' spread
_AHEAD = 16  # items of a bucket, to prefetch


class Item(NamedTuple):
    """A key and its position, which share a word if the key has 32 bits. No two are equal."""

    words: tuple[Expr, ...]

    @staticmethod
    def of(key: Expr, position: Expr) -> "Item":
        return Item((key.to(S64) << 32 | position,) if key.dtype is S32 else (key, position))

    @property
    def key(self) -> Expr:
        return (self.words[0] >> 32).to(S32) if len(self.words) == 1 else self.words[0]

    @property
    def position(self) -> Expr:
        return self.words[-1] & LONGEST - 1

    def precedes(self, other: "Item") -> Expr:
        (a, *own), (b, *others) = self.words, other.words
        return (a < b) | a.eq(b) & (own[0] < others[0]) if own else a < b


class Items:
    """Working memory for items with keys of this type."""

    def __init__(self, steps: Steps, key_type: DType, capacity: Dim) -> None:
        self._arrays = [steps.array(S64, capacity) for _ in range(key_type.bits // 32)]

    def __getitem__(self, place: Position) -> Item:
        return Item(tuple(array[place] for array in self._arrays))

    def __setitem__(self, place: Position, item: Item) -> None:
        for array, word in zip(self._arrays, item.words):
            array[place] = word


Source = Callable[[Expr], Item]  # by place
Sink = Callable[[Expr, Item], None]  # called in a parallel loop, with an item's place in the order


class Sorter:
    """For up to `capacity` items at a time, which go to and fro between the halves of its memory.

    A part is the items whose places in the order are from `start` to `stop`. They lie at those places plus an offset.
    """

    def __init__(self, s: Steps, key_type: DType, capacity: Dim) -> None:
        self._s, self._items = s, Items(s, key_type, 2 * capacity)
        self._buckets = s.array(S64, minimum(capacity, 1 << _DIGIT))
        # A stack of the parts that are left. Two neighbours from one pass have more items than a leaf.
        self._stops, self._offsets = (s.array(S64, capacity * 2 // _LEAF + _DEPTH) for _ in range(2))
        self._parts = s.variable(0)

    def sort(self, count: Expr, source: Source, sink: Sink) -> None:
        """Items with equal keys must come in the order of their positions. All are read before `sink` gets any."""
        s, items = self._s, self._items
        total, start = s.variable(count), s.variable(0)
        with s.when(total > _LEAF):
            self._split(source, start, total, start.lift(0), *self._span(source, start, total))
        with s.when((total > 0) & (total <= _LEAF)):
            with s.parallel(total) as i:
                items[i] = source(i)
            self._push(total, 0)

        with s.while_(self._parts > 0):
            s.set(self._parts, self._parts - 1)
            stop, offset = s.variable(self._stops[self._parts]), s.variable(self._offsets[self._parts])
            spare = s.variable(offset.eq(0).select(total - start, 0))  # the same few lines serve each part
            is_sorted = s.variable(stop - start <= _LEAF)

            def part(place: Expr) -> Item:
                return items[place + offset]

            with s.when(is_sorted):
                self._rank(part, start, stop, spare)
                s.set(offset, spare)
            with s.when(~is_sorted):
                least, spread = self._span(part, start, stop)
                s.set(is_sorted, spread.eq(0))
                with s.when(~is_sorted):
                    self._split(part, start, stop, spare, least, spread)
            with s.when(is_sorted):
                with s.parallel(stop - start) as i:
                    sink(start + i, self._held(part(start + i)))
                s.set(start, stop)

    def _span(self, source: Source, start: Expr, stop: Expr) -> tuple[Expr, Expr]:
        """The least key, and how far the greatest lies above it."""
        s, dtype = self._s, source(start).key.dtype
        greatest, least = (s.variable(limit, dtype) for limit in dtype.limits)
        with s.parallel(stop - start) as i:
            s.accumulate(least, "min", key := s.variable(source(start + i).key))
            s.accumulate(greatest, "max", key)
        return least, s.variable(_above(greatest, least))

    def _split(self, source: Source, start: Expr, stop: Expr, offset: Expr, least: Expr, spread: Expr) -> None:
        """A counting sort by one digit. Each bucket is a new part, but neighbours go together while they fit a leaf."""
        s, buckets, items = self._s, self._buckets, self._items
        bits = (_bit_length(stop - start) - 2).minimum(_DIGIT)
        shift = s.variable((_bit_length(spread) - bits).maximum(0).to(U64))
        digits, first = s.variable((spread >> shift).to(S64) + 1), s.variable(start + offset)

        def digit(item: Item) -> Expr:
            return s.variable((_above(item.key, least) >> shift).to(S64))

        with s.parallel(digits) as i:
            buckets[i] = 0
        with s.loop(stop, start) as i:
            buckets[digit(source(i))] += 1
        end = s.variable(first)
        with s.loop(digits) as i:  # from each bucket's count to where it starts
            count = s.variable(buckets[i])
            buckets[i] = end
            s.set(end, end + count)
        with s.loop(stop, start) as i:  # and from there to where it ends
            place = s.variable(buckets[own := digit(item := self._held(source(i)))])
            items[place], buckets[own] = item, place + 1
            for word in items[place + _AHEAD].words:
                s.prefetch(word)
        with s.while_(end > first):
            self._push(end - offset, offset)
            own = digit(items[(end - (_LEAF + 1)).maximum(first)])  # the last bucket that does not fit
            before = own.eq(0).select(first, buckets[(own - 1).maximum(0)])
            s.set(end, ((buckets[own] < end) & (end - first > _LEAF)).select(buckets[own], before))

    def _rank(self, source: Source, start: Expr, stop: Expr, offset: Expr) -> None:
        """Puts each item after as many others as precede it."""
        s = self._s
        with s.parallel(stop - start) as i:
            item, place = self._held(source(start + i)), s.variable(start + offset)
            with s.loop(stop, start) as other:
                s.set(place, source(other).precedes(item).select(place + 1, place))
            self._items[place] = item

    def _push(self, stop: Expr, offset: Expr | int) -> None:
        self._stops[self._parts], self._offsets[self._parts] = stop, offset
        self._s.set(self._parts, self._parts + 1)

    def _held(self, item: Item) -> Item:
        return Item(tuple(map(self._s.variable, item.words)))


def _above(key: Expr, least: Expr) -> Expr:
    return (key.to(S64) - least.to(S64)).to(U64)


def _bit_length(number: Expr) -> Expr:
    """Rounding may add 1 beyond 53 bits, and that of 0 is negative."""
    return (number.to(F64).bitcast(S64) >> FORMATS[F64].mantissa) - (FORMATS[F64].bias - 1)

"""A merge sort inside a Serial kernel. No branch in it depends on the data, so every input takes the same time."""

from typing import NamedTuple

from tilewright.core.dims import Dim
from tilewright.core.dtypes import S32, S64, DType
from tilewright.kernels.formula import Expr, size
from tilewright.kernels.steps import Position, Steps

LONGEST = 1 << 32  # row, since a position has half a word
_LEAF = 48  # items, up to which comparing all pairs in vectors is quicker than merging


class Item(NamedTuple):
    """A key and its position, which share a word if the key has 32 bits. No two are equal, so any sort is stable."""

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

    def where(self, condition: Expr, otherwise: "Item") -> "Item":
        return Item(tuple(map(condition.select, self.words, otherwise.words)))


class Items:
    """Working memory for up to `capacity` items with keys of this type, and as much again to merge them into."""

    def __init__(self, steps: Steps, key_type: DType, capacity: Dim) -> None:
        self._steps = steps
        self._arrays = [steps.array(S64, 2 * capacity) for _ in range(key_type.bits // 32)]

    def __getitem__(self, place: Position) -> Item:
        """The item that is there now."""
        return Item(tuple(self._steps.variable(array[place]) for array in self._arrays))

    def __setitem__(self, place: Position, item: Item) -> None:
        for array, word in zip(self._arrays, item.words):
            array[place] = word

    def sort(self, count: Expr | Dim) -> None:
        """Sorts the first `count`. It halves them evenly, and goes depth first so that short runs stay in the cache."""
        s = self._steps
        total, depth = s.variable(count if isinstance(count, Expr) else size(count)), s.variable(1)
        with s.while_(total > total.lift(_LEAF) << depth - 1):
            s.set(depth, depth + 1)
        leaves = s.variable(total.lift(1) << depth - 1)

        def edge(leaf: Expr) -> Expr:
            return s.variable(leaf * total >> depth - 1)

        def half(level: Expr) -> Expr:
            """Where the runs of a level lie. Levels take turns, and the last is at the start."""
            return s.variable((depth - level & 1) * total)

        with s.loop(leaves) as leaf:
            level, span, start, stop = s.variable(1), s.variable(1), edge(leaf), edge(leaf + 1)
            with s.when((depth & 1).ne(0)), s.parallel(stop - start) as i:  # to where level 0 lies
                self[total + start + i] = self[start + i]
            self._rank(half(level - 1), half(level), start, stop)
            with s.while_((leaf & span).ne(0)):  # a run that is the second of a pair
                self._merge(half(level), half(level + 1), edge(leaf + 1 - 2 * span), edge(leaf + 1 - span), stop)
                s.set(level, level + 1)
                s.set(span, 2 * span)

    def _rank(self, source: Expr, target: Expr, start: Expr, stop: Expr) -> None:
        """Puts each item after as many others as precede it."""
        s = self._steps
        with s.parallel(stop - start) as i:
            item, rank = self[source + start + i], s.variable(0)
            with s.loop(source + stop, source + start) as other:
                s.set(rank, self._at(other).precedes(item).select(rank + 1, rank))
            self[target + start + rank] = item

    def _merge(self, source: Expr, target: Expr, start: Expr, middle: Expr, stop: Expr) -> None:
        """From both ends at once. The runs' lengths differ by at most one, so neither ends before the two meet."""
        s = self._steps
        left, right, left_end, right_end = (s.variable(source + x) for x in (start, middle, middle - 1, stop - 1))
        with s.loop(pairs := stop - start >> 1) as step:
            a, b = self[left], self[right]
            self[target + start + step] = a.where(is_left := a.precedes(b), b)
            s.set(left, left + is_left.to(S64))
            s.set(right, right + 1 - is_left.to(S64))
            a, b = self[left_end], self[right_end]
            self[target + stop - 1 - step] = a.where(is_left := b.precedes(a), b)
            s.set(left_end, left_end - is_left.to(S64))
            s.set(right_end, right_end - 1 + is_left.to(S64))
        with s.when((stop - start & 1).ne(0)):
            self[target + start + pairs] = self[(left <= left_end).select(left, right)]

    def _at(self, place: Expr) -> Item:
        """As a formula, which all turns of a parallel loop can share."""
        return Item(tuple(array[place] for array in self._arrays))

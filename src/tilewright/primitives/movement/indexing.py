"""Reading one entry of an index, as NumPy does, against a size that may come at run time."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.core.clamps import clamped
from tilewright.core.desc import MAX_ELEMENTS
from tilewright.core.dims import Dim, Symbolic, ceil_div, is_integer, is_static, maximum
from tilewright.primitives.base.checks import MAX_SETTING, Checker


class Span(NamedTuple):
    start: Dim  # anywhere, if the length is 0
    length: Dim
    step: int


@dataclass(frozen=True)
class Inside:
    """A slice whose constant bounds are known to lie in the axis. Each call checks that, and nothing is clamped."""

    entry: slice


class _Edge(NamedTuple):
    """A constant boundary between two elements: `distance` of them from the start of the axis, or from its end."""

    distance: int
    is_from_end: bool

    def at(self, extent: Dim, clamps: bool) -> Dim:
        count = clamped(extent, self.distance) if clamps or self.distance > MAX_SETTING else self.distance
        return extent - count if self.is_from_end else count


def read_entry(ask: Checker, given: Any, extent: Dim) -> Span | Dim:
    """A Span or a position. A bound that comes at run time is neither clamped nor counted from the end."""
    if isinstance(given, Span):
        return given
    clamps, entry = (False, given.entry) if isinstance(given, Inside) else (True, given)
    expected = f"a position or slice within an axis of size {extent}"
    parts = (entry.start, entry.stop) if isinstance(entry, slice) else (entry,)
    if not all(part is None or isinstance(part, Symbolic) or is_integer(part) for part in parts):
        raise ask.error("index", "integers, arrays of them, masks, slices, None or ...", entry)
    if not isinstance(entry, slice):
        position = entry if isinstance(entry, Symbolic) else int(entry) + (extent if entry < 0 else 0)
        ask.at_most(0, position, "index", expected, entry)
        ask.at_most(position + 1, extent, "index", expected, entry)
        return position

    step = 1 if entry.step is None else entry.step
    if not is_integer(step) or step == 0:
        raise ask.error("index", "a step that is an integer other than 0", entry)
    step = int(step)
    if isinstance(extent, int) and is_static(*parts):
        chosen = range(extent)[entry]
        return Span(chosen.start if chosen else 0, len(chosen), step if len(chosen) > 1 else 1)

    # Whichever way it steps, it takes from the elements between two edges.
    lower, upper = (entry.start, entry.stop) if step > 0 else (entry.stop, entry.start)
    first, last = _edge(lower, step < 0, is_end=False), _edge(upper, step < 0, is_end=True)
    if clamps and isinstance(first, _Edge) and isinstance(last, _Edge):
        count = _between(first, last, extent)
    else:
        low, high = (edge.at(extent, clamps) if isinstance(edge, _Edge) else edge for edge in (first, last))
        for a, b in ((0, low), (low, high), (high, extent)):
            ask.at_most(a, b, "index", expected, entry)
        count = high - low
    # A start beyond the end that it steps towards leaves nothing, so it may stay unclamped, which the passes prefer.
    start: Dim | _Edge = first if step > 0 else last
    if isinstance(start, _Edge):
        start = start.at(extent, clamps and start.is_from_end == (step > 0))
    if abs(step) <= MAX_SETTING:
        return Span(start - (step < 0), ceil_div(count, abs(step)), step)
    # Such a step times a stride might overflow.
    ask.at_most(count, min(abs(step), MAX_ELEMENTS), "index", f"a step of at most {MAX_SETTING}", entry)
    return Span(start - (step < 0), clamped(count, 1), 1)


def _edge(bound: Any, is_after: bool, is_end: bool) -> _Edge | Dim:
    """The one before the element that `bound` names, or after it."""
    if bound is None:
        return _Edge(0, is_end)
    if isinstance(bound, Symbolic):
        return bound + int(is_after)
    count, is_from_end = abs(int(bound) + is_after), bool(bound < 0)
    return _Edge(count, is_from_end) if count < MAX_ELEMENTS else _Edge(0, not is_from_end)


def _between(first: _Edge, last: _Edge, extent: Dim) -> Dim:
    if last.is_from_end and not first.is_from_end:
        return extent - clamped(extent, first.distance + last.distance)
    count = last.at(extent, True) - first.at(extent, True)
    if first.is_from_end != last.is_from_end:
        return maximum(count, 0) if first.distance and last.distance else 0
    return count if (first.distance > last.distance) == first.is_from_end else 0

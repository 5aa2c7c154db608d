"""Walking a rectangle of two loops, with vectors along one. Operands that run the other way are transposed."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tilewright.cpu.codegen.args import ArgLoad, Frame
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.codegen.lanes import transposed
from tilewright.cpu.codegen.point import Point, is_contiguous, vectors
from tilewright.cpu.codegen.value import Value
from tilewright.kernels.formula import ALWAYS, Access, Expr, nodes, nodes_of

AHEAD = 256  # bytes to prefetch ahead
SHORT = 8  # the most nodes in a formula that is unrolled over the rows of a square


class Range(NamedTuple):
    axis: int
    start: Value
    stop: Value


def needs_transpose(place: Access[object], row: int, column: int, lanes: int) -> bool:
    """Whether a load is scattered along the columns but contiguous along the rows."""
    is_plain = place.dtype.bits >= 8 and place.valid is ALWAYS
    along_rows = place.stride(row) == 1 and is_contiguous(place, row, lanes)
    return is_plain and along_rows and not is_contiguous(place, column, lanes)


def points(
    frame: Frame,
    indices: Sequence[Value],
    rows: Range,
    columns: Range,
    lanes: int,
    unroll: int,
    has_tail: bool,
    formulas: Sequence[Expr] = (),
    targets: Sequence[ArgLoad] = (),
    in_strips: bool = False,
) -> Iterator[list[Point]]:
    """Emits the loops, and yields the points in each loop's body. Loads among `formulas` may come transposed,
    and `targets` are then prefetched. `in_strips` follows a few of the source's lines to their ends at a time."""
    e = frame.e

    def point(row: Value, column: Value, count: Value | None = None, axis: int = columns.axis) -> Point:
        at = list(indices)
        at[rows.axis], at[columns.axis] = row, column
        return Point(frame, at, axis, lanes, count)

    across = [place for place in nodes_of(ArgLoad, *formulas) if needs_transpose(place, rows.axis, columns.axis, lanes)]
    if not across:
        with e.loop(rows.start, rows.stop) as row:
            for group in vectors(e, columns.start, columns.stop, lanes, unroll, has_tail):
                yield [point(row, *vector) for vector in group]
        return

    row_end, column_end = (span.start + (span.stop - span.start) // lanes * lanes for span in (rows, columns))
    squares = []
    spans, order = [(rows.start, row_end), (columns.start, column_end)], -1 if in_strips else 1
    with e.loop(*spans[::order][0], lanes) as outer, e.loop(*spans[::order][1], lanes) as inner:
        top, column = [outer, inner][::order]
        for place in across:
            lines = [point(top, column + lane, axis=rows.axis) for lane in range(lanes)]
            square = [line.value(place) for line in lines]
            for lane in range(lanes):  # these are too many streams for the hardware prefetcher
                later = point(top, column + (lane + lanes * in_strips), axis=rows.axis)
                e.prefetch(later.address(place).at(0 if in_strips else AHEAD), level=2)
            squares.append(transposed(square))
        if len(across) == 1 and len(nodes(formulas)) <= SHORT:
            found: Iterable[tuple[Value | int, Sequence[Value]]] = enumerate(zip(*squares))
        else:
            found = _row_by_row(e, squares)
        for down, loaded in found:
            here = point(top + down, column)
            for place in targets:
                e.prefetch(point(top + down + lanes, column).address(place))
            here.values |= zip(across, loaded)
            yield [here]
    with e.loop(column_end.eq(columns.stop).select(row_end, rows.start), rows.stop) as row:
        start = e.assume_multiple((row < row_end).select(column_end, columns.start), lanes)
        for group in vectors(e, start, columns.stop, lanes, 1, has_tail):
            yield [point(row, *vector) for vector in group]


def _row_by_row(e: Emitter, squares: Sequence[list[Value]]) -> Iterator[tuple[Value, list[Value]]]:
    """Emits a loop over the squares' rows, which wait on the stack."""
    held = []
    for square in squares:
        dtype, lanes = square[0].dtype, len(square)
        held.append((room := e.stack(lanes * (pitch := lanes * dtype.bits // 8)), pitch, dtype))
        for row, vector in enumerate(square):
            e.store(room.at(row * pitch), vector)
    with e.loop(0, lanes) as number:
        yield number, [e.load(room.at(number * pitch), dtype, lanes) for room, pitch, dtype in held]

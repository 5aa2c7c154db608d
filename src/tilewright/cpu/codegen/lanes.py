"""Moving and reducing values across the lanes of vectors."""

from collections.abc import Callable

from tilewright.cpu.codegen.value import Value


def transposed(square: list[Value]) -> list[Value]:
    """Swaps one bit of the row number with the same bit of the lane number at each stage.

    With fewer rows than lanes, each square of them is transposed where it is.
    """
    lanes, span = square[0].lanes, 1
    square = list(square)
    while span < len(square):
        low = [lane - span + lanes if lane & span else lane for lane in range(lanes)]
        high = [pick + span for pick in low]
        for row in range(len(square)):
            if not row & span:
                a, b = square[row], square[row + span]
                square[row], square[row + span] = a.shuffle(low, b), a.shuffle(high, b)
        span *= 2
    return square


def joined(vectors: list[Value]) -> Value:
    """End to end, with the last one again until their number is a power of two."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]])
        vectors = [a.shuffle([*range(2 * a.lanes)], b) for a, b in pairs]
    return vectors[0]


def interleaved(vectors: list[Value]) -> Value:
    """The first lane of each, then the second of each, and so on."""
    lanes = vectors[0].lanes
    return joined(vectors).shuffle([number * lanes + lane for lane in range(lanes) for number in range(len(vectors))])


def across_lanes(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = combine(vector.shuffle([*range(half)]), vector.shuffle([*range(half, 2 * half)]))
    return vector.lane(0)


def added_up(vectors: list[Value], held: int = 1) -> Value:
    """Each vector has partial sums of `held` results. The outcome has those of all the vectors, in order.

    Neighbours are added, first within each 128 bits and then those blocks whole, since each takes one instruction.
    """
    while len(vectors) > 1:
        lanes, block = vectors[0].lanes, 128 // vectors[0].dtype.bits
        unit, group = (1, block) if held < block else (block, lanes)
        starts = (top + source for top in range(0, lanes, group) for source in (0, lanes))
        even = [start + lane for start in starts for lane in range(group) if lane // unit % 2 == 0]
        odd = [pick + unit for pick in even]
        vectors = [a.shuffle(even, b) + a.shuffle(odd, b) for a, b in zip(vectors[::2], vectors[1::2])]
        held *= 2
    return vectors[0]

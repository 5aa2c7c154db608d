"""Attention's two products for a few rows, which read keys and values where they lie.

Each is used once, so staging it would cost more than its products. Memory decides the time: each product prefetches
what the next will read.
"""

from tilewright.cpu.attention.parts import COLUMN, DEPTH, KEY, Extent, Gemm, Task, or_else
from tilewright.cpu.codegen.dots import dot_step, word_type
from tilewright.cpu.codegen.lanes import added_up
from tilewright.cpu.codegen.value import Value
from tilewright.kernels.formula import Access, Expr


def multiply(task: Task, gemm: Gemm, key: Expr, value: Expr, queries: Value, keys: Extent, scores: Value) -> None:
    """Vectors run along the depth, and those of neighbouring keys are then added up into one."""
    e, dot, (rows, _, lanes) = task.e, gemm.dot, gemm.tile
    together = min(1 << ((e.isa.registers - 2) // (rows + 1)).bit_length() - 1, lanes)
    pitch, vector_bytes = gemm.padded(task.sizes[DEPTH]) * gemm.element_bytes, lanes * dot.acc.bits // 8
    unroll = gemm.tile.vectors if isinstance(key, Access) else 1  # decoding needs the registers
    partials = e.stack(lanes // together * rows * vector_bytes)
    with e.loop(0, keys.count, lanes) as first:
        with e.loop(0, lanes // together) as group:
            lines = [keys.start + (first + group * together + n).minimum(keys.count - 1) for n in range(together)]
            for line in lines:
                task.prefetch(value, {KEY: line}, COLUMN)
            sums = [e.constant(0, dot.acc, lanes)] * (rows * together)
            for vectors in task.vectors(task.sizes[DEPTH], lanes * dot.k_pack, unroll, sums):
                for depth, count in vectors:
                    points = (task.point({KEY: line, DEPTH: depth}, DEPTH, lanes * dot.k_pack, count) for line in lines)
                    words = [or_else(point, key, 0).reinterpret(word_type(dot), lanes) for point in points]
                    for row in range(rows):
                        a = e.load(queries.at(pitch * row).at(depth * gemm.element_bytes), word_type(dot), lanes)
                        for number, b in enumerate(words, row * together):
                            [sums[number]] = dot_step(dot, [a], b, [sums[number]])
            for row in range(rows):
                own = sums[row * together : (row + 1) * together]
                e.store(partials.at((group * rows + row) * vector_bytes), added_up(own))
        for row in range(rows):
            places = (partials.at((group * rows + row) * vector_bytes) for group in range(lanes // together))
            total = added_up([e.load(place, dot.acc, lanes) for place in places], together)
            e.store(gemm.sum_at(scores, e.constant(row), first), total)


def mix(task: Task, gemm: Gemm, key: Expr, value: Expr, weights: list[Value], keys: Extent, mixtures: Value) -> None:
    """`weights` has each row's, from the first of `keys`."""
    e, dot, tile, columns = task.e, gemm.dot, gemm.tile, task.sizes[COLUMN]
    for left in range(0, columns.known, tile.nr):
        firsts = [e.constant(first) for first in range(left, min(left + tile.nr, columns.known), tile.lanes)]
        places = [gemm.sum_at(mixtures, e.constant(row), first) for first in firsts for row in range(tile.mr)]
        sums = [e.load(place, dot.acc, tile.lanes) for place in places]
        share = slice(*(task.sizes[DEPTH].known * edge // columns.known for edge in (left, left + tile.nr)))
        for step, is_whole in task.steps(gemm, keys.count, sums):
            for within in range(dot.k_pack):
                task.prefetch(key, {KEY: keys.start + keys.count + step * dot.k_pack + within}, DEPTH, share)
            a = [e.load(row.at(step * (dot.k_pack * gemm.element_bytes)), word_type(dot)) for row in weights]
            for vector, first in enumerate(firsts):
                count = columns - first if first.known + tile.lanes > columns.known else None
                b = task.words(gemm, value, Extent(COLUMN, first, count), keys, step, is_whole)
                for number, word in enumerate(a, vector * tile.mr):
                    [sums[number]] = dot_step(dot, [word], b, [sums[number]])
        for place, total in zip(places, sums):
            e.store(place, total)

"""Attention's two products for a few rows, which read keys and values where they lie.

Each is used once, so packing it would cost more than its products. Memory decides the time: each product prefetches
what the next will read.
"""

from tilewright.cpu.attention.parts import HEAD_DIM, KEY, VALUE_DIM, Extent, Gemm, Task
from tilewright.cpu.codegen.args import ArgLoad
from tilewright.cpu.codegen.dots import dot_step, word_type
from tilewright.cpu.codegen.lanes import added_up
from tilewright.cpu.codegen.value import Value
from tilewright.kernels.formula import Expr


def qk(task: Task, gemm: Gemm, key: Expr, value: Expr, queries: Value, keys: Extent, scores: Value) -> None:
    """Vectors run along head_dim, and those of neighbouring keys are then added up into one."""
    e, dot, (rows, _, lanes) = task.e, gemm.dot, gemm.tile
    together, width = min(1 << ((e.isa.registers - 2) // (rows + 1)).bit_length() - 1, lanes), lanes * dot.k_pack
    pitch, vector_bytes = gemm.padded(task.sizes[HEAD_DIM]) * gemm.element_bytes, lanes * gemm.acc_bytes
    unroll = gemm.tile.vectors if isinstance(key, ArgLoad) else 1  # dequantizing needs the registers
    partials = e.stack(lanes // together * rows * vector_bytes)
    with e.loop(0, keys.size, lanes) as first:
        with e.loop(0, lanes // together) as group:
            lines = [keys.start + (first + group * together + n).minimum(keys.size - 1) for n in range(together)]
            for line in lines:
                task.prefetch(value, {KEY: line}, VALUE_DIM)
            sums = [e.constant(0, dot.acc, lanes)] * (rows * together)
            for start, count in task.vectors(task.sizes[HEAD_DIM], width, unroll, sums):
                points = (task.point({KEY: line, HEAD_DIM: start}, HEAD_DIM, width, count) for line in lines)
                words = [point.value_or(key, 0).reinterpret(word_type(dot), lanes) for point in points]
                for row in range(rows):
                    a = e.load(queries.at(pitch * row).at(start * gemm.element_bytes), word_type(dot), lanes)
                    for number, b in enumerate(words, row * together):
                        [sums[number]] = dot_step(dot, [a], b, [sums[number]])
            for row in range(rows):
                own = sums[row * together : (row + 1) * together]
                e.store(partials.at((group * rows + row) * vector_bytes), added_up(own))
        for row in range(rows):
            places = (partials.at((group * rows + row) * vector_bytes) for group in range(lanes // together))
            products = added_up([e.load(place, dot.acc, lanes) for place in places], together)
            e.store(gemm.acc_at(scores, e.constant(row), first), products)


def pv(task: Task, gemm: Gemm, key: Expr, value: Expr, probabilities: list[Value], keys: Extent, acc: Value) -> None:
    """`probabilities` has each row's, from the first of `keys`."""
    e, dot, tile, value_dim = task.e, gemm.dot, gemm.tile, task.sizes[VALUE_DIM]
    for left in range(0, value_dim.known, tile.nr):
        firsts = [e.constant(first) for first in range(left, min(left + tile.nr, value_dim.known), tile.lanes)]
        places = [gemm.acc_at(acc, e.constant(row), first) for first in firsts for row in range(tile.mr)]
        sums = [e.load(place, dot.acc, tile.lanes) for place in places]
        share = slice(*(task.sizes[HEAD_DIM].known * edge // value_dim.known for edge in (left, left + tile.nr)))
        for step, is_whole in task.steps(gemm, keys.size, sums):
            for within in range(dot.k_pack):
                task.prefetch(key, {KEY: keys.start + keys.size + step * dot.k_pack + within}, HEAD_DIM, share)
            a = [e.load(row.at(step * (dot.k_pack * gemm.element_bytes)), word_type(dot)) for row in probabilities]
            for vector, first in enumerate(firsts):
                count = value_dim - first if first.known + tile.lanes > value_dim.known else None
                b = task.b_words(gemm, value, VALUE_DIM, (first, count), keys, step, is_whole)
                for number, word in enumerate(a, vector * tile.mr):
                    [sums[number]] = dot_step(dot, [word], b, [sums[number]])
        for place, result in zip(places, sums):
            e.store(place, result)

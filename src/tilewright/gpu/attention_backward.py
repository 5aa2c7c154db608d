"""FlashAttention's backward pass. One kernel gives dQ and another dK and dV, so no two programs add to one sum."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from tilewright.core.dims import maximum
from tilewright.gpu.attention import Flash, Sums
from tilewright.gpu.code import Code, Facts, Schedule
from tilewright.gpu.emitter import Value, unravel
from tilewright.gpu.target import Target
from tilewright.gpu.tile import Block, Tile, overwrites
from tilewright.kernels.attention import DIFF_KEY, DIFF_PRODUCT, DIFF_QUERY, DIFF_VALUE, PRODUCT, AttentionBackward
from tilewright.kernels.formula import Accumulator, Expr, accumulator, nodes_of

_SEARCHED = 128  # blocks of queries whose span is looked at together


def halves(kernel: AttentionBackward) -> list[AttentionBackward]:
    groups = ([None, DIFF_QUERY], [DIFF_KEY, DIFF_VALUE])
    stores = (tuple(store for number in numbers for store in kernel.stores_of(number)) for numbers in groups)
    return [replace(kernel, stores=own) for own in stores if own]


class Backward(Flash[AttentionBackward]):
    """For dK and dV a program holds block_m keys, and streams blocks of block_n queries."""

    max_block_k = 128

    def __init__(self, kernel: AttentionBackward, target: Target) -> None:
        super().__init__(kernel, target, holds_keys=bool(kernel.gradient_axes.keys() - {DIFF_QUERY}))

    def schedules(self) -> list[Schedule]:
        return self.fitted(Schedule(64, 64, stages=2))

    def code(self, schedule: Schedule, facts: Facts) -> Code:
        e, axes = self.emitter(schedule, facts), self.kernel.gradient_axes
        head_blocks = functools.reduce(maximum, [1, *(self.head_blocks(e, axis) for axis in axes.values())])
        whole, held, number, programs = self.program(e, head_blocks)
        heads = {gradient: self.head_block(whole, axis, number) for gradient, axis in axes.items()}
        self.with_slow_path(held, functools.partial(self._main_loop, whole, heads))
        return e.code("attention_backward", programs)

    def _main_loop(self, whole: Tile, heads: dict[int, Block], held: Block, is_slow: bool) -> Sums:
        e, kernel, real = whole.e, self.kernel, self.kernel.real
        at_scores = [] if is_slow else kernel.stores_of(None)  # these sum nothing, so they are right already
        terms = [*map(kernel.product, heads)]
        read = nodes_of(Accumulator, *(term.a for term in terms), *(store.value for store in at_scores))
        axes = {PRODUCT: kernel.head_dim, DIFF_PRODUCT: kernel.value_dim}  # of Q @ K.T and dO @ V.T
        needed = {accumulator(real, n): (kernel.product(n), axes[n]) for n in axes if accumulator(real, n) in read}
        for term, axis in needed.values():
            self.preload(whole, term, axis, held)
        sums = [e.constant(0, real).broadcast((held.width, head.width)) for head in heads.values()]
        accumulate = self.accumulate_nonfinite if is_slow else self.accumulate
        over_keys = ((whole, tile) for tile in self.key_loops(whole, held, sums))
        for outer, tile in self._query_loops(whole, held, sums) if self.holds_keys else over_keys:
            tile = tile.given({node: self.scores(outer, *how, *tile.blocks) for node, how in needed.items()})
            tile.store(at_scores)
            sums[:] = [accumulate(outer, tile, term, head, acc) for term, head, acc in zip(terms, heads.values(), sums)]

        def store() -> None:
            for (gradient, head), acc in zip(heads.items(), sums):
                tile = whole.over(held, head).given({accumulator(real, gradient): acc})
                tile.store(kernel.stores_of(gradient), overwrites(kernel))

        return sums, store

    def _query_loops(self, whole: Tile, keys: Block, carried: list[Value]) -> Iterator[tuple[Tile, Tile]]:
        """Emits the loops over the heads that share the keys, and over the queries that see some and that see all."""
        e, kernel, block_n = whole.e, self.kernel, whole.e.schedule.block_n
        sharing, count = range(kernel.batches, kernel.query), e.integer(kernel.sizes[kernel.query])
        ranges: list[tuple[Value, Value, Expr | None]] = [(e.integer(0), count, None)]
        for span in kernel.spans:
            none = self._blocks_before(whole, span.stop, block_n - 1, keys.start + 1) * block_n
            some = (self._blocks_before(whole, span.stop, 0, keys.start + keys.width) * block_n).minimum(count)
            ranges = [(none, some, span.stop), (some, count, None)]
        with e.loop(0, whole.count(sharing), 1, carried) as number:
            outer = whole.at(dict(zip(sharing, unravel(number, kernel.sizes[kernel.batches : kernel.query]))))
            for start, stop, limit in ranges:
                with e.loop(start, stop, block_n, carried) as first:
                    tile = outer.over(keys, Block((kernel.query,), first, block_n, count))
                    if limit is not None:
                        sees = tile.indices[kernel.key] < e.integer(tile.value(limit))
                        tile = tile.masked([kernel.query, kernel.key], sees)
                    yield outer, tile

    def _blocks_before(self, whole: Tile, stop: Expr, lane: int, key: Value) -> Value:
        """How many blocks have a query on that lane whose span stops before `key`."""
        e, query, block_n = whole.e, self.kernel.query, whole.e.schedule.block_n
        count, found = e.integer(self.kernel.sizes[query]), [e.integer(0)]
        with e.loop(0, count, _SEARCHED * block_n, found) as start:
            first = start + e.lanes(_SEARCHED, 0) * block_n
            stops = e.integer(whole.at({query: (first + lane).minimum(count - 1)}).value(stop))
            found[0] += e.integer((first < count) & (stops < key)).reduced("sum")
        return found[0]

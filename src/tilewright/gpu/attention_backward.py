"""Code for the gradient of Attention. One kernel gives the queries' and another the keys' and values', so no two
programs add to one sum."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from tilewright.core.dims import Dim, ceil_div, maximum, product
from tilewright.gpu.attention import OverKeys, Sums
from tilewright.gpu.code import Code, Facts, Tiles
from tilewright.gpu.emitter import Value, unravel
from tilewright.gpu.tile import Stretch, Tile
from tilewright.kernels.attention import DIFF_KEY, DIFF_PRODUCT, DIFF_QUERY, DIFF_VALUE, PRODUCT, AttentionBackward
from tilewright.kernels.formula import Accumulator, Expr, accumulator, nodes_of

_SEARCHED = 128  # tiles of queries whose span is looked at together


def halves(kernel: AttentionBackward) -> list[AttentionBackward]:
    groups = ([None, DIFF_QUERY], [DIFF_KEY, DIFF_VALUE])
    stores = (
        tuple(store for reduction in reductions for store in kernel.stores_of(reduction)) for reductions in groups
    )
    return [replace(kernel, stores=own) for own in stores if own]


class Backward(OverKeys[AttentionBackward]):
    widest = 128

    @property
    def holds_keys(self) -> bool:
        return bool(self.kernel.stores_of(DIFF_KEY) or self.kernel.stores_of(DIFF_VALUE))

    def schedules(self) -> list[Tiles]:
        kernel = self.kernel
        queries, keys = range(kernel.query, kernel.query + 1), range(kernel.key, kernel.key + 1)
        return self.fitted(*((keys, queries) if self.holds_keys else (self.queries, keys)), (64, 64, 4, 2))

    def code(self, tiles: Tiles, facts: Facts) -> Code:
        e, kernel = self.emitter(tiles, facts), self.kernel
        whole = Tile(e, kernel.sizes)
        axes = {DIFF_QUERY: kernel.depth, DIFF_KEY: kernel.depth, DIFF_VALUE: kernel.column}
        axes = {reduction: axis for reduction, axis in axes.items() if kernel.stores_of(reduction)}
        parts: Dim = 1
        for axis in axes.values():
            parts = maximum(parts, self.parts(e, axis))
        whole, held, number, programs = self._start_keys(whole, parts) if self.holds_keys else self.start(whole, parts)
        columns = {reduction: self.part(whole, axis, number) for reduction, axis in axes.items()}
        self.finish(held, functools.partial(self._summed, whole, columns))
        return e.code("attention_backward", programs)

    def _summed(self, whole: Tile, columns: dict[int, Stretch], held: Stretch, is_careful: bool) -> Sums:
        e, kernel = whole.e, self.kernel
        at_scores = [] if is_careful else kernel.stores_of(None)  # these sum nothing, so they are right already
        used = [*(kernel.product(reduction).a for reduction in columns), *(store.value for store in at_scores)]
        inner = {PRODUCT: kernel.depth, DIFF_PRODUCT: kernel.column}
        inner = {
            reduction: axis
            for reduction, axis in inner.items()
            if accumulator(kernel.real, reduction) in nodes_of(Accumulator, *used)
        }
        for reduction, axis in inner.items():
            self.hold(whole, reduction, axis, held)
        sums = [e.constant(0, kernel.real).broadcast((held.width, part.width)) for part in columns.values()]
        mixed = self.mixed_with_care if is_careful else self.mixed
        streamed = (
            self._queries(whole, held, sums) if self.holds_keys else ((whole, t) for t in self.keys(whole, held, sums))
        )
        for head, tile in streamed:
            products = {
                reduction: self.scores(head, reduction, axis, *tile.stretches) for reduction, axis in inner.items()
            }
            tile = tile.given({accumulator(kernel.real, reduction): value for reduction, value in products.items()})
            if at_scores:
                tile.store(at_scores)
            sums[:] = [
                mixed(head, tile, reduction, part, partial) for (reduction, part), partial in zip(columns.items(), sums)
            ]

        def store() -> None:
            overwrites = not kernel.reads().isdisjoint(kernel.writes())
            for (reduction, part), result in zip(columns.items(), sums):
                tile = whole.over(held, part).given({accumulator(kernel.real, reduction): result})
                tile.store(kernel.stores_of(reduction), overwrites)

        return sums, store

    def _start_keys(self, whole: Tile, parts: Dim) -> tuple[Tile, Stretch, Value, Dim]:
        e, kernel = whole.e, self.kernel
        counts = [*kernel.sizes[: kernel.batches], ceil_div(kernel.sizes[kernel.key], e.tiles.rows), parts]
        *batch, block, part = unravel(e.program(), counts)
        keys = Stretch((kernel.key,), block * e.tiles.rows, e.tiles.rows, e.integer(kernel.sizes[kernel.key]))
        return whole.at(dict(enumerate(batch))), keys, part, product(counts)

    def _queries(self, whole: Tile, keys: Stretch, carried: list[Value]) -> Iterator[tuple[Tile, Tile]]:
        """Emits the loops over the heads that share the keys, and over the queries that see some and that see all."""
        e, kernel, width = whole.e, self.kernel, whole.e.tiles.columns
        sharing, count = range(kernel.batches, kernel.query), e.integer(kernel.sizes[kernel.query])
        ranges: list[tuple[Value, Value, Expr | None]] = [(e.integer(0), count, None)]
        for span in kernel.spans:
            none = self._tiles_before(whole, span.stop, width - 1, keys.start + 1) * width
            some = (self._tiles_before(whole, span.stop, 0, keys.start + keys.width) * width).minimum(count)
            ranges = [(none, some, span.stop), (some, count, None)]
        with e.loop(0, whole.count(sharing), 1, carried) as number:
            head = whole.at(dict(zip(sharing, unravel(number, kernel.sizes[kernel.batches : kernel.query]))))
            for start, stop, limit in ranges:
                with e.loop(start, stop, width, carried) as first:
                    tile = head.over(keys, Stretch((kernel.query,), first, width, count))
                    if limit is not None:
                        sees = tile.indices[kernel.key] < e.integer(tile.value(limit))
                        tile = tile.limited([kernel.query, kernel.key], sees)
                    yield head, tile

    def _tiles_before(self, whole: Tile, stop: Expr, lane: int, key: Value) -> Value:
        """How many tiles have a query on that lane whose span stops before `key`."""
        e, query, width = whole.e, self.kernel.query, whole.e.tiles.columns
        count, found = e.integer(self.kernel.sizes[query]), [e.integer(0)]
        with e.loop(0, count, _SEARCHED * width, found) as start:
            first = start + e.lanes(_SEARCHED, 0) * width
            stops = e.integer(whole.at({query: (first + lane).minimum(count - 1)}).value(stop))
            found[0] += e.integer((first < count) & (stops < key)).reduced("sum")
        return found[0]

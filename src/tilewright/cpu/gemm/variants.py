"""Compiles a Contract: its driver and its micro-kernels, for each way that they may come by `b`."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

from tilewright.core.arrays import CACHE_LINE
from tilewright.core.dims import ceil_div, evaluate, product, symbols
from tilewright.core.locks import cached_property
from tilewright.cpu.codegen import jit
from tilewright.cpu.codegen.args import Fields
from tilewright.cpu.codegen.block import runs_across
from tilewright.cpu.codegen.point import is_contiguous
from tilewright.cpu.gemm import blocking, regions, register_epilogue
from tilewright.cpu.gemm.brgemm import MAX_ROWS, Brgemm
from tilewright.cpu.gemm.driver import Driver, Kernels
from tilewright.cpu.gemm.k_loop import KLoop
from tilewright.cpu.gemm.pack_b import Staging, packed_b_load
from tilewright.cpu.gemm.prepack import is_bare_along, is_in_panels, tile_for, values_of
from tilewright.cpu.gemm.small_n import NarrowBrgemm, narrow_tile
from tilewright.cpu.gemm.tile_brgemm import HEIGHT, TileBrgemm
from tilewright.cpu.target import host
from tilewright.cpu.target.isa import Isa
from tilewright.kernels.formula import (
    Access,
    Affine,
    Expr,
    Index,
    Term,
    index,
    load,
    loop,
    nodes,
    nodes_of,
    reindex,
    rewrite,
)
from tilewright.kernels.loops import with_axes_merged
from tilewright.kernels.plan import Contract, Store
from tilewright.kernels.repeat import STEP

CALL_COLUMNS = 64  # narrower panels share a call of the micro-kernel, whose set-up shows in a short sum
STREAMED_ROWS = 2  # a tile of so few is alone, and waits for memory


class Variant(NamedTuple):
    driver: jit.Loaded
    kernels: dict[int, Kernels]  # by a tile's rows


class ContractCodes:
    def __init__(self, kernel: Contract, isa: Isa) -> None:
        self.isa, self.tile = isa, tile_for(kernel, isa)
        self.kernel = kernel = with_axes_merged(kernel)
        self.columns, self.depth = kernel.sizes[kernel.column], product(kernel.sizes[kernel.kept :])
        self.fixed_boxes = regions.boxes(kernel, {}) if symbols(kernel.dims()) <= {STEP} else None
        self.b, column = _with_one_depth(kernel), kernel.batches
        row_terms, stores, scales = _with_row_offsets(kernel)
        self.walk = KLoop.of(self.b, next(iter(scales), None), column + 1, self._unroll)
        self.in_panels = is_in_panels(self.b, column, column + 1, self.tile.nr)
        self.batch_step = self.b.stride(column - 1) if self.in_panels and isinstance(self.b, Access) else 0

        self.fields = Fields()
        # These come first, so that their numbers are the same for any epilogue, and so is a plain micro-kernel's code.
        b, *scales = self.fields.abstract([self.b, *scales], known=(0, 1, self.tile.nr))
        self.scale, self.group_start = [*scales, None, None][:2]

        self.unit_step = kernel.a.stride(len(kernel.sizes) - 1) == kernel.dot.k_pack
        typical_rows, self.tile_dot = evaluate(product(kernel.sizes[column : kernel.column])), None
        if self.unit_step and self.scale is None and typical_rows > MAX_ROWS:
            self.tile_dot = next((dot for dot in isa.tile_dots if dot[:4] == kernel.dot[:4]), None)
        self.narrow = narrow_tile(kernel, isa) if is_bare_along(self.b, column + 1) else None
        self.tile = self.tile._replace(mr=HEIGHT) if self.tile_dot else self.narrow or self.tile
        is_transposed = any(
            runs_across(place, column + 1, column, self.tile.lanes) for place in nodes_of(Access, self.b)
        )
        self.by_columns = self.in_panels or (is_transposed and not self.narrow)
        self.turns = 4 if typical_rows > 3 * self.tile.mr else 2

        self.driver = self._driver(row_terms, stores)
        self.codes: list[jit.Code] = []
        self.variants = {source: self._variant(source, b) for source in self._sources()}

    def source(self, tiles: int, batches: int, elements: int) -> blocking.Source:
        """Which variant to run."""
        return next(iter(self.variants)) if len(self.variants) == 1 else self._source(tiles, batches, elements)

    @property
    def _unroll(self) -> int:
        return self.isa.unroll if self.kernel.dot.accumulates else 1

    def _driver(self, row_terms: list[tuple[Term, ...]], stores: list[Store]) -> Driver:
        kernel, fields, a, depth = self.kernel, self.fields, self.kernel.a, len(self.kernel.sizes) - 1
        spans = {span.axis: tuple(fields.abstract(span[1:])) for span in kernel.spans}
        a_place = load(kernel.a.dtype, a.buffer, a.offset, (term for term in a.terms if term.axis < kernel.batches))
        is_reread = evaluate(self.columns) > 2 * self.tile.nr
        return Driver(
            self.isa,
            self.tile,
            batch_sizes=tuple(map(fields.number, kernel.sizes[: kernel.batches])),
            row_axes=kernel.column - kernel.batches,
            columns=fields.number(self.columns, ()),
            a=fields.abstract([a_place])[0],
            a_step=fields.number(a.stride(depth), (kernel.dot.k_pack,)),
            row_terms=tuple(tuple(t._replace(stride=fields.number(t.stride)) for t in terms) for terms in row_terms),
            stores=tuple(Store(*fields.abstract(store)) for store in stores),
            total=kernel.reductions[0].term.dtype,
            staging=None,
            on_matrix_unit=bool(self.tile_dot),
            gathers=not self.unit_step and is_reread and self.scale is None and kernel.dot.k_pack == 1,
            has_many_runs=evaluate(product(kernel.sizes[kernel.kept : -1])) > 27,
            leading_lines=min(evaluate(kernel.sizes[-1]) * self.b.dtype.bits // 8 // CACHE_LINE, 4),
            row_span=spans.get(kernel.batches, ()),
            depth_span=spans.get(depth, ()),
            has_tail=self.columns % self.tile.lanes != 0,
        )

    def _variant(self, source: blocking.Source, b: Expr) -> Variant:
        by_panel = self.in_panels or self.walk.period > 1
        staging = Staging(b, self.walk if by_panel else None, self.driver.has_tail) if source == "staged" else None
        driver = self._load(replace(self.driver, staging=staging))
        return Variant(driver, {rows: self._kernels(rows, source, b) for rows in self._tile_heights()})

    def _load(self, code: jit.Code) -> jit.Loaded:
        self.codes.append(code)
        return jit.load(code)

    def _sources(self) -> list[blocking.Source]:
        column = self.kernel.batches
        if self.narrow or (self.in_panels and isinstance(self.b, Access)):
            return ["packed"]
        if self.tile_dot or not all(
            is_contiguous(place, column, self.tile.lanes) for place in nodes_of(Access, self.b)
        ):
            return ["staged"]
        if self.fixed_boxes is None:
            return [self._source(1, 1, 0), "staged"]
        tiles = sum(ceil_div(box.count, self.tile.mr) for box in self.fixed_boxes)
        return [self._source(tiles, evaluate(product(self.kernel.sizes[:column])), evaluate(self.columns * self.depth))]

    def _source(self, tiles: int, batches: int, elements: int) -> blocking.Source:
        """Staging pays when its block is read often, unless that would need no arithmetic and stay in the L1 cache."""
        tiles = ceil_div(tiles, max(batches, 1)) if self.driver.row_span else tiles
        is_small = isinstance(self.b, Access) and elements * self.b.dtype.bits // 8 <= host.caches().l1 // 2
        if tiles > self._most_unstaged_tiles and not is_small:
            return "staged"
        return "packed" if self.in_panels else "direct"

    @cached_property
    def _most_unstaged_tiles(self) -> int:
        """A few steps of decoding hide behind a tile's multiply-adds, in the units that those leave idle."""
        if not self.in_panels:
            return 3 if isinstance(self.b, Access) else 1
        values = values_of(self.b, self.kernel.batches + 1)
        steps = {values}
        for node in nodes([self.b]):
            steps |= set() if steps.isdisjoint(node.operands) else {node}
        return 8 if sum(node.op != "bitcast" for node in steps) <= 6 else 1

    def _tile_heights(self) -> set[int]:
        if self.fixed_boxes is None or self.driver.row_span:
            return {*range(1, self.tile.mr + 1)}
        shares = [box.count / ceil_div(box.count, self.tile.mr) for box in self.fixed_boxes]
        return {rounded(share) for share in shares for rounded in (math.floor, math.ceil)}

    def _kernels(self, rows: int, source: blocking.Source, b: Expr) -> Kernels:
        batches, tile, walk = self.kernel.batches, self.tile, self.walk
        is_bare = source == "staged" or (
            source == "packed" and isinstance(b, Access)
        )  # whole panels, ready to multiply
        if source == "staged":
            b, walk = packed_b_load(b.dtype, tile, batches), KLoop(self._unroll, 1, walk.group)
        if self.narrow:
            only = self._load(NarrowBrgemm(self.isa, tile, rows, int(self.columns), b, batches))
            return Kernels(only, only, 1, only)
        if self.tile_dot:
            only = self._load(TileBrgemm(self.isa, tile, self.tile_dot, b, batches))
            return Kernels(only, only, 1, only)
        has_tail = self.columns % tile.nr != 0
        whole, last = (False, False), (has_tail and not is_bare, has_tail and self.scale is not None)
        wide = tile.panels_for(rows, decodes=source == "packed" and not is_bare)
        if isinstance(self.columns, int):
            wide = min(wide, ceil_div(self.columns, tile.nr) - any(last)) or 1
        matrices = self.kernel.sizes[batches - 1] if self.batch_step != 0 else 1
        is_large = evaluate(matrices * self.columns * self.depth) * b.dtype.bits // 8 > blocking.block_bytes()
        turns = self.turns * (is_bare and source == "packed" and is_large)
        code = Brgemm(
            self.isa, tile, rows, 1, self.kernel.dot, b, self.scale, walk, batches, self.unit_step, whole, turns
        )
        is_far = not (self.unit_step or self.driver.gathers)
        code = replace(code, group_start=self.group_start, is_gathered=self.driver.gathers, prefetches_a=is_far)
        if source == "packed" and (not is_bare or rows <= STREAMED_ROWS):
            code = replace(code, turns=0, streamed=values_of(b, batches + 1))
        narrow, widest, partial = map(self._load, (code, replace(code, panels=wide), replace(code, masks=last)))
        kernels = Kernels(narrow, widest, wide if wide > 1 else ceil_div(CALL_COLUMNS, tile.nr), partial)
        if rows < tile.mr - 1 or not self._finishes:  # an even cut leaves many tiles one row short
            return kernels
        fused = register_epilogue.FinishingBrgemm(
            **vars(code), stores=self.driver.stores, row_sums=len(self.driver.row_terms)
        )
        return kernels._replace(finishing=self._load(fused))

    @cached_property
    def _finishes(self) -> bool:
        kernel, results = self.kernel, evaluate(product(self.kernel.sizes[: self.kernel.kept]))
        is_whole = self.scale is None and evaluate(self.columns) >= self.tile.nr
        steps = evaluate(self.depth)
        return is_whole and register_epilogue.is_worth_it(kernel.stores, kernel.column, self.tile.lanes, results, steps)


def _with_one_depth(kernel: Contract) -> Expr:
    """`b`, as a formula of the batch axes, the column and one depth that counts the taps too."""
    batches, reduced = kernel.batches, range(kernel.kept, len(kernel.sizes))
    deepest = max((axis for axis in reduced if kernel.sizes[axis] != 1), default=None)
    depth = [loop(batches + 1) if axis == deepest else Affine() for axis in reduced]
    rows = [Affine()] * (kernel.column - batches)
    return reindex([kernel.b], [*map(loop, range(batches)), *rows, loop(batches), *depth])[0]


def _with_row_offsets(kernel: Contract) -> tuple[list[tuple[Term, ...]], list[Store], list[Expr]]:
    """The sums over the row axes that the kernel needs; and its stores, and the formulas for each group of the depth,
    with an axis standing for each of those sums. Those axes follow the column's, and the depth's where there is one."""
    batches, column = kernel.batches, kernel.column
    sums: dict[tuple[Term, ...], int] = {}

    def row_sum(terms: tuple[Term, ...]) -> int:
        own = tuple(term._replace(axis=term.axis - batches) for term in terms if batches <= term.axis < column)
        return sums.setdefault(own, len(sums))

    def moved(axis: int) -> int:
        return axis if axis < batches else batches + (axis > column)

    def change(first: int, node: Expr) -> Expr:
        if isinstance(node, Index):
            is_row = batches <= node.axis < column
            return index(first + row_sum((Term(node.axis, 1, 1),)) if is_row else moved(node.axis))
        if not isinstance(node, Access):
            return node
        buffer, offset, terms = node.buffer, node.offset, node.terms
        kept = [t._replace(axis=moved(t.axis)) for t in terms if not batches <= t.axis < column]
        rows = [Term(first + row_sum(terms), 1, 1)] if len(kept) < len(terms) else []
        return load(node.dtype, buffer, offset, kept + rows, *node.operands)

    row_sum(kernel.a.terms)
    scales = rewrite(kernel.reductions[0].term.operands[2:], functools.partial(change, batches + 2))
    stores = [Store(*rewrite(store, functools.partial(change, batches + 1))) for store in kernel.stores]
    return list(sums), stores, scales

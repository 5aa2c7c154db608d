"""From a Contract and its schedule to `Code`s: a driver and its micro-kernels, for each source of B."""

import functools
import math
from dataclasses import replace

from tilewright.core.dims import Dim, ceil_div
from tilewright.cpu.codegen.args import ArgLoad, ArgTerm, Fields
from tilewright.cpu.codegen.jit import Code
from tilewright.cpu.gemm.brgemm import Brgemm
from tilewright.cpu.gemm.driver import Driver, MicroKernels
from tilewright.cpu.gemm.epilogue import EpilogueBrgemm
from tilewright.cpu.gemm.flips import FlippedProduct, Flips
from tilewright.cpu.gemm.k_loop import KLoop
from tilewright.cpu.gemm.pack_b import PackB, packed_b_load
from tilewright.cpu.gemm.regions import a_load
from tilewright.cpu.gemm.schedule import BSource, GemmSchedule, flat_b, is_narrow, weights_of
from tilewright.cpu.gemm.small_n import SmallNBrgemm
from tilewright.cpu.gemm.tile_brgemm import TileBrgemm
from tilewright.kernels.formula import Expr, Index, Load, Term, index, load, nodes_of, rewrite
from tilewright.kernels.plan import Contract, Store

_CALL_COLUMNS = 64  # narrower panels share a call of the micro-kernel, whose set-up shows when K is short
_STREAMED_ROWS = 2  # a tile of so few is alone, and waits for memory
_UNUSED = MicroKernels(0, 0, 0, 0, 0)


def emit(kernel: Contract, schedule: GemmSchedule, fields: Fields) -> dict[BSource, tuple[Driver, list[Code | int]]]:
    """Each driver comes with its table: the `MicroKernels` for 1 to MR rows. `fields` collects what they all read."""
    isa, tile, a_source, (_, dot, _, k_group) = schedule.isa, schedule.tile, schedule.a_source, schedule.numerics
    row_terms, stores, scales = _with_row_offsets(kernel)
    # These come first, so that their numbers are the same for any epilogue, and so is a plain micro-kernel's code.
    b, *scales = fields.abstract([flat_b(kernel), *scales], known=(0, 1, 2, tile.nr))
    scale, group_start, *_ = *scales, None, None
    driver, variants = _driver(kernel, schedule, fields, row_terms, stores), {}
    k_multiple = math.gcd(schedule.k_multiple, k_group or 0)
    k_loop = KLoop(max(schedule.unroll, schedule.k_period), schedule.k_period, k_group or 0, k_multiple)
    base = Brgemm(isa, tile, tile.mr, 1, tile.vectors, dot, b, scale, k_loop, kernel.batches, a_source == "contiguous")
    base = replace(base, group_start=group_start, is_a_packed=a_source == "packed", prefetches_a=a_source == "strided")
    base = replace(base, has_segments=kernel.reduced > 1 or bool(kernel.window_axes), loops=not driver.is_narrow)
    if isinstance(term := kernel.product(0), FlippedProduct):
        masks, splits, constants = nodes_of(ArgLoad, *fields.abstract([flat_b(kernel, x) for x in term.operands[2:]]))
        base = replace(base, flips=Flips(masks, splits, constants, term.group, tile))
    pack_b = PackB(tile, b, k_loop if schedule.b_layout == "panels" or k_loop.period > 1 else None, driver.has_tail)
    for source in schedule.b_sources:
        table: list[Code | int] = []
        for rows in range(1, tile.mr + 1):
            is_used, n = rows in schedule.tile_rows, kernel.sizes[kernel.column]
            table += _micro_kernels(schedule, driver, n, source, replace(base, rows=rows)) if is_used else _UNUSED
        variants[source] = replace(driver, pack_b=pack_b) if source == "packed" else driver, table
    return variants


def _driver(
    kernel: Contract, schedule: GemmSchedule, fields: Fields, row_terms: list[tuple[Term, ...]], stores: list[Store]
) -> Driver:
    a, n, last = a_load(kernel), kernel.sizes[kernel.column], len(kernel.sizes) - 1
    spans = {span.axis: tuple(fields.abstract(span[1:])) for span in kernel.spans}
    return Driver(
        schedule.isa,
        schedule.tile,
        batch_sizes=tuple(map(fields.number, kernel.sizes[: kernel.batches])),
        m_axes=kernel.column - kernel.batches,
        n=fields.number(n, ()),
        a=fields.place(load(a.dtype, a.buffer, a.offset, (term for term in a.terms if term.axis < kernel.batches))),
        a_step=fields.number(a.stride(last), (kernel.dot.k_pack,)),
        row_terms=tuple(tuple(ArgTerm(*t[:2], fields.number(t.stride)) for t in terms) for terms in row_terms),
        stores=fields.stores(stores),
        c_dtype=kernel.product(0).dtype,
        on_matrix_unit=schedule.numerics.micro_kernel == "matrix unit",
        packs_a=kernel.dot if schedule.a_source == "packed" else None,
        has_many_segments=schedule.has_many_segments,
        a_prefetch_lines=schedule.a_prefetch_lines,
        m_span=spans.get(kernel.batches, ()),
        k_span=spans.get(last, ()),
        has_tail=n % schedule.tile.lanes != 0,
        streams=schedule.streams,
        is_narrow=is_narrow(kernel, schedule.tile),
    )


def _micro_kernels(
    schedule: GemmSchedule, driver: Driver, n: Dim, source: BSource, code: Brgemm
) -> MicroKernels[Code | int]:
    tile, rows, b, batches, kind = code.tile, code.rows, code.b, code.batches, schedule.numerics.micro_kernel
    if source == "packed":
        b = packed_b_load(b.dtype, tile, batches)
        code = replace(code, b=b, k_loop=code.k_loop._replace(unroll=schedule.unroll, period=1))
    if kind == "small-N":
        return MicroKernels(only := SmallNBrgemm(code.isa, tile, rows, int(n), b, batches), only, 1, only, 0)
    if kind == "matrix unit":
        assert isinstance(b, ArgLoad)
        return MicroKernels(on_tiles := TileBrgemm(code.isa, tile, code.dot, b, batches), on_tiles, 1, on_tiles, 0)
    is_ready = source != "in place" and isinstance(b, ArgLoad)  # whole panels, which need no arithmetic
    if source == "prepacked" and (not is_ready or rows <= _STREAMED_ROWS):
        code = replace(code, streamed=weights_of(nodes_of(ArgLoad, b), batches + 1))
    elif source == "prepacked" and schedule.prefetches_b:
        code = replace(code, prefetch_shares=schedule.prefetch_shares)
    masks = n % tile.nr != 0 and not is_ready, n % tile.nr != 0 and code.scale is not None
    rest = ceil_div(n % tile.nr, tile.lanes) if isinstance(n, int) else 0
    tail = replace(code, masks=masks, vectors=rest or tile.vectors)
    wide = tile.panels_for(rows, dequantizes=source == "prepacked" and not is_ready)
    if isinstance(n, int):
        wide = min(wide, ceil_div(n, tile.nr) - (tail != code)) or 1
    with_epilogue: Code | int = 0
    if schedule.has_register_epilogue and rows >= tile.mr - 1:  # an even split leaves many tiles one row short
        whole = tail if driver.is_narrow else code
        with_epilogue = EpilogueBrgemm(
            **vars(whole),
            stores=driver.stores,
            offset_count=len(driver.row_terms),
            ahead=driver.tile_info_bytes,
            streams=driver.streams,
            has_tail=driver.is_narrow and driver.has_tail,
        )
    wide_panels = wide if wide > 1 else ceil_div(_CALL_COLUMNS, tile.nr)
    return MicroKernels(code, replace(code, panels=wide), wide_panels, tail, with_epilogue)


def _with_row_offsets(kernel: Contract) -> tuple[list[tuple[Term, ...]], list[Store], list[Expr]]:
    """A tile's rows may lie anywhere along M's axes, so the driver lists each row's offset in each operand.

    Returns the terms of those offsets, A's first; then the stores and the groups' formulas, with an axis for each
    offset in place of M's axes. Those axes follow N, and K where there is one.
    """
    batches, column = kernel.batches, kernel.column
    offsets: dict[tuple[Term, ...], int] = {}

    def offset(terms: tuple[Term, ...]) -> int:
        own = tuple(term._replace(axis=term.axis - batches) for term in terms if batches <= term.axis < column)
        return offsets.setdefault(own, len(offsets))

    def moved(axis: int) -> int:
        return axis if axis < batches else batches + (axis > column)

    def change(first: int, node: Expr) -> Expr:
        if isinstance(node, Index):
            is_row = batches <= node.axis < column
            return index(first + offset((Term(node.axis, 1, 1),)) if is_row else moved(node.axis))
        if not isinstance(node, Load):
            return node
        kept = [t._replace(axis=moved(t.axis)) for t in node.terms if not batches <= t.axis < column]
        rows = [Term(first + offset(node.terms), 1, 1)] if len(kept) < len(node.terms) else []
        return load(node.dtype, node.buffer, node.offset, kept + rows, *node.operands)

    offset(a_load(kernel).terms)
    scales = rewrite(kernel.product(0).scales, functools.partial(change, batches + 2))
    stores = [Store.of(*rewrite(store, functools.partial(change, batches + 1))) for store in kernel.stores]
    return list(offsets), stores, scales

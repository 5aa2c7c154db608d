"""Code for AttentionBackward: FlashAttention's backward pass.

It computes S = Q K^T and dP = dO V^T, from those P and dS, and then dQ += dS K, dK += dS^T Q and dV += P^T dO.

A task packs a block of keys, and takes block after block of rows past it. Where there are batches enough, and one
batch's dQ fits in local scratch memory, a task does a whole batch. Otherwise some tasks sum over the keys for a block
of rows, and others over the rows for a block of keys. Each sum has the same order either way.
"""

import functools
from dataclasses import dataclass
from typing import Generic, NamedTuple

from tilewright.core.dims import ceil_div
from tilewright.cpu.attention import nonfinite
from tilewright.cpu.attention.parts import HEAD_DIM, KEY, ROW, VALUE_DIM, Extent, Gemm, MicroKernel, Scores, Task
from tilewright.cpu.codegen.args import KERNEL_TYPES, ArgStore, Frame, Word
from tilewright.cpu.codegen.dots import k_packed
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.codegen.jit import Code
from tilewright.cpu.codegen.value import Value
from tilewright.kernels.attention import DIFF_VALUE
from tilewright.kernels.formula import Expr


class Header(NamedTuple, Generic[Word]):
    row_tasks: Word  # for each batch; those of the keys follow
    key_tasks: Word  # 0 where the one task of the rows does their work too
    task_rows: Word
    row_block: Word
    key_block: Word
    score_kernel: Word  # the micro-kernels
    dq_kernel: Word
    dk_kernel: Word
    dv_kernel: Word
    queries: Word  # the rest are in local scratch. These two are packed as an A,
    diffs: Word
    transposed_keys: Word  # and these five as a B.
    transposed_values: Word
    key_panels: Word
    query_panels: Word
    diff_panels: Word
    products: Word
    diff_products: Word
    ds: Word
    p: Word
    k_packed: Word  # dS or P again, for a sum over the rows
    dk: Word
    dv: Word
    dq: Word


@dataclass(frozen=True)
class Backward(Code):
    scores: Scores
    gemms: tuple[Gemm, ...]  # those whose N runs along the keys, head_dim, and the values' head_dim
    query: Expr
    key: Expr
    value: Expr
    diff: Expr
    ds: Expr
    p: Expr
    score_stores: tuple[ArgStore, ...]
    dq_stores: tuple[ArgStore, ...]
    dk_stores: tuple[ArgStore, ...]
    dv_stores: tuple[ArgStore, ...]

    def emit(self, e: Emitter) -> None:
        with e.function("kernel", *KERNEL_TYPES) as (args, bases, local, task):
            header, frame = Frame.after(Header[Value], e, args, bases)
            _Task(self, header, frame, local, task).emit()


@dataclass
class _Gradient:
    """dQ, dK or dV. It is needed only if it has stores."""

    stores: tuple[ArgStore, ...]
    kernel: Value
    a: Value
    b: Expr
    panels: Value  # where B is packed
    acc: Value
    axis: int  # its N
    has_nonfinite: Value | None = None  # in B. None if no key can be hidden.


class _Task(Task):
    def __init__(self, code: Backward, header: Header[Value], frame: Frame, local: Value, task: Value) -> None:
        tasks, gemm = header.row_tasks + header.key_tasks, code.gemms[0]
        super().__init__(code.scores, gemm, frame, task // tasks)
        self.code, self.header, self.at = code, header, (at := Header(*map(local.at, header)))
        self.pitch, number = gemm.score_pitch(header.key_block), task % tasks
        self.does_rows = number < header.row_tasks
        self.does_keys = ~self.does_rows | header.key_tasks.eq(0)
        self.top = self.does_rows.select((header.row_tasks - 1 - number) * header.task_rows, 0)
        self.bottom = self.does_rows.select((self.top + header.task_rows).minimum(self.rows), self.rows)
        self.left = self.does_rows.select(0, (number - header.row_tasks) * header.key_block)
        self.right = self.does_rows.select(self.sizes[KEY], (self.left + header.key_block).minimum(self.sizes[KEY]))

        self.qk, self.gemms, k_pack = gemm, dict(zip((HEAD_DIM, VALUE_DIM), code.gemms[1:])), gemm.dot.k_pack
        self.strips = {axis: self.gemms[axis].strip_bytes(self.sizes[axis]) for axis in self.gemms}
        self.sum_over = {axis: MicroKernel(frame, gemm, gemm.padded(self.sizes[axis])) for axis in self.gemms}
        self.sum_over[KEY] = MicroKernel(frame, gemm, self.pitch)
        self.sum_over[ROW] = MicroKernel(frame, gemm, k_pack, self.pitch * (k_pack * gemm.element_bytes))
        self.dq = _Gradient(code.dq_stores, header.dq_kernel, at.ds, code.key, at.key_panels, at.dq, HEAD_DIM)
        self.dk = _Gradient(code.dk_stores, header.dk_kernel, at.ds, code.query, at.query_panels, at.dk, HEAD_DIM)
        self.dv = _Gradient(code.dv_stores, header.dv_kernel, at.p, code.diff, at.diff_panels, at.dv, VALUE_DIM)
        self.of_keys = [gradient for gradient in (self.dk, self.dv) if gradient.stores]
        self.needs_ds = bool(code.dq_stores or code.dk_stores)
        # For S and dP: K, then A and where it is packed, B likewise, and where the product goes.
        self.products = [(HEAD_DIM, code.query, at.queries, code.key, at.transposed_keys, at.products)]
        if self.needs_ds or code.score_stores:
            self.products.append((VALUE_DIM, code.diff, at.diffs, code.value, at.transposed_values, at.diff_products))

    def emit(self) -> None:
        e, key_block = self.e, self.header.key_block
        if self.dq.stores:
            with e.when(self.does_rows):
                self._clear(self.dq, self.bottom - self.top)
        rows = Extent(ROW, self.top, self.bottom - self.top)
        for gradient in self.of_keys:
            self._look_for_nonfinite(gradient, self.does_keys, rows)
        with e.loop(self.left, self.right, key_block) as origin:
            origin = e.assume_multiple(origin, self.tile.nr)
            keys = Extent(KEY, origin, (self.right - origin).minimum(key_block))
            with e.when(self.does_keys | (self.key_stop(self.bottom - 1) > origin)):
                self._key_block(keys)
        with e.when(self.does_rows):
            if self.dq.stores:
                self._finish(self.dq, rows)

    def _key_block(self, keys: Extent) -> None:
        e, gemm, dq, header = self.e, self.gemms[HEAD_DIM], self.dq, self.header
        for axis, _, _, b, panels, _ in self.products:
            self.pack_b(self.qk, b, keys, self.whole(axis), panels, self.qk.panel_bytes(self.sizes[axis]))
        if dq.stores:
            with e.when(self.does_rows):
                panel_bytes = gemm.panel_bytes(header.key_block)
                self.pack_b(gemm, dq.b, self.whole(HEAD_DIM), keys, dq.panels, panel_bytes)
            self._look_for_nonfinite(dq, self.does_rows, keys)
            self._remove_nonfinite(dq, panel_bytes)
        with e.when(self.does_keys):
            for gradient in self.of_keys:
                self._clear(gradient, keys.size)
        with e.loop(self.top, self.bottom, header.row_block) as top:
            rows = Extent(ROW, top, (self.bottom - top).minimum(header.row_block))
            seen = keys._replace(size=(self.key_stop(top + rows.size - 1) - keys.start).minimum(keys.size))
            seen = seen._replace(size=self.unmasked(rows, seen)[1])
            with e.when(seen.size > 0):
                self._block(rows, seen)
        with e.when(self.does_keys):
            for gradient in self.of_keys:
                self._finish(gradient, keys)

    def _block(self, rows: Extent, keys: Extent) -> None:
        e, gemm = self.e, self.qk
        for axis, formula, a, *_ in self.products:
            self.pack_a(gemm, formula, axis, rows.start, rows.start + rows.size, a)
        with e.loop(0, rows.size, self.tile.mr) as top:
            bottom = (top + self.tile.mr).minimum(rows.size)
            stop = (self.key_stop(rows.start + bottom - 1) - keys.start).clamp(0, keys.size)
            for axis, _, a, _, panels, products in self.products:
                a, steps = a.at(top * gemm.padded(self.sizes[axis]) * gemm.element_bytes), gemm.steps(self.sizes[axis])
                with e.loop(0, gemm.panels(stop)) as panel:
                    b, c = panels.at(panel * gemm.panel_bytes(self.sizes[axis])), products.at(panel * gemm.tile_bytes)
                    self.sum_over[axis](self.header.score_kernel, a, b, 0, steps, c, add=False)
            with e.loop(top, bottom) as row:
                self._differentiate(rows.start + row, row, row - top, keys)
            if self.dq.stores:
                with e.when(self.does_rows):
                    self._sum_over_keys(rows.start + top, top, stop)
            tile = Extent(ROW, rows.start + top, bottom - top)
            for gradient in self.dk, self.dv, self.dq:
                self._add_nonfinite(gradient, tile, top, keys._replace(size=stop))
        with e.when(self.does_keys):
            for gradient in reversed(self.of_keys):
                self._sum_over_rows(gradient, rows, keys.size)

    def _differentiate(self, number: Value, in_block: Value, in_tile: Value, keys: Extent) -> None:
        """One row of dS and of P, with zeros for what it does not see, up to the end of the last tile of keys."""
        e, code, at, gemm = self.e, self.code, self.at, self.qk
        stop = (self.key_stop(number) - keys.start).minimum(keys.size)
        end = (keys.size + self.tile.mr - 1).minimum(self.header.key_block)
        made = [(code.ds, at.ds)] * self.needs_ds + [(code.p, at.p)] * bool(code.dv_stores)
        for group in self.over_keys(number, keys.start, e.constant(0), stop, end, []):
            for offset, point in group:
                places = (gemm.acc_at(strip, in_tile, offset) for strip in (at.products, at.diff_products))
                point.accs = [e.load(place, self.real, self.tile.lanes) for place in places]
                for formula, target in made:
                    place = target.at(in_block * self.pitch * gemm.element_bytes).at(offset * gemm.element_bytes)
                    e.store(place, point.value_or(formula, 0))
                for store in code.score_stores:
                    with e.when(self.does_rows):
                        point.store(store)
                    point.values.clear()  # some were made in that branch

    def _sum_over_keys(self, number: Value, in_block: Value, stop: Value) -> None:
        """Adds to dQ, for one tile of rows."""
        gemm, dq = self.gemms[HEAD_DIM], self.dq
        a = dq.a.at(in_block * self.pitch * gemm.element_bytes)
        acc = dq.acc.at((number - self.top) // self.tile.mr * self.strips[HEAD_DIM])
        with self.e.loop(0, gemm.panels(self.sizes[HEAD_DIM])) as panel:
            b, c = dq.panels.at(panel * gemm.panel_bytes(self.header.key_block)), acc.at(panel * gemm.tile_bytes)
            self.sum_over[KEY](dq.kernel, a, b, 0, gemm.steps(stop), c, add=True)

    def _sum_over_rows(self, gradient: _Gradient, rows: Extent, keys: Value) -> None:
        """Adds to dK or dV, whose A is read down its columns."""
        e, axis, gemm = self.e, gradient.axis, self.gemms[gradient.axis]
        panel_bytes, word = gemm.panel_bytes(self.header.row_block), gemm.dot.k_pack * gemm.element_bytes
        self.pack_b(gemm, gradient.b, self.whole(axis), rows, gradient.panels, panel_bytes)
        self._remove_nonfinite(gradient, panel_bytes)
        matrix = self._k_packed(gradient.a, rows.size, keys + self.tile.mr - 1) if gemm.dot.k_pack > 1 else gradient.a
        with e.loop(0, gemm.panels(self.sizes[axis])) as panel, e.loop(0, ceil_div(keys, self.tile.mr)) as tile:
            c, steps = gradient.acc.at(panel * gemm.tile_bytes).at(tile * self.strips[axis]), gemm.steps(rows.size)
            a, b = matrix.at(tile * (self.tile.mr * word)), gradient.panels.at(panel * panel_bytes)
            self.sum_over[ROW](gradient.kernel, a, b, 0, steps, c, add=True)

    def _k_packed(self, matrix: Value, rows: Value, keys: Value) -> Value:
        """A copy with neighbouring rows side by side, as the dot instruction takes them."""
        e, gemm, lanes, copy = self.e, self.qk, self.tile.lanes, self.at.k_packed
        size, k_pack, dtype = gemm.element_bytes, gemm.dot.k_pack, self.code.p.dtype
        with e.loop(rows, gemm.steps(rows) * k_pack) as row, e.loop(0, keys, lanes) as key:
            e.store(matrix.at(row * self.pitch * size).at(key * size), e.constant(0, dtype, lanes))
        with e.loop(0, rows, k_pack) as top, e.loop(0, keys, lanes) as key:
            places = (matrix.at((top + row) * self.pitch * size).at(key * size) for row in range(k_pack))
            parts = [e.load(place, dtype, lanes) for place in places]
            e.store(copy.at(top * self.pitch * size).at(key * (size * k_pack)), k_packed(gemm.dot, parts))
        return copy

    def _look_for_nonfinite(self, gradient: _Gradient, is_made: Value, k: Extent) -> None:
        if self.scores.sees is not None:
            k = k._replace(size=is_made.select(k.size, 0))
            gradient.has_nonfinite = nonfinite.are_in(self, self.gemms[gradient.axis], gradient.b, k, gradient.axis)

    def _remove_nonfinite(self, gradient: _Gradient, panel_bytes: Value) -> None:
        if gradient.has_nonfinite is not None:
            with self.e.when(gradient.has_nonfinite):
                gemm = self.gemms[gradient.axis]
                nonfinite.remove(gemm, gradient.panels, gemm.panels(self.sizes[gradient.axis]) * panel_bytes)

    def _add_nonfinite(self, gradient: _Gradient, rows: Extent, in_block: Value, keys: Extent) -> None:
        """Those of a tile of rows, while its products are at hand."""
        if gradient.has_nonfinite is None:
            return
        gemm, axis, acc, (k, m) = self.qk, gradient.axis, gradient.acc, (rows, keys)
        if gradient is self.dq:
            acc, (k, m) = acc.at((rows.start - self.top) // self.tile.mr * self.strips[axis]), (keys, rows)

        def terms(kept: Value, summed: Value) -> tuple[Value, Value]:
            row, key = (kept, summed) if gradient is self.dq else (summed, kept)
            product = gemm.acc_at(self.at.products, row, key)
            return product, gradient.a.at(((in_block + row) * self.pitch + key) * gemm.element_bytes)

        with self.e.when(gradient.has_nonfinite):
            acc_at = functools.partial(self._acc_at, acc, axis)
            nonfinite.add_seen(self, self.gemms[axis], gradient.b, axis, k, m, terms, acc_at)

    def _acc_at(self, acc: Value, axis: int, row: Value, column: Value) -> Value:
        return self.gemms[axis].acc_at(acc.at(row // self.tile.mr * self.strips[axis]), row % self.tile.mr, column)

    def _clear(self, gradient: _Gradient, m: Value) -> None:
        self.clear(gradient.acc, ceil_div(m, self.tile.mr) * self.strips[gradient.axis], self.gemms[gradient.axis])

    def _finish(self, gradient: _Gradient, m: Extent) -> None:
        with self.e.loop(0, m.size) as row:
            for column, point in self.along(self.gemms[gradient.axis], {m.axis: m.start + row}, gradient.axis):
                acc = self.e.load(self._acc_at(gradient.acc, gradient.axis, row, column), self.real, self.tile.lanes)
                point.accs = [acc] * (DIFF_VALUE + 1)
                point.store(*gradient.stores)

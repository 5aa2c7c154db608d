"""The plan under construction, as primitives see it."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tilewright.core.arrays import Array
from tilewright.core.desc import Desc, block_size
from tilewright.core.dims import Shape, evaluate, product
from tilewright.core.dtypes import F32, F64, S8, S32, S64, U8, U16, UNPACKED, DType
from tilewright.core.quantized import Quantized
from tilewright.core.tree import leaves
from tilewright.kernels.control import Marker
from tilewright.kernels.conversion import encode, stored_as
from tilewright.kernels.formula import (
    Affine,
    Buffer,
    Expr,
    Load,
    Term,
    accumulator,
    const,
    index,
    load,
    loop,
    nodes_of,
    reindex,
    size,
)
from tilewright.kernels.plan import FAULT, Dot, Kernel, Map, Reduce, Reduction, Store, TargetInfo, WindowAxis
from tilewright.kernels.view import View
from tilewright.primitives.base.graph import Node, Operand, Requirement, Value, stored
from tilewright.primitives.base.indices import element_at, identity, per_group, replaced, varying


class Label(str):
    """An operation's name among a kernel's `ops`. It leads back to the operation, however the kernel is fused."""

    node: Node

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def _extremes(value: Value, constant: Callable[[Value], Array | None]) -> tuple[int, int] | None:
    """The least and the greatest of a constant's integers, where they are known."""
    data = constant(value) if value.dtype in (S8, U8, S32, S64) else None
    return None if data is None else (int(data.min()), int(data.max())) if data.size else (0, 0)


class Lowering:
    """Takes a graph's nodes in order, and collects their kernels and the `views` that say where each value lies.

    Formulas are of their operand's own axes until `reindex` moves them to a kernel's loops.
    """

    node: Node
    real: DType  # the float type that this node computes in

    def __init__(
        self,
        target_info: TargetInfo,
        constant: Callable[[Value], Array | None] = lambda _: None,
        captured: Callable[[Value], Array | None] = lambda _: None,
    ) -> None:
        self.target_info = target_info
        self.constant = constant  # the one that a value is, or is a view of, where it is known
        self.extremes = functools.cache(lambda value: _extremes(value, constant))
        self.captured = captured  # the constant that a value itself is, where it is known
        self.kernels: list[Kernel] = []
        self.views: dict[Value, View] = {}
        self.movable: set[Value] = set()  # constants that nothing has read yet, so any layout will do
        self.constant_derived: set[Value] = set()  # constants, and what is computed from them alone
        self.unused: set[Value] = set()  # results that nothing reads
        self.notes: list[str] = []
        self.requirements: list[Requirement] = []  # those that the kernels add to the graph's
        self.by_winograd: set[Value] = set()  # the results of convolutions
        self.workspaces: dict[Any, Any] = {}  # what forward passes have left, so that none runs twice
        self.write_counts = Counter[Buffer]()  # the kernels so far that write each
        self._pending_copies: dict[View, View] = {}  # a further result, and the scratch memory that holds it for now
        self._stashed: dict[tuple[Any, ...], View] = {}  # by this node
        self._undo_log: list[tuple[Value, View, bool]] = []  # each view that this node replaced, and if it was movable

    def lower(self, node: Node) -> None:
        self.node, self._may_overwrite = node, node.in_place
        self.real = F64 if node.result.is_weak or node.has_f64 else F32
        if not node.in_place and self.constant_derived.issuperset(leaves(node.operation).values()):
            self.constant_derived.add(node.result)
        start, self._undo_log, self._stashed = len(self.kernels), [], {}
        node.operation.lower(self)
        if node.in_place and any(kernel.overwrites_its_input() for kernel in self.kernels[start:]):
            del self.kernels[start:]  # and try again, into scratch memory
            for value, view, was_movable in reversed(self._undo_log):
                self.views[value] = view
                if was_movable:
                    self.movable.add(value)
            self._may_overwrite, self._stashed, self.workspaces = False, {}, {}  # their kernels may have gone
            node.operation.lower(self)
        while self._pending_copies:
            self._copy_into(*self._pending_copies.popitem()[::-1])
        if node.result not in self.unused and self._written is not self.views[node.result]:
            self._copy_into(self._written, self.views[node.result])

    def add(self, kernel: Kernel) -> None:
        name, *steps = self.node.operation.labels
        label = Label(name)
        label.node = self.node
        self.kernels.append(replace(kernel, ops=(label, *steps)))
        self.write_counts.update(kernel.writes())

    def add_map(self, sizes: Shape, *stores: Store) -> None:
        self.add(Map(sizes=sizes, stores=stores))

    def view(self, value: Value, if_any: Desc | None = None) -> View:
        """The first to ask for an input of layout "any" decides it."""
        view = self.views[value]
        if view.desc.is_any:
            view = View(view.buffer, if_any or Desc.dense(view.shape, view.dtype))
            view.buffer.nbytes = view.desc.nbytes
        self._fix_layout(value, view)
        return view

    def prefer(
        self, operand: Operand, order: Sequence[int], blocks: tuple[tuple[int, int], ...] = (), as_: DType | None = None
    ) -> None:
        """Asks for a layout, if it is still open. `as_` is another type for a constant, such as a byte for a nibble."""
        value = stored(operand)
        desc, held = Desc.dense(value.shape, value.dtype, order, blocks), self.views[value]
        desc = desc.retyped(as_) if as_ and value in self.movable else desc
        if value in self.movable and not (held.dtype is desc.dtype and held.desc.same_layout(desc)):
            self._fix_layout(value, self.copy(held, desc))
        self.view(value, desc)

    def read(self, operand: Operand) -> Expr:
        """What the operand stands for, in a type that formulas compute in."""
        if isinstance(operand, Value):
            element = self.view(operand).read()
            return element.to(self.real) if element.dtype.is_float else element
        return self.centred(operand).to(self.real) * self.parameter(operand, operand.scale).to(self.real)

    def centred(self, operand: Operand) -> Expr:
        """The values less their zero point, before any scale."""
        values = self.read(stored(operand))
        if isinstance(operand, Value) or operand.zero_point is None:
            return values
        zero_point = self.parameter(operand, operand.zero_point)
        if values.dtype is S32 and stored(operand).dtype.bits > 8:
            common = F64  # which holds the difference
        else:
            is_narrow = stored(operand.zero_point).dtype.bits <= 8 or values.dtype is S64
            common = values.dtype if is_narrow and not zero_point.dtype.is_float else self.real
        return values.to(common) - zero_point.to(common)

    def parameter(self, operand: Quantized, part: Value) -> Expr:
        """A scale or zero point, as a formula of the values' axes."""
        return per_group(self.read(part), operand.sharing(part))

    def broadcast(self, operand: Operand) -> Expr:
        """As a formula of the result's axes."""
        return self.read_at(operand, identity(len(self.node.result.shape)))

    def read_at(self, operand: Operand, at: Sequence[Affine | Expr]) -> Expr:
        """With its axes at these positions. As in broadcasting, they are matched from the last."""
        return reindex([self.read(operand)], at[len(at) - len(operand.shape) :])[0]

    def float_dot(self, fpmath: str | None, *operands: Operand) -> Dot:
        """A dot instruction, if they all come in its type or may be rounded to it."""
        for dot in (dot for dot in self.target_info.dots if dot.acc is self.real):
            is_exact = not dot.rounds_to and all(isinstance(x, Value) and x.dtype is dot.a for x in operands)
            if is_exact or dot.may_round(fpmath):
                return dot
        return Dot(self.real, self.real, self.real)

    def dot_operand(self, operand: Operand, dtype: DType) -> Expr:
        """As a dot instruction of that float type takes it."""
        if isinstance(operand, Value) and (view := self.view(operand)).dtype is dtype:
            return view.element()
        return encode(self.read(operand).to(self.real), dtype)

    def result(self, desc: Desc | None = None, *, like: Sequence[Operand] = ()) -> View:
        """Where the node's kernels write: laid out as `desc`, or like the first of `like` that has every axis."""
        value = self.node.result
        if not self.node.in_place:
            desc = desc or Desc.dense(value.shape, value.dtype, self._order(like))
            self.views[value] = View.new(desc)
        self._written = final = self.view(value)
        if self.node.in_place and not self._may_overwrite:
            self._written = View.new(Desc.dense(value.shape, UNPACKED.get(value.dtype, value.dtype), final.desc.order))
        elif final.dtype.bits == 4:
            self._written = self._bytes_for(final)
        self._clear_padding(self._written)
        return self._written

    def wants(self, result: Value) -> bool:
        """Of an operation with several results, one that is not wanted need not be computed."""
        return result not in self.unused

    def extra(self, number: int, order: Sequence[int] | None = None) -> View:
        """Where the node's kernels write one of its further results."""
        value = self.node.extras[number]
        view = self.views[value] = View.new(Desc.dense(value.shape, value.dtype, order))
        return view

    def further_result(self, value: Value) -> View:
        """Where the node's kernels write an operand that it fills."""
        written = final = self.view(value)
        touched = [self.node.result, *leaves(self.node.operation).values()]
        if sum(self.views[other].buffer is final.buffer for other in touched) > 1:
            written = self._pending_copies[final] = View.new(Desc.dense(final.shape, final.dtype, final.desc.order))
        self._clear_padding(written)
        return written

    def alias(self, view: View) -> None:
        """Makes the node's result a view of memory that exists."""
        if self.node.result in self.constant_derived and view.is_outside:
            # A requirement stops any call that gets here, but constant folding would read it.
            view = View.new(Desc.dense(view.shape, view.dtype))
        self._written = self.views[self.node.result] = view

    def refuse(self, condition: Expr, shape: Shape, message: str) -> None:
        """Stops the program with `message` if `condition` holds anywhere."""
        store = Store(load(S32, FAULT, 0, ()), accumulator(S32).maximum(0))
        reductions = (Reduction("max", condition.to(S32)),)
        self.add(Reduce(sizes=shape, reduced=len(shape), reductions=reductions, stores=(store,), fault=message))

    def mark(self, markers: Sequence[Marker], words: Sequence[Expr]) -> None:
        """Adds the markers, of which the first read these words."""
        views = [View.new(Desc.dense((), S64)) for _ in words]
        if words:
            self.add_map((), *(view.write(word.to(S64)) for view, word in zip(views, words)))
        for marker, view in itertools.zip_longest(markers, views):
            self.add(replace(marker, source=view and view.element()))
        self.workspaces = {}  # their kernels may not have run, or their operands may have changed since

    def scratch(self, desc: Desc) -> View:
        """New memory, with zeros in its padding."""
        view = View.new(desc)
        self._clear_padding(view)
        return view

    def stash(
        self, formula: Expr, shape: Shape, dtype: DType, order: Sequence[int] | None = None, along: Sequence[int] = ()
    ) -> View:
        """Computes a formula into scratch memory, once along the axes that it does not vary on, `along` aside."""
        desc = Desc.dense(varying([formula], shape, along), dtype, order)
        key = formula, desc, *(self.write_counts[place.buffer] for place in nodes_of(Load, formula))
        if key not in self._stashed:  # the phases of a deconvolution ask for the same
            view = self._stashed[key] = View.new(desc)
            store = view.write_bits(formula) if formula.dtype is stored_as(dtype) is dtype else view.write(formula)
            self.add_map(view.shape, store)
        return self._stashed[key]

    def summed(self, formula: Expr, sizes: Shape, reduced: int, window_axes: tuple[WindowAxis, ...] = ()) -> Expr:
        """Sums over the last axes into scratch memory, and returns a formula of the others."""
        kept = len(sizes) - reduced
        view = View.new(Desc.dense(varying([formula], sizes[:kept], [w.axis for w in window_axes]), formula.dtype))
        reductions, stores = (Reduction("sum", formula),), (view.write(accumulator(formula.dtype)),)
        sizes = (*view.shape, *sizes[kept:])
        self.add(Reduce(sizes=sizes, reduced=reduced, window_axes=window_axes, reductions=reductions, stores=stores))
        return view.read()

    def copy(self, source: View, desc: Desc) -> View:
        target = View.new(desc)
        self._copy_into(source, target)
        return target

    def _fix_layout(self, value: Value, view: View) -> None:
        self._undo_log.append((value, self.views[value], value in self.movable))
        self.views[value] = view
        self.movable.discard(value)

    def _order(self, operands: Sequence[Operand]) -> Sequence[int] | None:
        shape = self.node.result.shape
        whole = [stored(operand) for operand in operands if len(operand.shape) == len(shape)]
        whole.sort(key=lambda value: (self.views[value].desc.is_any, -evaluate(product(value.shape))))
        order = self.view(whole[0]).desc.order if whole else None
        for value in whole:
            self.prefer(value, order or ())
        return order

    def _copy_into(self, source: View, target: View) -> None:
        """Copies stored values, bit for bit."""
        if target.dtype.bits != 4:
            self._clear_padding(target)
            place = target.element()
            self.add_map(target.shape, Store(place, source.element().to(place.dtype)))
            return
        if source.desc != target.desc.retyped(source.dtype) or source.buffer.nbytes != target.buffer.nbytes * 2:
            source, values = self._bytes_for(target), source
            self._clear_padding(source)
            self.add_map(target.shape, source.write_bits(values.element().to(U8)))
        pair, packed = load(U16, source.buffer, 0, [Term(0, 1, 1)]), load(U8, target.buffer, 0, [Term(0, 1, 1)])
        self.add_map((target.buffer.nbytes,), Store(packed, (pair & 15 | pair >> 4 & 0xF0).to(U8)))

    def _bytes_for(self, packed: View) -> View:
        """Two threads must not share a byte, so 4-bit values are written a byte each, and packed afterwards."""
        count = packed.buffer.nbytes * 2
        flat = View.new(Desc.dense((count,), UNPACKED[packed.dtype]))
        if product(packed.desc.padded_shape) != count:
            kept = packed.restrided((count,), (1,), -packed.offset).element().to(U8)
            self.add_map((count,), flat.write_bits(kept if self.node.in_place else const(0, U8)))
        return View(flat.buffer, packed.desc.retyped(flat.dtype), packed.offset)

    def _clear_padding(self, view: View) -> None:
        padded = view.desc.padded_shape
        for axis, (extent, full) in enumerate(zip(view.shape, padded)):
            if extent != full:
                block = block_size(view.desc.blocks, axis)
                at = replaced(identity(len(padded)), axis, loop(axis) + (full - block))
                place = element_at(view, at, padding=True).only_where(index(axis) >= size(extent - (full - block)))
                self.add_map(replaced(padded, axis, block), Store(place, const(0, place.dtype)))

"""Reshape, transpose and slice. Their results share `src`'s memory where the strides allow."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from tilewright.core.desc import MAX_RANK, Desc, read_permutation
from tilewright.core.dims import Dim, Shape, Symbolic, is_integer, product
from tilewright.core.errors import Unsupported
from tilewright.kernels.formula import const
from tilewright.kernels.view import View
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Node, Value
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Gradients, Operation, Tape
from tilewright.primitives.movement.indexing import Span, read_entry


@dataclass(eq=False)
class ViewOperation(Operation):
    operands = ("src",)
    is_writable: ClassVar[bool] = True  # if `src` is
    src: Value

    def unblocked(self, plan: Lowering) -> View:
        """`src`, or a copy of it if strides alone cannot say where its elements lie."""
        source = plan.view(self.src)
        desc = source.desc
        return plan.copy(source, Desc.dense(desc.shape, desc.dtype, desc.order)) if desc.blocks else source


@dataclass(eq=False)
class Transpose(ViewOperation):
    name = "transpose"
    axes: tuple[int, ...]

    def check(self, ask: Checker) -> Shape:
        self.axes = read_permutation(self.axes, len(self.src.shape))
        return tuple(self.src.shape[axis] for axis in self.axes)

    def lower(self, plan: Lowering) -> None:
        source = plan.view(self.src)
        plan.alias(View(source.buffer, source.desc.permuted(self.axes), source.offset))

    @property
    def inverse(self) -> tuple[int, ...]:
        return tuple(map(self.axes.index, range(len(self.axes))))

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        return {"src": tape(Transpose(diff, self.inverse))}


@dataclass(eq=False)
class Reshape(ViewOperation):
    name = "reshape"
    shape: Shape
    must_share: bool = field(default=False, init=False)  # since it is written, and `src` is read afterwards

    def check(self, ask: Checker) -> Shape:
        given, count = self.shape, product(self.src.shape)
        expected = f"a shape with as many elements as {self.src.shape}"
        shape = [int(n) if is_integer(n) else n for n in given]
        valid = all(isinstance(n, Symbolic) or (is_integer(n) and n >= -1) for n in shape)
        if not valid or len(shape) > MAX_RANK or shape.count(-1) > 1 or (-1 in shape and 0 in shape):
            raise ask.error("shape", expected, given)
        self.shape = tuple(count // product(n for n in shape if n != -1) if n == -1 else n for n in shape)
        ask.equal(product(self.shape), count, "shape", expected, given)
        return self.shape

    @property
    def may_copy(self) -> bool:
        """Whether some layout has no strides for the result, which is so if it merges axes."""
        shape = self.src.shape
        return self.strides_in(Desc.dense(shape, self.src.dtype, range(len(shape))[::-1])) is None

    def strides_in(self, desc: Desc) -> Shape | None:
        return _strides_for(desc, self.shape)

    def lower(self, plan: Lowering) -> None:
        source = plan.view(self.src)
        strides = self.strides_in(source.desc)
        if strides is None:
            if self.must_share:
                raise Unsupported(
                    f"reshape: its result is written, and is a copy of {source.desc}; "
                    "write to the source, or to a copy of the result"
                )
            source = plan.copy(source, Desc.dense(source.shape, source.dtype))
            strides = Desc.dense(self.shape, source.dtype).strides
        plan.alias(source.restrided(self.shape, strides))

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        return {"src": tape(Reshape(diff, self.src.shape))}


@dataclass(eq=False)
class Ravel(Reshape):
    """As in NumPy, it copies a source that has gaps, though a stride could pass over them."""

    tag = "ravel"
    may_copy = True

    def strides_in(self, desc: Desc) -> Shape | None:
        return (1,) if desc.same_layout(Desc.dense(desc.shape, desc.dtype)) else None


@dataclass(eq=False)
class Arrange(ViewOperation):
    """`src` with its axes in this `order` in memory, or in that of another value. Only a pass records it."""

    name, tag = "reorder", "arrange"
    order: tuple[int, ...] | Value

    def lower(self, plan: Lowering) -> None:
        order = plan.view(self.order).desc.order if isinstance(self.order, Value) else self.order
        plan.prefer(self.src, order)
        source = plan.view(self.src)
        dense = Desc.dense(source.shape, source.dtype, order)
        if source.desc.same_layout(dense):
            plan.alias(View(source.buffer, dense, source.offset))
        else:
            plan.alias(source if source.desc.order == order and not source.desc.blocks else plan.copy(source, dense))


@dataclass(eq=False)
class Slice(ViewOperation):
    """Once checked, `index` has a Span or a position for each axis, and None for each new axis."""

    name = "slice"
    index: tuple[Any, ...]

    def check(self, ask: Checker) -> Shape:
        given = list(self.index)
        dots = [number for number, entry in enumerate(given) if entry is ...]
        missing = len(self.src.shape) - sum(entry is not None and entry is not ... for entry in given)
        if missing < 0 or len(dots) > 1:
            raise ask.error("index", f"at most {len(self.src.shape)} indices and one ellipsis", self.index)
        gap = dots[0] if dots else len(given)
        given[gap : gap + 1] = [slice(None)] * missing
        sizes = iter(self.src.shape)
        self.index = tuple(None if entry is None else read_entry(ask, entry, next(sizes)) for entry in given)
        return tuple(1 if e is None else e.length for e in self.index if isinstance(e, Span | None))

    def lower(self, plan: Lowering) -> None:
        plan.alias(_sliced(self.unblocked(plan), self.index, plan.node.result.shape))

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        return {"src": tape(SliceBackward(diff, self.src.shape, self.index))}


@dataclass(eq=False)
class SliceBackward(Operation):
    """Zeros of this `shape`, with `diff_dst` where the slice was."""

    name, operands = "slice_backward", ("diff_dst",)
    diff_dst: Value
    shape: Shape
    index: tuple[Any, ...]

    def check(self, ask: Checker) -> Shape:
        return self.shape

    def lower(self, plan: Lowering) -> None:
        dst = plan.result(like=[self.diff_dst])
        part = _sliced(dst, self.index, self.diff_dst.shape)
        plan.add_map(dst.shape, dst.write(const(0, plan.real)))
        plan.add_map(part.shape, part.write(plan.read(self.diff_dst)))

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        return {"diff_dst": tape(Slice(diff, self.index))}


class Aliases:
    """Which values of these nodes may share memory."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.bases: dict[Value, Value] = {}  # of each view
        for node in nodes:
            if isinstance(node.operation, ViewOperation):
                self.bases[node.result] = self.base(node.operation.src)
        self._written = {self.base(value) for node in nodes for value in node.overwritten.values()}

    def base(self, value: Value) -> Value:
        """What it is a view of, or else itself."""
        return self.bases.get(value, value)

    def is_never_written(self, *values: Value) -> bool:
        """Whether nothing writes to them in place, so that they read the same anywhere in the program."""
        return self._written.isdisjoint(map(self.base, values))


def _sliced(source: View, index: tuple[Any, ...], shape: Shape) -> View:
    old_strides, strides = iter(source.desc.strides), list[Dim]()
    shift: Dim = 0
    for entry in index:
        stride = 0 if entry is None else next(old_strides)
        if isinstance(entry, Span | None):
            strides.append(stride * entry.step if entry else 0)
        if entry is not None:
            shift += stride * (entry.start if isinstance(entry, Span) else entry)
    return source.restrided(shape, strides, shift)


def _strides_for(desc: Desc, shape: Shape) -> Shape | None:
    """Strides that show the same memory in another shape, if there are any."""
    if desc.blocks:
        return None
    runs: list[tuple[Dim, Dim]] = []  # (size, stride) of each stretch of axes that are contiguous with each other
    for extent, stride in zip(desc.shape, desc.strides):
        if extent != 1:
            merges = runs and runs[-1][1] == stride * extent
            runs.append((extent * runs.pop()[0] if merges else extent, stride))
    strides: list[Dim] = []
    covered: Dim = 1
    for extent in reversed(shape):
        if len(runs) > 1 and covered == runs[-1][0] and extent != 1:
            runs.pop()
            covered = 1
        strides.insert(0, covered * runs[-1][1] if runs else 1)
        covered *= extent
    return tuple(strides) if len(runs) <= 1 else None

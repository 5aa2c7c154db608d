"""The kernel descriptions. A plan is a list of them, run in order. They say what to compute, and never how."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from tilewright.core.dims import Dim, Shape, ceil_div, maximum
from tilewright.core.dtypes import DType
from tilewright.core.locks import cached_property
from tilewright.kernels.formula import (
    ZERO,
    Accumulator,
    Affine,
    Buffer,
    Expr,
    Load,
    Size,
    conjuncts,
    index,
    loop,
    nodes,
    nodes_of,
    reindex,
    size,
)


class Store(NamedTuple):
    place: Load
    value: Expr

    @staticmethod
    def of(place: Expr, value: Expr) -> "Store":
        """From the formulas of a store, once they have been rewritten."""
        assert isinstance(place, Load)
        return Store(place, value)


class Dot(NamedTuple):
    """One step of a sum of products: `k_pack` neighbours of each operand, whose products join one accumulator."""

    a: DType
    b: DType
    acc: DType
    k_pack: int = 1
    instruction: str = ""  # the engine's name for it
    accumulates: bool = True  # whether the instruction takes the accumulator too
    rows: int = 1  # of `a`, that it takes at once
    rounds_to: str = ""  # the lower precision that it multiplies in, if it rounds its operands itself
    widening: str = ""  # if it first sums pairs in 16 bits, which saturate: the instruction that adds those up
    may_saturate: bool = False  # whether these operands may do so, and the engine must prevent it

    def stays_exact(self, a: tuple[int, int], b: tuple[int, int]) -> bool:
        """For integers within these limits."""
        return not self.widening or all(-(1 << 15) <= 2 * x * y < 1 << 15 for x in a for y in b)

    def may_round(self, fpmath: str | None) -> bool:
        """Whether that mode lets f32 operands be narrowed to it. Every mode but "strict" allows tf32."""
        return fpmath not in (None, "strict") if self.rounds_to else fpmath in (self.a, "any")


class Product(Expr):
    """`a * b`, in the types that `dot` takes. It stands only as the term of a sum."""

    dot: Dot

    @property
    def a(self) -> Expr:
        return self.operands[0]

    @property
    def b(self) -> Expr:
        return self.operands[1]

    @property
    def scales(self) -> tuple[Expr, ...]:
        """Any scale of each group's sum, and then any value that the sum starts from."""
        return self.operands[2:]


class Span(NamedTuple):
    """An axis's loop runs only over [start, stop), which are formulas of the axes before it."""

    axis: int
    start: Expr
    stop: Expr


class Reduction(NamedTuple):
    """A "sum", "mul", "max" or "min". Later formulas read its result as `accumulator(dtype, its number)`."""

    op: str
    term: Expr

    @staticmethod
    def of_products(dot: Dot, a: Expr, b: Expr, *scale: Expr) -> "Reduction":
        return Reduction(
            "sum", Product.intern("product", scale[0].dtype if scale else dot.acc, (a, b, *scale), dot=dot)
        )

    def identity(self) -> float:
        if self.op in ("sum", "mul"):
            return int(self.op == "mul")
        least, greatest = (-math.inf, math.inf) if self.term.dtype.is_float else self.term.dtype.limits
        return least if self.op == "max" else greatest

    def combine(self, a: Any, b: Any) -> Any:
        if self.op in ("sum", "mul"):
            return a + b if self.op == "sum" else a * b
        return a.maximum(b) if self.op == "max" else a.minimum(b)


class WindowAxis(NamedTuple):
    """One axis of a sliding window. Taps whose position lies outside [0, extent) are padding, and are skipped."""

    axis: int
    tap: int
    stride: Dim
    dilation: Dim
    padding: Dim
    extent: Dim

    @property
    def position(self) -> Affine:
        return loop(self.axis) * self.stride + loop(self.tap) * self.dilation + -self.padding

    def taps(self, count: Dim) -> tuple[Expr, Expr]:
        """The first tap inside, and the first beyond, as formulas of `axis`."""
        start = index(self.axis) * size(self.stride) - size(self.padding)
        first, last = (ceil_div((edge - start).maximum(0), size(self.dilation)) for edge in (0, size(self.extent)))
        return first.minimum(size(count)), last.minimum(size(count))

    def meets_padding(self, sizes: Shape) -> bool:
        """False where it provably never does."""
        if self.padding != 0:
            return True
        reach = (sizes[self.axis] - 1) * self.stride + (sizes[self.tap] - 1) * self.dilation + 1
        return maximum(reach, self.extent) != self.extent


@dataclass(frozen=True, eq=False)
class Repeat:
    """The kernels that share one run in turn, `count` times over.

    If it has `private` buffers, its steps are independent. Each may then run on any thread, which has its own of those.
    """

    count: Dim
    private: tuple[Buffer, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """Loops of these `sizes`. The last `reduced` axes are summed or otherwise reduced."""

    sizes: Shape
    stores: tuple[Store, ...]
    reduced: int = 0
    reductions: tuple[Reduction, ...] = ()
    window_axes: tuple[WindowAxis, ...] = ()
    spans: tuple[Span, ...] = ()
    ops: tuple[str, ...] = ()  # what it was lowered from
    fault: str | None = None  # a kernel that stores nonzero in FAULT stops the plan, with this message
    repeat: Repeat | None = None
    is_rare: bool = False  # whether its `guards` seldom hold, so that an engine should test them before it computes

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def kept(self) -> int:
        return len(self.sizes) - self.reduced

    def bounds(self) -> dict[int, tuple[Expr, Expr]]:
        """Where each reduced axis's loop starts and stops."""
        whole = {axis: (ZERO, size(self.sizes[axis])) for axis in range(self.kept, len(self.sizes))}
        taps = {along.tap: along.taps(self.sizes[along.tap]) for along in self.window_axes}
        return whole | taps | {axis: (start, stop) for axis, start, stop in self.spans}

    def formulas(self) -> list[Expr]:
        return [*self._controls(), *(formula for store in self.stores for formula in store)]

    @cached_property
    def parts(self) -> tuple[Expr, ...]:
        """Each node of its formulas once, operands first."""
        return tuple(nodes(self.formulas()))

    def places(self) -> list[Load]:
        """All that it loads or stores."""
        return [node for node in self.parts if isinstance(node, Load)]

    def _controls(self) -> list[Expr]:
        return [
            *(reduction.term for reduction in self.reductions),
            *(bound for span in self.spans for bound in span[1:]),
        ]

    def rewritten(self, change: Callable[[list[Expr]], list[Expr]], **fields: Any) -> Self:
        changed = iter(change(self.formulas()))
        reductions = tuple(Reduction(reduction.op, next(changed)) for reduction in self.reductions)
        spans = tuple(Span(span.axis, next(changed), next(changed)) for span in self.spans)
        stores = tuple(Store.of(next(changed), next(changed)) for _ in self.stores)
        return replace(self, reductions=reductions, spans=spans, stores=stores, **fields)

    def loads(self) -> list[Load]:
        return list(self._loads)

    @cached_property
    def _loads(self) -> list[Load]:
        read = [formula for store in self.stores for formula in (*store.place.operands, store.value)]
        return nodes_of(Load, *self._controls(), *read)

    def reads(self) -> set[Buffer]:
        return {node.buffer for node in self._loads}

    def writes(self) -> set[Buffer]:
        return {store.place.buffer for store in self.stores}

    def buffers(self) -> list[Buffer]:
        """All that it touches, in an order that never varies."""
        return list(dict.fromkeys(node.buffer for node in self.places()))

    def product(self, number: int) -> Product:
        term = self.reductions[number].term
        assert isinstance(term, Product)
        return term

    def guards(self) -> list[Expr]:
        """The conditions that every store is made under."""
        first, *others = (conjuncts(place.valid) for place, _ in self.stores)
        return [condition for condition in first if all(condition in found for found in others)]

    def overwrites_its_input(self) -> bool:
        """Whether some point of the loops may read what another writes."""
        places, written = {store.place for store in self.stores}, self.writes()
        return any(node.buffer in written and node not in places for node in self.loads())

    def dims(self) -> list[Dim]:
        found = [*self.sizes, *(dim for along in self.window_axes for dim in along)]
        for node in self.parts:
            if isinstance(node, Load):
                found += [node.offset, *(term.stride for term in node.terms)]
            elif isinstance(node, Size):
                found.append(node.dim)
        return found


class Undo(NamedTuple):
    """How to get back what a kernel has read: a function that pickles, from the bytes of these buffers to its bytes."""

    function: Callable[..., Any]
    buffers: tuple[Buffer, ...]


@dataclass(frozen=True, kw_only=True)
class Map(Kernel):
    """Stores formulas at every point. One that packs a constant by more than copying may say how to `undo` that."""

    undo: Undo | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, kw_only=True)
class Reduce(Kernel):
    """Reductions in order, each of which may read the accumulators of those before it.

    A store may vary along the reduced axes. Its points are then taken in order, so it may add to what it finds.
    With `in_order`, so are the points along the last kept axis.
    """

    in_order: bool = False


@dataclass(frozen=True, kw_only=True)
class Window(Kernel):
    """One reduction over the taps of `window_axes`, then the stores."""


@dataclass(frozen=True, kw_only=True)
class Contract(Kernel):
    """One reduction, the sum of `a * b`, then the stores. With a `scale`, the sum over each group of K is scaled.
    A formula for what each group's sum starts from may follow the scale.

    The axes are `batches` of them, those of M, one of N, the taps of `window_axes`, and one of K.
    `a` does not vary along N, nor `b` along M. K is a multiple of the dot's `k_pack`.
    """

    batches: int

    @property
    def column(self) -> int:
        return self.kept - 1

    @property
    def a(self) -> Expr:
        return self.product(0).a

    @property
    def b(self) -> Expr:
        return self.product(0).b

    @property
    def scale(self) -> Expr | None:
        return next(iter(self.product(0).scales), None)

    @property
    def dot(self) -> Dot:
        return self.product(0).dot


class TargetInfo(NamedTuple):
    """What lowering must know of an engine: how it wants the operands of a Contract."""

    dots: Sequence[Dot]  # its dot instructions; any other sum is of multiply-adds
    width: Callable[[DType, int], int]  # columns of `b` that lie together, from the accumulator's type and the columns
    reads_any_stride: bool = False  # whether an operand is as well read where it lies as from a copy
    square: int = 0  # if not 0, the side of the blocks that 4-bit weights lie in; others then lie in none
    cache_bytes: int = 0  # that a core keeps for a Repeat's private buffers, or 0 if the engine runs no such Repeat
    cores: int = 1


FAULT = Buffer(4)
# Three s64, which the engine sets at each call: the runs before this one, a word of the system's entropy, and 0.
RUN = Buffer(24)


def moved(stores: Sequence[Store], at: Sequence[Affine]) -> tuple[Store, ...]:
    return tuple(Store.of(*reindex(store, at)) for store in stores)


def stages(reductions: Sequence[Reduction]) -> list[list[int]]:
    """The numbers of the reductions in each pass. Neighbours that do not read each other share one."""
    found: list[list[int]] = []
    for number, reduction in enumerate(reductions):
        if not found or any(node.number >= found[-1][0] for node in nodes_of(Accumulator, reduction.term)):
            found.append([])
        found[-1].append(number)
    return found

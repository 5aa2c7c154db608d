"""The Serial kernel: at each point of its kept axes, statements that run in order. `steps.py` writes them.

A formula is worked out when its statement runs, from the variables and the memory as they are then. Index maps have
terms for the kept axes alone, so a position that a loop or a variable gives is in a Load's computed offset.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from tilewright.core.dims import Dim
from tilewright.core.locks import cached_property
from tilewright.kernels.formula import Buffer, Expr, Load, nodes, nodes_of
from tilewright.kernels.plan import Kernel, Reduction, Store


class Local(Expr):
    """A variable, or a loop's counter. It lasts from its first assignment to the end of that block."""

    number: int
    is_per_turn: bool  # whether each turn of a Parallel has its own


@dataclass(frozen=True)
class Statement:
    def formulas(self) -> list[Expr]:
        """Its own, without those of any body."""
        return [value for value in vars(self).values() if isinstance(value, Expr)]

    def rewritten(self, change: Callable[[Expr], Expr]) -> Self:
        return replace(self, **{name: change(x) for name, x in vars(self).items() if isinstance(x, Expr)})


@dataclass(frozen=True)
class Assign(Statement):
    variable: Expr
    value: Expr


@dataclass(frozen=True)
class Write(Statement):
    place: Expr
    value: Expr


@dataclass(frozen=True)
class Prefetch(Statement):
    """A hint, which an engine may ignore. The place may lie beyond its array."""

    place: Expr


@dataclass(frozen=True)
class Accumulate(Statement):
    """In a Parallel: combines a term of each turn, in any order, into a variable that is read only after the loop."""

    variable: Expr
    op: str
    term: Expr

    @property
    def reduction(self) -> Reduction:
        return Reduction(self.op, self.term)


@dataclass(frozen=True)
class Block(Statement):
    body: tuple[Statement, ...] = field(default=(), kw_only=True)

    def rewritten(self, change: Callable[[Expr], Expr]) -> Self:
        return replace(super().rewritten(change), body=tuple(each.rewritten(change) for each in self.body))

    def assigned(self) -> list[Expr]:
        """The variables that it sets, its own included."""
        return [*dict.fromkeys(each.variable for each in walk(self.body) if isinstance(each, Assign | Accumulate))]


@dataclass(frozen=True)
class When(Block):
    condition: Expr


@dataclass(frozen=True)
class While(Block):
    condition: Expr


@dataclass(frozen=True)
class Loop(Block):
    """`for counter in range(start, stop, step)`. Those three are worked out once, and the step is positive."""

    counter: Expr
    start: Expr
    stop: Expr
    step: Expr


@dataclass(frozen=True)
class Parallel(Block):
    """`for counter in range(stop)`, where no turn touches what another writes, so that an engine may run many at once.

    It holds no While or Parallel, and the conditions and bounds in it are the same for all turns.
    """

    counter: Expr
    stop: Expr


def walk(body: Iterable[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, Block):
            yield from walk(statement.body)


def differs_by_turn(*formulas: Expr) -> bool:
    return any(node.is_per_turn for node in nodes_of(Local, *formulas))


class Private(NamedTuple):
    """Working memory. The buffer has `nbytes` for each point, but points that do not run at once may share theirs."""

    buffer: Buffer
    nbytes: Dim


@dataclass(frozen=True, kw_only=True)
class Serial(Kernel):
    """Runs `body` at each point of the kept axes. No point touches what another writes.

    The one reduced axis is no loop. It only tells how many elements a point works on, which may be none.
    """

    body: tuple[Statement, ...]
    cycles: float  # roughly, for each of those elements
    private: tuple[Private, ...] = ()
    reduced: int = 1
    stores: tuple[Store, ...] = field(init=False, compare=False)  # those in `body`, but for the private ones

    def __post_init__(self) -> None:
        stores = (Store.of(each.place, each.value) for each in walk(self.body) if isinstance(each, Write))
        object.__setattr__(self, "stores", tuple(store for store in stores if not self.is_private(store.place)))

    def is_private(self, place: Load) -> bool:
        return any(place.buffer is buffer for buffer, _ in self.private)

    def formulas(self) -> list[Expr]:
        return [formula for statement in walk(self.body) for formula in statement.formulas()]

    def rewritten(self, change: Callable[[list[Expr]], list[Expr]], **fields: Any) -> Self:
        changed = dict(zip(formulas := self.formulas(), change(formulas)))
        return replace(self, body=tuple(each.rewritten(changed.__getitem__) for each in self.body), **fields)

    def loads(self) -> list[Load]:
        """With the places that it stores to. It may leave any as it was, so no pass may take it for their producer."""
        return [place for place in self.places() if not self.is_private(place)]

    @cached_property
    def _loads(self) -> list[Load]:
        read = ((*x.place.operands, x.value) if isinstance(x, Write) else x.formulas() for x in walk(self.body))
        found = nodes(formula for formulas in read for formula in formulas)
        return [node for node in found if isinstance(node, Load) and not self.is_private(node)]

    def buffers(self) -> list[Buffer]:
        return [*dict.fromkeys([*super().buffers(), *(buffer for buffer, _ in self.private)])]

    def ordered(self) -> set[Buffer]:
        """The buffers whose loads must stay in order with the stores."""
        return self.writes() | {buffer for buffer, _ in self.private}

    def guards(self) -> list[Expr]:
        return []

    def overwrites_its_input(self) -> bool:
        """An element that a statement reads in order to replace it does not count."""
        written = self.writes()
        return any(
            place.buffer in written and not (isinstance(statement, Write) and place is statement.place)
            for statement in walk(self.body)
            for place in nodes_of(Load, *statement.formulas())
        )

    def dims(self) -> list[Dim]:
        return [*super().dims(), *(nbytes for _, nbytes in self.private)]

"""What a trace records: operations on values, in program order."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from tilewright.core.arrays import Array
from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Shape, Symbol
from tilewright.core.dtypes import F64, DType
from tilewright.core.memory import Memory
from tilewright.core.quantized import Quantized
from tilewright.core.tree import leaves, map_leaves

if TYPE_CHECKING:
    from tilewright.primitives.base.operation import Operation


@dataclass(eq=False)
class Value:
    """A tensor. Its layout is decided when it is lowered."""

    shape: Shape
    dtype: DType
    is_weak: bool = False  # a Python number, held as f64 or s64, which never widens an array


Operand: TypeAlias = Value | Quantized  # the parts of a Quantized are Values here


class Node(NamedTuple):
    """With `in_place`, `result` exists already and is overwritten, which every view of it sees."""

    operation: "Operation"
    result: Value
    in_place: bool = False
    extras: tuple[Value, ...] = ()  # further results, such as a norm's statistics
    name: str = ""  # of the model's own node that it came from, for a profile

    @property
    def has_f64(self) -> bool:
        """Whether an array makes it compute in f64. Dropout's probability does not."""
        operands = (value for path, value in leaves(self.operation).items() if path != ".dropout.p")
        return any(value.dtype is F64 and not value.is_weak for value in (self.result, *operands))

    @property
    def overwritten(self) -> dict[str, Value]:
        """The values that exist already and that it writes, by the argument's name."""
        return self.operation.filled | ({"out": self.result} if self.in_place else {})

    def renamed(self, name: Callable[[Value], Value]) -> "Node":
        """With `name(value)` for each operand and result."""
        operation = map_leaves(lambda value, _: name(value), self.operation)
        return self._replace(operation=operation, result=name(self.result), extras=tuple(map(name, self.extras)))


class Requirement(NamedTuple):
    """`low <= high`, checked at each call that brings new run-time dimensions."""

    low: Dim
    high: Dim
    message: str


@dataclass
class Graph:
    inputs: dict[Value, Desc] = field(default_factory=dict)
    constants: dict[Value, Array | Memory] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    requirements: list[Requirement] = field(default_factory=list)
    bounds: dict[Value, Symbol] = field(default_factory=dict)  # the integer inputs that sizes depend on


def gaps(requirements: Iterable[Requirement]) -> dict[Dim, str]:
    """What must not be negative, and the first message that says so."""
    found: dict[Dim, str] = {}
    for low, high, message in dict.fromkeys(requirements):
        found.setdefault(high - low, message)
    return found


def stored(operand: Operand) -> Value:
    value: Value = operand.values if isinstance(operand, Quantized) else operand
    return value


def is_integral(operand: Operand) -> bool:
    """Plain integers, which never pass through float."""
    return isinstance(operand, Value) and not operand.dtype.is_float


def made_by(node: Node) -> tuple[Value, ...]:
    return node.extras if node.in_place else (node.result, *node.extras)


def made_by_all(nodes: Iterable[Node]) -> set[Value]:
    return {value for node in nodes for value in made_by(node)}


def needed(nodes: Sequence[Node], outputs: Iterable[Value]) -> tuple[list[Node], set[Value]]:
    """Dead-code elimination: the nodes that have an effect, and the values that are read or written in place."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if node.overwritten or node.operation.has_effect or not wanted.isdisjoint((node.result, *node.extras)):
            wanted |= {*node.overwritten.values(), *leaves(node.operation).values()}
            kept.append(node)
    return kept[::-1], wanted

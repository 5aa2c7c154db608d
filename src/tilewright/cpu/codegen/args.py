"""A kernel's args. Sizes, strides and addresses travel in them, so that code depends on none of these."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tilewright.core.dims import Dim
from tilewright.core.dtypes import S64
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.codegen.value import POINTER, Value
from tilewright.kernels.formula import Access, Buffer, Expr, Load, Size, rewrite_further
from tilewright.kernels.plan import Store

LOCAL_BYTES = 4 << 20  # each thread's own scratch memory
PRIVATE_BYTES = 2 << 20  # after that, for the private buffers of a Repeat
THREAD_BYTES = LOCAL_BYTES + PRIVATE_BYTES
PARALLEL_CYCLES = 12_000  # a shorter kernel is over before other threads can help
TASK_CYCLES = 20_000  # long enough to hide claiming a task, short enough to share out evenly
KERNEL_TYPES = (POINTER, POINTER, POINTER, S64)  # args, base addresses, local scratch, task number

Header = TypeVar("Header", bound=tuple[Value, ...])
Word = TypeVar("Word", int, Value)  # of a header: a number while binding, and a value in the kernel


class Field(NamedTuple):
    """A word of the args."""

    number: int


Arg: TypeAlias = int | Field  # a number in the code, or where the args have it


class ArgTerm(NamedTuple):
    axis: int
    divisor: int
    stride: Arg


class ArgLoad(Access[Arg]):
    """A load whose address, and whatever of its index map is a Field, come with the kernel's args."""

    address: Field
    terms: tuple[ArgTerm, ...]
    is_ordered: bool  # whether the kernel also writes this buffer, so that a load must stay in order with the stores


class ArgStore(NamedTuple):
    place: ArgLoad
    value: Expr


class ArgSize(Expr):
    number: Arg


class Address(NamedTuple):
    buffer: Buffer
    offset: Dim


class Fields:
    """Collects what a kernel reads from its args. `written` are the buffers that it stores to."""

    def __init__(self, written: Collection[Buffer] = ()) -> None:
        self._written = written
        self.entries: list[Dim | Address] = []
        self.count = 0  # of words
        self._done: dict[Expr, Expr] = {}
        self._addresses: dict[Address, Field] = {}

    def number(self, dim: Dim, known: Collection[int] = (0, 1)) -> Arg:
        """A Field, or the number itself if it is among those worth generating code for."""
        return dim if isinstance(dim, int) and dim in known else self._add(dim, 1)

    def abstract(self, formulas: Sequence[Expr], known: Collection[int] = (0, 1)) -> list[Expr]:
        """The formulas with a Field for each size, stride and buffer."""

        def change(node: Expr) -> Expr:
            if isinstance(node, Load):
                return self._load(node, known)
            return self._size(node) if isinstance(node, Size) else node

        return rewrite_further(formulas, change, self._done)

    def formula(self, formula: Expr, known: Collection[int] = (0, 1)) -> Expr:
        return self.abstract([formula], known)[0]

    def place(self, place: Load, known: Collection[int] = (0, 1)) -> ArgLoad:
        found = self.formula(place, known)
        assert isinstance(found, ArgLoad)
        return found

    def stores(self, stores: Iterable[Store], known: Collection[int] = (0, 1)) -> tuple[ArgStore, ...]:
        return tuple(ArgStore(self.place(place, known), self.formula(value, known)) for place, value in stores)

    def _size(self, node: Size) -> ArgSize:
        return ArgSize.intern("size", S64, number=self.number(node.dim))

    def _load(self, node: Load, known: Collection[int]) -> ArgLoad:
        start = Address(node.buffer, node.offset * (node.dtype.bits // 8))
        if start not in self._addresses:  # so that neighbours share a register
            self._addresses[start] = self._add(start, 2)
        terms = tuple(ArgTerm(axis, divisor, self.number(stride, known)) for axis, divisor, stride in node.terms)
        offset = 0 if node.dtype.bits >= 8 else self.number(node.offset)
        address, is_ordered = self._addresses[start], node.buffer in self._written
        return ArgLoad.intern(
            "load", node.dtype, node.operands, address=address, offset=offset, terms=terms, is_ordered=is_ordered
        )

    def _add(self, entry: Dim | Address, words: int) -> Field:
        self.entries.append(entry)
        self.count += words
        return Field(self.count - words)


@dataclass
class Frame:
    """The fields of the args, as the kernel reads them."""

    e: Emitter
    fields: Value
    bases: Value

    def __post_init__(self) -> None:
        self._addresses: dict[
            Field, Value
        ] = {}  # which are hoisted to where `fields` is, so they serve wherever it does

    @staticmethod
    def after(header: type[Header], e: Emitter, args: Value, bases: Value) -> tuple[Header, "Frame"]:
        """The args are a header, which is a NamedTuple of integers, and then the fields."""
        named_tuple: Any = header
        count = len(named_tuple._fields)
        return named_tuple(*(e.field(args, number) for number in range(count))), Frame(e, args.at(8 * count), bases)

    def number(self, arg: Arg) -> Value:
        return self.e.field(self.fields, arg.number) if isinstance(arg, Field) else self.e.constant(arg)

    def address(self, field: Field) -> Value:
        if field not in self._addresses:
            base = self.e.field(self.bases.at(self.number(field) * 8), 0, POINTER)
            self._addresses[field] = base.at(self.e.field(self.fields, field.number + 1))
        return self._addresses[field]

    def relocate(self, field: Field, pointer: Value) -> None:
        self._addresses[field] = pointer

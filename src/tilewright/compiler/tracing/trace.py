"""Recording operations into a graph."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from tilewright.compiler.tracing.active import Handle, active
from tilewright.compiler.tracing.equalities import Equalities
from tilewright.compiler.tracing.reshapes import Reshapes
from tilewright.compiler.tracing.slices import with_spans
from tilewright.compiler.tracing.stretching import stretch_operands
from tilewright.core.arrays import CACHE_LINE, Array, address_of, addressable, aligned_bytes, strided
from tilewright.core.clamps import clamps, unclamped
from tilewright.core.desc import MAX_RANK, Desc
from tilewright.core.devices import HOST
from tilewright.core.dims import Dim, Shape, Symbol, Symbolic, symbols, variable
from tilewright.core.dtypes import S64, DType
from tilewright.core.errors import InvalidArgument, invalid_kind
from tilewright.core.memory import Data, DeviceArray, Memory, bytes_of, desc_of, device_of, is_number, moved, take_in
from tilewright.core.quantized import Quantized
from tilewright.core.settings import default_fpmath
from tilewright.core.tensors import writes_to
from tilewright.core.tree import Composite, leaves, map_leaves
from tilewright.kernels.ranges import CAPACITY
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Graph, Node, Requirement, Value, made_by_all, needed
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.base.post import PostSum
from tilewright.primitives.control.sizes import measured
from tilewright.primitives.elementwise.reorder import Size
from tilewright.primitives.movement.pad import PadToOne
from tilewright.primitives.movement.views import Reshape, Slice, Transpose, ViewOperation

Made = TypeVar("Made")


class Trace:
    def __init__(self) -> None:
        self.graph = Graph()
        self.integers: dict[Symbol, Value] = {}  # the inputs that may serve as slice bounds
        self.reshapes = Reshapes(self.graph)
        self.device = HOST  # or the first GPU that data came from
        self.equalities: Equalities | None = None  # see `let_sizes_broadcast`
        self.has_twins = False  # see unrounded.py
        self.name = ""  # of the model's own node that is being translated
        self.block_start = 0  # among the nodes, of the branch or loop that is being recorded
        self.residuals: list[tuple[int, set[Value]]] = []  # each gradient's first forward node, and what it reads
        self._symbols: set[Symbol] = set()  # all that a call gives a value to
        self._writable: set[Value] = set()
        self._identities: dict[Value, Value] = {}
        self._captured: dict[tuple[int, int | None], tuple[Any, Value]] = {}
        self._bases: dict[Value, Value] = {}
        self._written: set[Value] = set()
        self._indexed: list[Node] = []  # the nodes that those two were made from
        self._origins: dict[Value, Value] = {}
        self._closed: set[Value] = set()  # those of the branches and loops so far
        self._remembered: dict[Hashable, Any] = {}  # in this block
        self._measured: set[Symbol] = set()  # the sizes that depend on the data
        self._numbers = itertools.count()  # for their names

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        token = active.set(self)
        try:
            yield
        finally:
            active.reset(token)

    @contextlib.contextmanager
    def naming(self, name: str) -> Iterator[None]:
        outer, self.name = self.name, name
        try:
            yield
        finally:
            self.name = outer

    @contextlib.contextmanager
    def block(self, nodes: list[Node], requirements: list[Requirement]) -> Iterator[None]:
        """What is recorded meanwhile joins these lists, and not the graph. Only meanwhile can their values be used."""
        graph, outer = self.graph, (self.block_start, self._remembered, self.equalities)
        start, first = len(graph.nodes), len(graph.requirements)
        self.block_start, self._remembered, self.equalities = start, {}, copy.copy(self.equalities)
        self._symbols.update(measured(nodes))
        self._closed -= made_by_all(nodes)
        try:
            yield
        finally:
            nodes += graph.nodes[start:]
            requirements += graph.requirements[first:]
            del graph.nodes[start:], graph.requirements[first:]
            self._symbols.difference_update(measured(nodes))
            self._closed |= made_by_all(nodes)
            self.block_start, self._remembered, self.equalities = outer

    def let_sizes_broadcast(self) -> None:
        """From now on, a run-time dimension that is 1 at a call stretches as a fixed 1 does."""
        self.equalities = Equalities(self.graph)

    def inline(self, nodes: list[Node], requirements: list[Requirement]) -> None:
        """Makes a block part of what is being recorded."""
        self._symbols.update(measured(nodes))
        self._closed -= made_by_all(nodes)
        self.graph.nodes += nodes
        self.graph.requirements += requirements

    def is_open(self, value: Value) -> bool:
        return value not in self._closed

    def known_sizes(self) -> set[Symbol]:
        return {*self._symbols}

    def parameter(self, start: Value) -> Value:
        """Part of a loop's state."""
        self._writable |= set() if (value := replace(start)).is_weak else {value}
        self._origins[value] = self.origin(start)
        return value

    def close(self, parameters: Iterable[Value]) -> None:
        self._closed.update(parameters)

    def remembered(self, key: Hashable, values: Sequence[Value], make: Callable[[], Made]) -> Made:
        """What `make` gave earlier in this block for the same, unless one of the values is written in place."""
        if (key := (key, *values)) not in self._remembered or any(map(self.may_be_written, values)):
            self._remembered[key] = make()
        made: Made = self._remembered[key]
        return made

    def new_size(self, hint: int) -> Symbolic:
        """One that depends on the data."""
        candidates = (Symbol(f"#{number}", max(hint, 2)) for number in self._numbers)
        symbol = next(each for each in candidates if each not in self._symbols)  # as those of `Program.outputs` may be
        self._symbols.add(symbol)
        self._measured.add(symbol)
        return variable(symbol)

    def new_capacity(self) -> Symbolic:
        """Nested programs may have one of the same name, which then serves both."""
        return variable(Symbol(f"{CAPACITY}{next(self._numbers)}"))

    def sizes_for(self, nodes: Sequence[Node]) -> dict[Symbol, Dim]:
        """New names for the sizes that they measure, before they are copied into this trace."""
        return {symbol: self.new_size(symbol.hint) for symbol in measured(nodes)}

    def declare(self, desc: Desc, is_weak: bool) -> Value:
        value = Value(desc.shape, desc.dtype.logical, is_weak)
        self.graph.inputs[value] = desc
        self._symbols |= symbols(desc.shape)
        if not is_weak and not desc.overlaps_itself:
            self._writable.add(value)
        return value

    def value(self, operand: Any, where: str, never_changes: bool = False) -> Value:
        """What is not traced already becomes a constant, which is a copy unless the caller vouches for the data."""
        if isinstance(operand, Handle):
            if operand._trace is not self:
                raise leaked(where)
            operand = operand._value
        if isinstance(operand, Value):
            if operand in self._closed:
                raise InvalidArgument(f"{where}: got a value from inside a branch or a loop that did not return it")
            return operand
        if isinstance(operand, Symbolic):
            return self.record(Size(operand), S64, is_weak=True)
        data = self.taken(operand, where)
        key = id(operand), writes_to(operand)  # comparing the data itself would wait for a GPU
        _, value = self._captured.get(key, (None, None))
        if value is None or (device_of(data) == HOST and _raw(self.graph.constants[value]) != _raw(data)):
            desc = desc_of(data, where)
            value = Value(desc.shape, desc.dtype.logical, is_number(operand))
            self.graph.constants[value] = _copy(data, desc, may_share=never_changes)
            self._captured[key] = operand, value  # holding it keeps its id its own
        return value

    def base(self, value: Value) -> Value:
        """What it is a view of, or else itself. It reads only the graph's last nodes, as far as they are new."""
        nodes, indexed, bases = self.graph.nodes, self._indexed, self._bases
        while indexed and (len(indexed) > len(nodes) or indexed[-1] is not nodes[len(indexed) - 1]):
            if not (node := indexed.pop()).in_place:
                bases.pop(node.result, None)
        for node in nodes[len(indexed) :]:
            indexed.append(node)
            if isinstance(op := node.operation, ViewOperation):
                bases[node.result] = bases.get(op.src, op.src)
            written = (bases.get(value, value) for value in node.overwritten.values())
            self._written.update(self._origins.get(base, base) for base in written)
        return bases.get(value, value)

    def origin(self, value: Value) -> Value:
        """Its base. For a loop's state, it is that of the array that came in, whose memory it may share."""
        return self._origins.get(base := self.base(value), base)

    def may_be_written(self, value: Value) -> bool:
        return self.origin(value) in self._written

    def depends_on_data(self, dims: Sequence[Dim]) -> bool:
        return not self._measured.isdisjoint(symbols(dims))

    def knows(self, dims: Sequence[Dim]) -> bool:
        """Whether a call gives a value to each run-time dimension in these."""
        return all(symbol.name.startswith(CAPACITY) for symbol in symbols(dims) - self._symbols)

    def is_writable(self, value: Value) -> bool:
        return value in self._writable

    def allow_writes(self, value: Value) -> None:
        """For a view whose base nobody else holds, so that it does not matter whether they share memory."""
        self._writable.add(value)

    def forbid_writes(self, value: Value) -> None:
        """For a copy that the user may take for a view."""
        self._writable.discard(value)

    def taken(self, operand: Any, where: str) -> Data:
        data = take_in(operand, where)
        self.device = device_of(data) if self.device == HOST else self.device
        return data

    def identity(self, value: Value) -> Value:
        """Another name for it, whose uses can be told from its own."""
        identity = self.record(Transpose(value, tuple(range(len(value.shape)))))
        self._identities[identity] = self._identities.get(value, value)
        return identity

    def without_identities(self, nodes: Sequence[Node]) -> list[Node]:
        """With the originals, whose layouts the operations may then choose."""
        identities = self._identities
        return [
            node._replace(operation=map_leaves(lambda v, _: identities.get(v, v), node.operation)) for node in nodes
        ]

    def finish(self, outputs: list[Value]) -> None:
        self.graph.outputs = outputs
        self.reshapes.look_at(outputs)
        if self._identities or self.has_twins:  # most twins, and most of what gradient rules record, are never needed
            self.graph.nodes = needed(self.without_identities(self.graph.nodes), outputs)[0]

    def bound(self, entry: Any) -> Any:
        """A run-time integer as a size, which its program must then know before it runs."""
        if not isinstance(entry, Handle) or entry._dim is None:
            return entry
        self.graph.bounds |= {self.integers[s]: s for s in symbols([entry._dim]) if s in self.integers}
        self._symbols.update(self.graph.bounds.values())
        return entry._dim

    def record(self, operation: Operation, dtype: DType | None = None, out: Any = None, is_weak: bool = False) -> Value:
        """`operation` holds the user's operands."""
        name = operation.name
        refuse_nests(operation, name)
        given = map_leaves(lambda leaf, path: self.value(leaf, f"{name}: {path[1:]}"), operation)
        if type(given) is Slice:
            given.index = with_spans(self, given.src, given.index)
        if self.equalities is not None:
            stretch_operands(given, self.equalities, self.record)
        ask = Checker(name, self.graph.requirements)
        try:
            shape = self._checked(operation := copy.copy(given), ask, out)
        except InvalidArgument:
            if not clamps(size for value in leaves(given).values() for size in value.shape):
                raise
            given = map_leaves(lambda value, _: self._uncut(value), given)  # it may need known sizes, as taps are
            shape = self._checked(operation := copy.copy(given), ask, out)
        if ask.stretched:
            operation = map_leaves(lambda value, _: self._stretchable(value, ask.stretched, shape), given)
            ask.shape("result", self._checked(operation, ask, out), shape, f"shape {shape}")
        if out is None:
            result = Value(shape, dtype or operation.result_type(), is_weak)
        else:
            result = self._target(ask, out, dtype)
            ask.shape("out", result.shape, shape, f"shape {shape}")
        operation.check_result(ask, result)
        self.append(Node(operation, result, out is not None, operation.extra_results(result)))
        return result

    def append(self, node: Node) -> None:
        """Of an operation that has been checked."""
        operation, node = node.operation, node._replace(name=self.name) if self.name and not node.name else node
        is_own = not isinstance(operation, ViewOperation) or (operation.is_writable and operation.src in self._writable)
        if is_own and not node.in_place:
            self._writable.add(node.result)
        for argument, value in node.overwritten.items():
            self._refuse_unwritable(value, f"{operation.name}: {argument}")
        self._writable.update(node.extras)
        self.reshapes.add(node)
        self.graph.nodes.append(node)

    def _checked(self, operation: Operation, ask: Checker, out: Any) -> Shape:
        """The result's shape."""
        operation.fpmath = operation.fpmath or default_fpmath()
        shape = operation.check(ask)
        for field, setting in vars(operation).items():
            if not self.knows(dims_in(setting)):
                raise ask.error(field, "only run-time dimensions that the inputs have", setting)
        if len(shape) > MAX_RANK:
            raise ask.error("result", f"at most {MAX_RANK} axes", shape)
        for place, step in enumerate(operation.post):
            step.check(replace(ask, operation=f"{ask.operation}: post[{place}]"), shape)
            if isinstance(step, PostSum) and out is None:
                raise ask.error("out", "an array, for tw.post.sum to add what it holds", out)
        return shape

    def _uncut(self, value: Value) -> Value:
        """With 4 for `min(n, 4)`, which each call then checks."""
        return self.record(Reshape(value, tuple(map(unclamped, value.shape)))) if clamps(value.shape) else value

    def _stretchable(self, value: Value, sizes: set[Dim], result: Shape) -> Value:
        """Where it has one of `sizes`: with size 1, which primitives broadcast, or the result's if that may be less."""
        pairs = zip(value.shape[::-1], (*result[::-1], *[1] * len(value.shape)))
        wanted = [(own, whole if unclamped(whole) == 1 else 1) for own, whole in pairs][::-1]
        padding = [(0, size - own if own in sizes else 0) for own, size in wanted]
        is_padded = any(pair != (0, 0) for pair in padding)
        return self.record(PadToOne(value, padding, "constant", 0)) if is_padded else value

    def _target(self, ask: Checker, out: Any, dtype: DType | None) -> Value:
        where = f"{ask.operation}: out"
        if isinstance(out, Handle):
            out._about_to_be_written()
        value = self._refuse_unwritable(self.value(out, where) if isinstance(out, Handle | Value) else None, where)
        if dtype not in (None, value.dtype):
            raise ask.error("dtype", f"out's type, {value.dtype}", dtype)
        return value

    def _refuse_unwritable(self, value: Value | None, where: str) -> Value:
        if value is None or value not in self._writable:
            raise InvalidArgument(
                f"{where}: expected an input or a result, or a slice, transpose or reshape of one, "
                "got a constant, a read-only view or an array whose elements overlap"
            )
        return value


def leaked(where: str) -> InvalidArgument:
    return InvalidArgument(f"{where}: expected an array, got a traced value outside the tw.compile that made it")


def refuse_nests(owner: Composite, name: str, path: str = "") -> None:
    """A list where an operand belongs would otherwise pass for a nest of operands."""
    for part in owner.parts:
        given = getattr(owner, part)
        if part == "post":
            for place, step in enumerate(given):
                refuse_nests(step, name, f"post[{place}].")
        elif part in owner.variadic and isinstance(given, tuple):
            for place, item in enumerate(given):
                if isinstance(item, Quantized):
                    refuse_nests(item, name, f"{path}{part}[{place}].")
                elif item is None or isinstance(item, tuple | list | dict | Composite):
                    raise invalid_kind(f"{name}: {path}{part}[{place}]", "an array", item)
        elif isinstance(given, Composite) and type(given) in (Quantized, owner.composites.get(part)):
            refuse_nests(given, name, f"{path}{part}.")
        elif isinstance(given, tuple | list | dict | Composite) or (given is None and part not in owner.optional):
            raise invalid_kind(f"{name}: {path}{part}", "an array", given)


def dims_in(setting: Any) -> list[Dim]:
    if isinstance(setting, Desc):
        return [*setting.shape, *setting.strides]
    if isinstance(setting, tuple):
        return [dim for item in setting for dim in dims_in(item)]
    return [setting] if isinstance(setting, Symbolic) else []


def _raw(data: Array | Memory) -> tuple[Any, ...]:
    return (data.desc, data.buffer.tobytes()) if isinstance(data, Memory) else (data.shape, data.dtype, data.tobytes())


def _copy(data: Array | Memory, desc: Desc, may_share: bool) -> Array | Memory:
    if isinstance(data, DeviceArray):
        return DeviceArray(data.tensor.detach().clone(), "constant")
    if isinstance(data, Memory) and data.device != HOST:
        return moved(data, data.device)
    if isinstance(data, Memory):
        copy = Memory(desc)
        copy.buffer[:] = data.buffer
        return copy
    dense = Desc.dense(desc.shape, desc.dtype, desc.order)
    if may_share and data.flags.forc and data.flags.writeable and address_of(data) % CACHE_LINE == 0:
        return strided(bytes_of(addressable(data)), dense)  # it lies as a copy would
    array = strided(aligned_bytes(dense.nbytes), dense)
    array[...] = addressable(data)
    return array

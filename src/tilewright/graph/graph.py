"""A graph: ops whose edges are checked, in an order that runs."""

import graphlib
import heapq
import os
from collections.abc import Iterable, Sequence

from tilewright.api.programs import read_engine
from tilewright.compiler.program import Program
from tilewright.core.errors import Error, InvalidArgument, invalid
from tilewright.core.settings import FPMATH_MODES
from tilewright.graph import partitioning, serialized, tracing
from tilewright.graph.op import Op
from tilewright.graph.partition import Partition, Ports
from tilewright.graph.tensor import LogicalTensor, read_id
from tilewright.primitives.base.checks import Checker


class Graph:
    """`ops` may come in any order. The outputs are the tensors that no op reads, and those that an End op reads.

    `input_ports` and `output_ports` are ids, which put the inputs and outputs in order; the latter may add outputs.
    """

    def __init__(
        self,
        ops: Iterable[Op],
        *,
        engine: str = "cpu",
        fpmath: str = "strict",
        apply_to_int: bool = False,
        input_ports: Sequence[int] = (),
        output_ports: Sequence[int] = (),
    ) -> None:
        ask = Checker("Graph", [])
        self.engine, self.fpmath = read_engine(engine, "Graph"), ask.choice("fpmath", fpmath, FPMATH_MODES)
        self.apply_to_int = ask.flag("apply_to_int", apply_to_int)
        given = list(ops) if isinstance(ops, Iterable) else None
        if given is None or not all(isinstance(op, Op) for op in given):
            raise invalid("Graph: ops", "a list of ops", ops)
        serialized.check_count(len(given))
        input_ports, output_ports = _ids(input_ports, "Graph: input_ports"), _ids(output_ports, "Graph: output_ports")
        self.tensors = _edges(given)
        self.ops = _in_running_order(given)
        self._makers = _makers(self.ops)
        self._readers: dict[int, list[int]] = {id: [] for id in self.tensors}
        for number, op in enumerate(self.ops):
            for tensor in op.inputs:
                self._readers[tensor.id].append(number)
        ends = {tensor.id for op in self.ops if op.kind == "End" for tensor in op.inputs}
        leaving = [id for id in self._makers if id in ends or not self._readers[id]]
        inputs = (id for id in (*input_ports, *self.tensors) if id in self.tensors and id not in self._makers)
        self.inputs = self._tensors(inputs)
        self.outputs = self._tensors(id for id in (*output_ports, *leaving) if id in self._makers)

    def partitions(self, policy: str = "fusion") -> list[Partition]:
        """They cover the ops, and can run in this order. With the policy "debug", each has one op."""
        groups = [[number] for number in range(len(self.ops))]
        if Checker("partitions", []).choice("policy", policy, ("fusion", "debug")) == "fusion":
            groups = partitioning.fused(_sources(self.ops), [not op.refusal for op in self.ops])
        ranks = {tensor.id: rank for rank, tensor in enumerate((*self.inputs, *self.outputs))}
        partitions = [self._partition(group, ranks) for group in groups]
        if tracing.dumps("graph"):
            id, owners = next(tracing.graph_ids), {op: each.id for each in partitions for op in each.ops}
            tracing.dump(str(id), self._document())
            tracing.dump(f"{id}-partitioning", self._document(), [owners[op] for op in self.ops])
        return partitions

    def compile(self, inputs: Ports = None, outputs: Ports = None) -> Program:
        """The whole graph as one Program, as a partition compiles. Every op must be supported."""
        return self.whole().compile(inputs, outputs)

    def whole(self) -> Partition:
        return Partition(self.ops, self.inputs, self.outputs, self.tensors, self.engine, self.fpmath)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes oneDNN's JSON."""
        serialized.write(path, self._document())

    def __repr__(self) -> str:
        return f"Graph({len(self.ops)} ops, inputs={self.inputs}, outputs={self.outputs})"

    def _document(self) -> serialized.Document:
        ports = ([tensor.id for tensor in tensors] for tensors in (self.inputs, self.outputs))
        return serialized.Document(self.ops, self.fpmath, self.apply_to_int, *ports)

    def _tensors(self, ids: Iterable[int]) -> tuple[LogicalTensor, ...]:
        return tuple(self.tensors[id] for id in dict.fromkeys(ids))

    def _partition(self, group: list[int], ranks: dict[int, int]) -> Partition:
        """`ranks` has the graph's own ports, whose order a partition keeps."""
        ops, members = tuple(self.ops[number] for number in group), set(group)
        read = [tensor.id for op in ops for tensor in op.inputs if self._makers.get(tensor.id) not in members]
        made = [tensor.id for op in ops for tensor in op.outputs]
        shown = [id for id in made if id in ranks or not members.issuperset(self._readers[id])]
        inputs, outputs = (self._tensors(sorted(ids, key=lambda id: ranks.get(id, -1))) for ids in (read, shown))
        return Partition(ops, inputs, outputs, self.tensors, self.engine, self.fpmath)


def load(path: str | os.PathLike[str], *, engine: str = "cpu") -> Graph:
    """Reads oneDNN's JSON. The engine that the file names is only where it was written."""
    try:
        ops, fpmath, apply_to_int, inputs, outputs = serialized.read(path)
        return Graph(
            ops, engine=engine, fpmath=fpmath, apply_to_int=apply_to_int, input_ports=inputs, output_ports=outputs
        )
    except Error as error:
        raise type(error)(f"{path}: {error}") from None


def _ids(ports: object, where: str) -> list[int]:
    if not isinstance(ports, Iterable):
        raise invalid(where, "a list of ids", ports)
    return [read_id(id, where) for id in ports]


def _edges(ops: Sequence[Op]) -> dict[int, LogicalTensor]:
    """Each tensor, with all that its mentions say."""
    owners: dict[int, Op] = {}
    tensors: dict[int, LogicalTensor] = {}
    mentions: dict[int, Op] = {}
    for op in ops:
        if op.id in owners:
            raise InvalidArgument(f"{op}: id: expected one of its own, got that of {owners[op.id]}")
        if op.id is not None:
            owners[op.id] = op
        for tensor in (*op.inputs, *op.outputs):
            known, first = tensors.get(tensor.id, tensor), mentions.setdefault(tensor.id, op)
            if (merged := known.merged(tensor)) is None:
                here, there = (f"{each.dtype} {each.shape}" for each in (tensor, known))
                raise InvalidArgument(f"{op}: tensor {tensor.id} is {here} here, and {there} in {first}")
            tensors[tensor.id] = merged
    return tensors


def _makers(ops: Sequence[Op]) -> dict[int, int]:
    """The place of the op that makes each tensor."""
    makers: dict[int, int] = {}
    for number, op in enumerate(ops):
        for tensor in op.outputs:
            if tensor.id in makers:
                raise InvalidArgument(f"{op}: tensor {tensor.id} is an output of {ops[makers[tensor.id]]} already")
            makers[tensor.id] = number
    return makers


def _sources(ops: Sequence[Op]) -> list[set[int]]:
    makers = _makers(ops)
    return [{makers[tensor.id] for tensor in op.inputs if tensor.id in makers} for op in ops]


def _in_running_order(ops: Sequence[Op]) -> tuple[Op, ...]:
    """As near to the given order as can be."""
    sorter = graphlib.TopologicalSorter(dict(enumerate(_sources(ops))))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = [str(ops[number]) for number in error.args[1]]
        shown = cycle if len(cycle) <= 8 else [*cycle[:6], "...", cycle[-1]]
        raise InvalidArgument(f"{cycle[0]}: the graph has a cycle: {' -> '.join(shown)}") from None
    ready, order = list[int](), list[Op]()
    while sorter.is_active():
        for number in sorter.get_ready():
            heapq.heappush(ready, number)
        sorter.done(number := heapq.heappop(ready))
        order.append(ops[number])
    return tuple(order)

"""A graph: ops whose edges are checked, in an order that runs."""

import graphlib
import heapq
import os
from collections.abc import Iterable, Sequence

from tilewright.api.programs import read_engine
from tilewright.compiler.program import Program
from tilewright.core.errors import Error, InvalidArgument, invalid
from tilewright.core.settings import FPMATH_MODES
from tilewright.graph import partitioning, serialized, verbose
from tilewright.graph.op import Op
from tilewright.graph.partition import Partition, Ports
from tilewright.graph.tensor import LogicalTensor, read_id
from tilewright.primitives.base.checks import Checker


class Graph:
    """A graph of ops.

    Its `inputs` are the tensors that no op produces. Its `outputs` are those that no op reads, or that an End op reads.

    Args:
        ops: The ops, in any order.
        engine: Where its programs run, as in `tw.compile`.
        fpmath: The math mode of MatMul and the convolutions.
        apply_to_int: oneDNN's flag, which is saved with the graph and changes nothing.
        input_ports, output_ports: Tensor ids that put the inputs and the outputs in order. The latter may add outputs.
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
        self.ops = _topologically_sorted(given)
        self._producers = _producers(self.ops)
        self._consumers: dict[int, list[int]] = {id: [] for id in self.tensors}
        for number, op in enumerate(self.ops):
            for tensor in op.inputs:
                self._consumers[tensor.id].append(number)
        ends = {tensor.id for op in self.ops if op.kind == "End" for tensor in op.inputs}
        leaving = [id for id in self._producers if id in ends or not self._consumers[id]]
        inputs = (id for id in (*input_ports, *self.tensors) if id in self.tensors and id not in self._producers)
        self.inputs = self._tensors(inputs)
        self.outputs = self._tensors(id for id in (*output_ports, *leaving) if id in self._producers)

    def partitions(self, policy: str = "fusion") -> list[Partition]:
        """Cuts the graph into partitions: as large as can be if `policy` is "fusion", and of one op each if "debug".

        Returns partitions that cover the ops, in an order that runs.
        """
        groups = [[number] for number in range(len(self.ops))]
        if Checker("partitions", []).choice("policy", policy, ("fusion", "debug")) == "fusion":
            groups = partitioning.fused(_sources(self.ops), [not op.refusal for op in self.ops])
        ranks = {tensor.id: rank for rank, tensor in enumerate((*self.inputs, *self.outputs))}
        partitions = [self._partition(group, ranks) for group in groups]
        if verbose.dumps("graph"):
            id, owners = next(verbose.graph_ids), {op: each.id for each in partitions for op in each.ops}
            verbose.dump(str(id), self._document())
            verbose.dump(f"{id}-partitioning", self._document(), [owners[op] for op in self.ops])
        return partitions

    def compile(self, inputs: Ports = None, outputs: Ports = None) -> Program:
        """Compiles the whole graph, all of whose ops must be supported.

        Args:
            inputs, outputs: The program's arguments and results, as in `Partition.compile`.
        Returns: A `tw.Program`.
        """
        return self.whole().compile(inputs, outputs)

    def whole(self) -> Partition:
        """Returns all the ops as one partition."""
        return Partition(self.ops, self.inputs, self.outputs, self.tensors, self.engine, self.fpmath)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the graph to the file at `path`, in oneDNN's JSON."""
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
        read = [tensor.id for op in ops for tensor in op.inputs if self._producers.get(tensor.id) not in members]
        made = [tensor.id for op in ops for tensor in op.outputs]
        shown = [id for id in made if id in ranks or not members.issuperset(self._consumers[id])]
        inputs, outputs = (self._tensors(sorted(ids, key=lambda id: ranks.get(id, -1))) for ids in (read, shown))
        return Partition(ops, inputs, outputs, self.tensors, self.engine, self.fpmath)


def load(path: str | os.PathLike[str], *, engine: str = "cpu") -> Graph:
    """Reads the file at `path`, in oneDNN's JSON. Returns a `Graph` for `engine`, whichever engine the file names."""
    try:
        return Graph(**serialized.read(path)._asdict(), engine=engine)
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


def _producers(ops: Sequence[Op]) -> dict[int, int]:
    """The place of the op that makes each tensor."""
    producers: dict[int, int] = {}
    for number, op in enumerate(ops):
        for tensor in op.outputs:
            if tensor.id in producers:
                raise InvalidArgument(f"{op}: tensor {tensor.id} is an output of {ops[producers[tensor.id]]} already")
            producers[tensor.id] = number
    return producers


def _sources(ops: Sequence[Op]) -> list[set[int]]:
    producers = _producers(ops)
    return [{producers[tensor.id] for tensor in op.inputs if tensor.id in producers} for op in ops]


def _topologically_sorted(ops: Sequence[Op]) -> tuple[Op, ...]:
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

"""A set of ops that compiles to one Program."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tilewright.compiler.program import Program
from tilewright.core.dims import is_integer
from tilewright.core.errors import Unsupported, invalid
from tilewright.graph import verbose
from tilewright.graph.constants import ProgramWithConstants, has_room
from tilewright.graph.op import Op
from tilewright.graph.serialized import Document
from tilewright.graph.tensor import LogicalTensor
from tilewright.graph.translation import Translation

Ports = Sequence[LogicalTensor | int] | None


@dataclass(frozen=True, eq=False)
class Partition:
    """Some `ops` of a graph that compile together, with an `id` for the verbose log and for dumps.

    Its `inputs` come from outside it. Its `outputs` are what the other ops read of it, and what leaves the graph.
    """

    ops: tuple[Op, ...]
    inputs: tuple[LogicalTensor, ...]
    outputs: tuple[LogicalTensor, ...]
    _tensors: Mapping[int, LogicalTensor] = field(repr=False)
    _engine: str = field(repr=False)
    _fpmath: str = field(repr=False)
    id: int = field(default_factory=verbose.partition_ids.__next__)

    @property
    def supported(self) -> bool:
        """Whether it can be compiled. If not, its ops are for the caller to run."""
        return not any(op.refusal for op in self.ops)

    def compile(self, inputs: Ports = None, outputs: Ports = None) -> Program:
        """Compiles the ops into one program.

        Args:
            inputs, outputs: The program's arguments and results in order, as logical tensors or their ids. A logical
                tensor replaces the graph's. Where it has another shape, the shapes after it are inferred again.
        Returns: A `tw.Program`.
        """
        translation = self.translation(inputs, outputs)
        if verbose.dumps("subgraph"):
            document = Document(self.ops, self._fpmath, True, translation.inputs, translation.outputs)
            verbose.dump_compiled(self.id, document, translation.tensors)
        declared = [translation.tensors[id] for id in translation.inputs]
        constants = [n for n, t in enumerate(declared) if t.property == "constant" and None not in (t.shape or ())]
        if constants and self._engine != "reference" and has_room(translation, constants, self._engine):
            return ProgramWithConstants(translation, constants, self._engine)
        return Program(translation.traced(), self._engine)

    def translation(self, inputs: Ports = None, outputs: Ports = None) -> Translation:
        """Returns the function that `compile` traces for these `inputs` and `outputs`."""
        for op in self.ops:
            if reason := op.refusal:
                raise Unsupported(f"{op}: {reason}")
        made = [tensor.id for op in self.ops for tensor in op.outputs]
        tensors = {id: self._tensors[id] for id in (*(tensor.id for tensor in self.inputs), *made)}
        taken, given = _ports("inputs", inputs, self.inputs, tensors)
        if sorted(taken) != sorted(tensor.id for tensor in self.inputs):
            raise invalid("compile: inputs", f"each of the tensors {[t.id for t in self.inputs]} once", taken)
        if not all(tensors[tensor.id].admits(tensor.shape) for tensor in given):
            tensors |= {id: replace(tensors[id], shape=None, strides=None) for id in made}
        returned, wanted = _ports("outputs", outputs, self.outputs, tensors)
        for tensor in (*given, *wanted):
            own = tensors[tensor.id]
            stated = own if tensor.property == "undef" else tensor
            shape = own.shape if tensor.shape is None else tensor.shape
            tensors[tensor.id] = replace(tensor, dtype=tensor.dtype or own.dtype, shape=shape, property=stated.property)
        return Translation(self.ops, tensors, taken, returned, self._fpmath, self.id)


def _ports(
    side: str, given: Any, own: Sequence[LogicalTensor], known: Mapping[int, LogicalTensor]
) -> tuple[list[int], list[LogicalTensor]]:
    """The ids in order, and the logical tensors among what was given."""
    if given is None:
        return [tensor.id for tensor in own], []
    if not isinstance(given, tuple | list):
        raise invalid(f"compile: {side}", "a list of logical tensors or ids", given)
    ids = [port.id if isinstance(port, LogicalTensor) else port for port in given]
    for id in ids:
        if not is_integer(id) or int(id) not in known:
            raise invalid(f"compile: {side}", "logical tensors that the ops read or make, or their ids", id)
    return [*map(int, ids)], [port for port in given if isinstance(port, LogicalTensor)]

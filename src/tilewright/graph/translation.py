"""From ops to a traced function of the public operations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright.api.operations import reorder
from tilewright.compiler.tracing import signature, tracer
from tilewright.core.desc import Desc
from tilewright.core.dims import is_static
from tilewright.core.errors import Error, InvalidArgument
from tilewright.core.locks import cached_property
from tilewright.graph import verbose
from tilewright.graph.kinds import KINDS, OpContext
from tilewright.graph.op import Op
from tilewright.graph.tensor import LogicalTensor


@dataclass(frozen=True)
class Translation:
    """A function of the inputs, in order. `ops` are supported and sorted, and `tensors` has every edge."""

    ops: Sequence[Op]
    tensors: Mapping[int, LogicalTensor]
    inputs: Sequence[int]
    outputs: Sequence[int]
    fpmath: str
    id: int  # the partition's

    def traced(self) -> signature.Signature:
        return self.trace(self, {id: self.declared(id) for id in self.inputs})

    def trace(self, function: Callable[..., Any], inputs: Mapping[int, Any]) -> signature.Signature:
        """A function of these tensors, with their names for errors and the partition's for the log."""
        traced = tracer.trace(function, [*inputs.values()], names=[f"tensor {id}" for id in inputs])
        return replace(traced, partition=lambda: self.log_fields)

    @cached_property
    def log_fields(self) -> str:
        found = self.shapes()

        def port(id: int) -> LogicalTensor:
            shape = tuple(size if isinstance(size, int) else None for size in found[id].shape)
            tensor = self.tensors[id]
            return replace(tensor, dtype=tensor.dtype or found[id].dtype, shape=shape)

        inputs, outputs = map(port, self.inputs), map(port, self.outputs)
        return verbose.fields(self.id, self.ops, inputs, outputs, self.fpmath)

    def __call__(self, *arguments: Any) -> Any:
        values = self.values(arguments)
        results = tuple(_laid_out(values[id], self.tensors[id]) for id in self.outputs)
        return results[0] if len(results) == 1 else results

    def values(self, arguments: Sequence[Any]) -> dict[int, Any]:
        values = dict(zip(self.inputs, arguments))
        for op in self.ops:
            try:
                values |= self._run(op, [values[tensor.id] for tensor in op.inputs])
            except Error as error:
                raise type(error)(f"{op}: {error}") from None
        return values

    def shapes(self) -> dict[int, Desc]:
        """Each tensor's shape and type, as the operations find them."""
        found: dict[int, Desc] = {}

        def function(*arguments: Any) -> None:
            found.update({id: Desc(value.shape, value.dtype) for id, value in self.values(arguments).items()})

        tracer.trace(function, [*map(self.declared, self.inputs)])
        return found

    def _run(self, op: Op, inputs: list[Any]) -> dict[int, Any]:
        outputs = [self.tensors[tensor.id] for tensor in op.outputs]
        made = KINDS[op.kind].run(OpContext(op.attributes, outputs, self.fpmath), inputs)
        values = {}
        for tensor, value in zip(outputs, made):
            if not tensor.admits(value.shape):
                message = f"tensor {tensor.id} has the shape {tensor.shape}, but the op gives {value.shape}"
                raise InvalidArgument(message)
            is_typed = tensor.dtype is None or value.dtype == tensor.dtype.numpy
            values[tensor.id] = value if is_typed else reorder(value, dtype=tensor.dtype)
        return values

    def declared(self, id: int) -> Any:
        """What `tw.compile` takes for an input. An unknown size becomes a run-time dimension."""
        tensor = self.tensors[id]
        if tensor.dtype is not None and tensor.property == "host_scalar":
            return 1.0 if tensor.dtype.is_float else True if tensor.dtype.kind == "bool" else 1
        if tensor.dtype is None or tensor.shape is None:
            reader = next((op for op in self.ops if any(each.id == id for each in op.inputs)), "compile")
            raise InvalidArgument(f"{reader}: tensor {id}: expected an input's type and rank, here or in compile")
        sizes = [f"t{id}_{axis}" if size is None else size for axis, size in enumerate(tensor.shape)]
        return tensor.desc(sizes, tensor.dtype)


def _laid_out(value: Any, tensor: LogicalTensor) -> Any:
    if tensor.layout == "any" or not value.shape:
        return value
    is_usable = is_static(*value.shape) or not tensor.strides
    return reorder(value, tensor.desc(value.shape, value.dtype) if is_usable else Desc(value.shape, value.dtype))

"""What a tensor is used for, seen through the ops that only convert or move it."""

from collections.abc import Iterator

from tilewright.graph import Graph, Op

WITH_WEIGHTS = ("MatMul", "Convolution", "ConvTranspose", "ConvolutionBackwardData", "ConvTransposeBackwardData")
_PASSING = {
    *("TypeCast", "Reorder", "StaticReshape", "StaticTranspose", "Dropout"),
    *("Quantize", "Dequantize", "DynamicQuantize", "DynamicDequantize"),
}


class Uses:
    def __init__(self, graph: Graph) -> None:
        self.makers = {tensor.id: op for op in graph.ops for tensor in op.outputs}
        self.readers: dict[int, list[tuple[Op, int]]] = {id: [] for id in graph.tensors}
        for op in graph.ops:
            for slot, tensor in enumerate(op.inputs):
                if op.kind != "End":
                    self.readers[tensor.id].append((op, slot))

    def of(self, id: int) -> Iterator[tuple[Op | None, int]]:
        """Each op that computes with it, and as which operand; None where it only leaves the graph."""
        queue = [id]
        for id in queue:
            if not self.readers[id]:
                yield None, 0
            for op, slot in self.readers[id]:
                if op.kind in _PASSING and slot == 0:
                    queue.append(op.outputs[0].id)
                else:
                    yield op, slot

    def origin(self, id: int) -> Op | None:
        """The op that computed it, or None for an input."""
        while id in self.makers and self.makers[id].kind in _PASSING:
            id = self.makers[id].inputs[0].id
        return self.makers.get(id)

    def leads_to(self, op: Op, kind: str) -> bool:
        """Whether a chain of pointwise ops does."""
        while op.kind != kind and "auto_broadcast" in op.attributes and self.readers[op.outputs[0].id]:
            op = self.readers[op.outputs[0].id][0][0]
        return op.kind == kind

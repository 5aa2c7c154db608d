"""Giving a function results whose shapes are known before it runs, so that a call can allocate them."""

from dataclasses import replace

from tilewright.compiler.call.trimming import Trimming
from tilewright.compiler.tracing.signature import Signature
from tilewright.core.desc import Desc
from tilewright.core.dims import product, symbols, variable
from tilewright.core.dtypes import S64
from tilewright.core.errors import Unsupported
from tilewright.core.tree import leaves
from tilewright.kernels.ranges import capacities, upper_bound
from tilewright.primitives.base.graph import Node, Value
from tilewright.primitives.control.sizes import Flatten, Shapes, measured


def padded(signature: Signature) -> tuple[Signature, Trimming | None]:
    graph, most = signature.graph, measured(signature.graph.nodes)
    unknown = {n: value for n, value in enumerate(graph.outputs) if not most.keys().isdisjoint(symbols(value.shape))}
    bounds = tuple(map(variable, capacities(most.values())))
    if not unknown and not bounds:
        return signature, None
    nodes, outputs = [*graph.nodes], [*graph.outputs]
    for number, value in unknown.items():
        if value.dtype.bits < 8:
            raise Unsupported(f"compile: a result of type {value.dtype} cannot have a size that depends on the data")
        outputs[number] = Value((upper_bound(product(value.shape), most),), value.dtype)
        nodes.append(Node(Flatten(value), outputs[number]))
    dims = tuple(dim for value in unknown.values() for dim in value.shape)
    nodes.append(Node(Shapes(dims), shapes := Value((len(dims),), S64)))
    outputs.append(shapes)
    names = *(signature.result_names or leaves(signature.outputs, "out")), "shapes"
    trimming = Trimming(signature.outputs, {n: Desc.dense(x.shape, x.dtype) for n, x in unknown.items()}, bounds)
    graph = replace(graph, nodes=nodes, outputs=outputs)
    return replace(signature, graph=graph, outputs=outputs, result_names=names), trimming

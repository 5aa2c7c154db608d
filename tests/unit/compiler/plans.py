"""Small graphs and plans for one pass at a time. Nothing here has an engine or needs LLVM."""

from dataclasses import replace

import numpy as np

import tilewright as tw
from tilewright.compiler.lower import lower
from tilewright.compiler.passes.kernel.flow import Flow
from tilewright.compiler.passes.kernel.folding import mark_constants
from tilewright.compiler.tracing.tracer import trace
from tilewright.kernels.plan import TargetInfo
from tilewright.primitives.base.graph import needed
from tilewright.primitives.elementwise.reorder import Reorder
from tilewright.primitives.movement.views import Arrange
from tilewright.reference import run


def flow_after(passes, function, *inputs):
    plan = lower(trace(function, inputs).graph, TargetInfo((), lambda dtype, n: 16))
    mark_constants(plan, plan.kernels)
    flow = Flow(plan)
    for improve in passes:
        improve(flow)
    return flow


def kernels_after(passes, function, *inputs):
    """The operations of each kernel that runs at a call."""
    flow = flow_after(passes, function, *inputs)
    return [" ".join(flow.kernels[n].ops) for n in sorted(flow.kernels) if not flow.is_constant(n)]


def nodes_after(rewrite, function, *arrays):
    """The nodes that are still needed, once the reference engine has found that the graph means what it did."""
    graph = trace(function, arrays).graph
    traced = [(node, dict(vars(node.operation))) for node in graph.nodes]
    rewritten = rewrite(graph)
    assert traced == [(node, vars(node.operation)) for node in graph.nodes], "a pass must not change what it is given"
    for got, expected in zip(*(_outcome(each, arrays) for each in (rewritten, graph)), strict=True):
        np.testing.assert_allclose(np.float64(got), np.float64(expected), rtol=1e-5, atol=1e-5, strict=True)
    return needed(rewritten.nodes, rewritten.outputs)[0]


def names_after(rewrite, function, *arrays):
    return [node.operation.name for node in nodes_after(rewrite, function, *arrays)]


def overwriting(first, second):
    """`second(first(x))`, with `x` overwritten between the two."""

    def function(x):
        y = first(x)
        x[...] = 1
        return second(y)

    return function


def summed(x, axis=1):
    return tw.reduce(x, "sum", axis, keepdims=True)


def _outcome(graph, arrays):
    inputs = [array.copy() for array in arrays]
    # Only passes make an Arrange, so the reference engine lacks it.
    nodes = [n._replace(operation=Reorder(n.operation.src)) if type(n.operation) is Arrange else n for n in graph.nodes]
    return [*run(replace(graph, nodes=nodes), inputs, {}), *inputs]

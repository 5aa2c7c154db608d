"""Recognising attention, and its gradient, where a graph spells them out. It imports what `passes/graph/` may.

A region starts at a product, takes in the pointwise operations, views and softmax that work on its result, and ends at
the products that consume those. It becomes attention ops if nothing else needs a value from inside it.
"""

import contextlib
from collections.abc import Iterator

from tilewright.compiler.passes.graph.attention.axes import Axis, NoMatch, broadcast, finest
from tilewright.compiler.passes.graph.attention.backward import Backward
from tilewright.compiler.passes.graph.attention.editor import Editor
from tilewright.compiler.passes.graph.attention.forward import Forward
from tilewright.compiler.passes.graph.attention.match import Match
from tilewright.compiler.passes.graph.attention.region import Region, products_behind
from tilewright.core.tree import leaves
from tilewright.primitives.base.graph import Graph, Node
from tilewright.primitives.elementwise.eltwise import Binary, Eltwise
from tilewright.primitives.matmul.matmul import Matmul
from tilewright.primitives.reductions.softmax import Softmax

MAX_PRODUCTS = 3  # that are tried for each of the two roles; the others are biases


def recognise_attention(graph: Graph) -> Graph:
    anchors = [node for node in graph.nodes if _makes_probabilities(node)]
    if not anchors or sum(isinstance(node.operation, Matmul) for node in graph.nodes) < 2:
        return graph
    editor = Editor(graph)
    rewritten = [_recognise(editor, node) for node in anchors if node in editor.places]
    return editor.finish() if any(rewritten) else graph


def _makes_probabilities(node: Node) -> bool:
    operation = node.operation
    return isinstance(operation, Softmax) or (isinstance(operation, Eltwise) and operation.algorithm == "exp")


def _recognise(editor: Editor, node: Node) -> bool:
    for region in _regions(editor, node):
        if anchor := region.first_steps.get(node):
            with contextlib.suppress(NoMatch):
                is_alone = len(region.sinks) == 1 and isinstance(anchor.operation, Softmax) and not anchor.extras
                lifts_scale = is_alone and len(region.sources) == 1  # a gradient must find the very same scores
                match = Match(region, region.axes[anchor.result], _keys(region, anchor), lifts_scale)
                is_forward = [*map(match.sums_keys, match.sinks)] == [True]
                (Forward if is_forward and len(match.pairs) == 1 else Backward)(match, anchor).run()
                return True
    return False


def _regions(editor: Editor, node: Node) -> Iterator[Region]:
    """With a second product, which would be the gradient of the probabilities, and without."""
    firsts = products_behind(editor, node.result)[:MAX_PRODUCTS]
    for first in firsts:
        try:
            region = Region(editor, [first])
        except NoMatch:
            continue
        others = {
            product: None
            for step in region.steps
            for value in leaves(step.operation).values()
            if value not in region.axes and len(value.shape) >= 2
            for product in products_behind(editor, value)
            if product not in firsts
        }
        for second in [*others][:MAX_PRODUCTS]:
            with contextlib.suppress(NoMatch):
                yield Region(editor, [first, second])
        yield region


def _keys(region: Region, anchor: Node) -> Axis:
    """The softmax's axis, or the one along which the statistics are repeated."""
    operation, axes = anchor.operation, region.axes[anchor.result]
    if isinstance(operation, Softmax):
        return axes[operation.axis]
    source = leaves(operation).get(".src")
    for step in region.steps:
        if step.result is source and isinstance(less := step.operation, Binary) and less.algorithm == "sub":
            repeated = [axis for axis, own in zip(axes[::-1], broadcast(axes, less.b.shape)[::-1]) if axis and not own]
            if len(repeated) == 1:
                return finest(*repeated)
    raise NoMatch

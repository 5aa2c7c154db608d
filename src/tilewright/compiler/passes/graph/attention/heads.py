"""Giving an attention op its keys and values as they were before each was repeated for a group of heads."""

import contextlib

from tilewright.compiler.autodiff.steps import changed
from tilewright.compiler.passes.graph.attention.axes import Labelled, NoMatch, finest, new_axis
from tilewright.compiler.passes.graph.attention.builder import Builder
from tilewright.compiler.passes.graph.attention.editor import Editor
from tilewright.core.dims import is_static
from tilewright.core.dtypes import F32, F64
from tilewright.primitives.attention.attention import Attention
from tilewright.primitives.base.graph import Graph, Node


def share_heads(graph: Graph) -> Graph:
    nodes = [node for node in graph.nodes if isinstance(node.operation, Attention)]
    if not nodes:
        return graph
    editor = Editor(graph)
    for node in filter(editor.places.__contains__, nodes):
        with contextlib.suppress(NoMatch):
            editor.replace({node}, [(editor.places[node], _shared(editor, node))])
    return editor.finish()


def _shared(editor: Editor, node: Node) -> list[Node]:
    op, builder = node.operation, Builder(editor, F64 if node.has_f64 else F32, editor.places[node])
    assert isinstance(op, Attention)
    shape = op.key.shape
    if min(len(shape), len(op.query.shape)) < 3 or op.value.shape[:-1] != shape[:-1] or node.overwritten:
        raise NoMatch
    if not is_static(shape[-3], op.query.shape[-3]):
        raise NoMatch
    *batch, heads, keys = map(new_axis, shape[:-1])
    origins = {}
    for name in "key", "value":
        last = new_axis((operand := getattr(op, name)).shape[-1])
        labelled = Labelled(operand, (*batch, heads, keys, last))
        origins[name] = builder.origin(labelled, finest(*batch, keys, last), heads), last
    parts = finest(heads)
    key, value = (tuple(part for part in parts if part in origin.factors) for origin, _ in origins.values())
    if not key == value == parts[: len(key)] or key == parts:  # only neighbouring heads can share
        raise NoMatch
    fields = {name: builder.operand(origin, (*batch, key, keys, last)) for name, (origin, last) in origins.items()}
    if changed(op, **fields).scores() != op.scores():
        raise NoMatch
    return [*builder.nodes, node._replace(operation=changed(op, **fields))]

"""Scaled dot-product attention."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, Unpack

import numpy as np

from tilewright.api.keywords import Keywords
from tilewright.api.submit import submit
from tilewright.compiler.passes.graph.renaming import rename_updates
from tilewright.compiler.tracing.active import Handle, active
from tilewright.compiler.tracing.trace import Trace
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.callers import call_given
from tilewright.core.desc import Desc
from tilewright.core.dtypes import BOOL, F32, F64
from tilewright.core.errors import Unsupported, invalid, invalid_kind
from tilewright.core.memory import shape_of
from tilewright.core.tree import leaves, map_leaves
from tilewright.primitives.attention.attention import Attention
from tilewright.primitives.attention.function import Function
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.dropout import Dropout
from tilewright.primitives.base.graph import Graph, Node, Value
from tilewright.primitives.elementwise.eltwise import Binary, Select


def attention(
    query: Any,
    key: Any,
    value: Any,
    *,
    mask: Any = None,
    causal: bool | Literal["bottom_right"] = False,
    scale: Any = None,
    score: Callable[[Any], Any] | Function | None = None,
    return_stats: bool = False,
    **keywords: Unpack[Keywords],
) -> Any:
    """Computes `softmax(score(query @ key.T * scale) + mask) @ value` without storing the scores.

    Args:
        query, key, value: (batch, heads, tokens, head_dim), with head_dim up to 1024. The leading axes broadcast.
            `key` and `value` may have fewer heads, each of which serves neighbouring query heads.
        mask: broadcasts to (batch, heads, queries, keys). Booleans are true where a query may attend; others are added.
        causal: True aligns the first query with the first key, and "bottom_right" the last with the last.
        scale: a number or a scalar array. The default is `1 / sqrt(head_dim)`.
        score: a pointwise function of the scaled scores, which is traced.
        keywords: the shared ones, in `help(tw)`. `dropout` acts on the probabilities.
    Returns: (batch, heads, queries, value's head_dim), with zeros for a query that may attend to no key.
        With `return_stats`, `(dst, log_sum_exp)`, which `tw.backward.attention` takes as `dst` and `stats`.
    """
    wants_all = return_stats is not False and Checker("attention", []).flag("return_stats", return_stats)
    if not isinstance(dropout := keywords.pop("dropout", None), Dropout | None):
        raise invalid("attention: dropout", "a tw.Dropout", dropout)
    function = traced_score(score, query, key, value)
    op = Attention(
        query=query, key=key, value=value, mask=mask, causal=causal, scale=scale, score=function, inner_dropout=dropout
    )
    results = submit(op, keywords)
    return results if wants_all else results[0]


def traced_score(score: Any, query: Any, key: Any, value: Any) -> Function | None:
    """`score` as ops. Outside `tw.compile` it is traced at each call, since what it closes over may have changed."""
    if score is None or isinstance(score, Function):
        return score
    if not callable(score):
        raise invalid_kind("attention: score", "a function", score)
    trace = active.get() or Trace()
    given = zip(Attention.operands, (query, key, value))
    shapes = {name: Value(shape_of(operand, f"attention: {name}"), F32) for name, operand in given}
    plain = Attention(**shapes)  # type: ignore[arg-type]
    plain.check(Checker("attention", []))
    scores = Value(plain.scores(), F64 if "float64" in str(getattr(query, "dtype", "")) else F32)
    start = len(trace.graph.nodes)
    trace.allow_writes(scores)
    with trace.running():
        outcome = call_given(score, Traced(trace, scores))
    if not isinstance(outcome, Handle):
        raise invalid_kind("attention: score", "a function that returns a traced value", outcome)
    # `scores += bias` makes a new value. A write to anything that was there before stays one, and is refused.
    nodes, result = trace.graph.nodes[start:], trace.value(outcome, "attention: score")
    made = {scores, *(node.result for node in nodes if not node.in_place)}
    others = {node.result: Desc((), F32) for node in nodes if node.result not in made}
    body = rename_updates(Graph(inputs=others, nodes=nodes, outputs=[result]))

    # What does not depend on the scores is computed beforehand, where there is a trace to do that. What comes of
    # positions alone would be as large as they are, so the kernel computes that too.
    inside, outside, varying, unstored = [], [], {scores}, {scores}
    for node in body.nodes:
        read = leaves(node.operation).values()
        if varying.isdisjoint(read) and trace is active.get():
            outside.append(node)
        else:
            varying.add(node.result)
        if Function.can_hold(node) and (node.result in varying or not read or not unstored.isdisjoint(read)):
            inside.append(node)
            unstored.add(node.result)
        elif node.result in varying:
            got = "a write to an array or a slice" if node.overwritten else node.operation.name
            raise Unsupported(f"attention: score: expected pointwise operations, got {got}")
    trace.graph.nodes[start:] = outside
    function = Function.of([*_with_masks_added(trace, inside, scores)], [scores], body.outputs[0])
    if trace is active.get():
        return function
    data = trace.graph.constants
    own: Function = map_leaves(lambda x, _: np.asarray(data[x]).item() if x.is_weak else data[x], function)
    return own


def _with_masks_added(trace: Trace, nodes: list[Node], scores: Value) -> Iterator[Node]:
    """Adding the -inf of an array or a `select` hides a score, as `mask` does, even if that is NaN."""
    varying, computed = {scores}, {node.result for node in nodes if not isinstance(node.operation, Select)}
    for node in nodes:
        if not varying.isdisjoint(leaves(node.operation).values()):
            varying.add(node.result)
        match node.operation:
            case Binary(Value() as a, Value() as b, "add") if node.operation.is_bare and len({a, b} & varying) == 1:
                mask, result = b if a in varying else a, node.result
                if mask not in computed and mask.shape and mask.dtype.is_float:
                    hidden, passes = trace.value(-math.inf, "attention: score"), Value(mask.shape, BOOL)
                    yield Node(Binary(mask, hidden, "ne"), passes)
                    yield node._replace(result=(added := Value(result.shape, result.dtype)))
                    node = Node(Select(passes, added, hidden), result)
        yield node

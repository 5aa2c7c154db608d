"""The ops that do what a match does whose products make gradients."""

from typing import Any

from tilewright.compiler.passes.graph.attention.axes import Axes, Axis, Labelled, NoMatch, extent
from tilewright.compiler.passes.graph.attention.builder import recorded
from tilewright.compiler.passes.graph.attention.forward import Forward
from tilewright.compiler.passes.graph.attention.match import Sink
from tilewright.core.dtypes import DType
from tilewright.core.tree import leaves
from tilewright.primitives.attention.attention import Attention, AttentionGradient
from tilewright.primitives.base.dropout import Dropout
from tilewright.primitives.base.graph import Node, Operand, Value
from tilewright.primitives.base.operation import first_type
from tilewright.primitives.elementwise.eltwise import Binary, Eltwise, EltwiseBackward, Select
from tilewright.primitives.elementwise.reorder import Reorder
from tilewright.primitives.reductions.reduce import ReduceOp
from tilewright.primitives.reductions.softmax import SoftmaxGradient


class Backward(Forward):
    """Where the graph has a softmax, a forward op comes first, for its statistics if not for its result.

    `delta` is FlashAttention's D: for each query, the sum that a softmax's gradient subtracts.
    """

    def run(self) -> None:
        match, builder, sinks = self.match, self.builder, self._roles()
        forward = sinks.pop("result", None)
        (query, key, head_dim), *second = match.pairs
        diff_operand, value_operand, width = second[0] if second else self._value_alone(sinks["value"])
        others = {"query": (key, head_dim), "key": (query, head_dim), "value": (diff_operand, width)}
        if not all(match.is_same(sink, *others[name]) for name, sink in sinks.items()):
            raise NoMatch
        diff = builder.operand(diff_operand, match.by_query(width))
        value = builder.operand(value_operand, match.by_key(width))
        fields, diff_score, delta = self._functions(sinks, first_type(diff))

        rows = self.scores[:-1]
        row_max, stats = None, builder.zeros(rows)  # the graph's own statistics are subtracted by the score's function
        if self.softmax is not None:
            if forward:
                node = self._forward(forward, splits_stats=True)
            elif delta:
                node = self._attention(builder.zeros((self.scores[-1], 1), first_type(diff)), self.real, True)
            else:
                node = self._attention(value, self.real, True, inner_dropout=fields["inner_dropout"])
            if not delta and (not forward or match.is_same(forward, value_operand, width)):
                delta = self._delta_from_result(node, diff, fields["inner_dropout"])
            # Apart, since the maximum of a row that is all masked with -1e9 would swallow the logarithm.
            row_max, row_sum = node.extras
            row_max = builder.shaped(self._without_infinity(row_max), (*rows, 1))
            stats = builder.add(Eltwise(row_sum, "log"), self.real)
        if not delta:
            raise NoMatch

        diff = self._beside(builder.stretched(diff, (*rows, extent(width))), *sinks.values())
        fields |= self._scoring(lifts_scale=False, less=row_max)
        op = AttentionGradient(value=value, diff=diff, stats=stats, row_sums=delta, **fields)
        op.fpmath, op.has_exact_stats = match.fpmath, True
        self._gradients(op, sinks, diff_score)
        self._escapes(diff_score)
        match.commit(forward and forward.node, (forward.node.result, *self.anchor.extras) if forward else ())

    def _roles(self) -> dict[str, Sink]:
        """The product that makes the result, and those that make the gradients of the query, key and value."""
        match, roles = self.match, dict[str, Sink]()
        for sink in match.sinks:
            is_diff = any(self.chain.comes_from(match.weights(sink), x) for x in self.chain.products[1:])
            over_keys, over_queries = ("query", "key") if is_diff else ("result", "value")
            if roles.setdefault(over_keys if match.sums_keys(sink) else over_queries, sink) is not sink:
                raise NoMatch
        if "result" in roles and self.softmax is None:
            raise NoMatch
        return roles

    def _functions(self, sinks: dict[str, Sink], dtype: DType) -> tuple[dict[str, Any], Value | None, Value | None]:
        """The fields that act after the probabilities, the scores' gradient, and `delta`."""
        match, chain = self.match, self.chain
        fields = self._weighting(sinks["value"], dtype) if "value" in sinks else {}
        if len(match.pairs) == 1:
            return fields, None, self.builder.zeros(self.scores[:-1])
        diff_score, dropout, delta = self._diff_score(dtype)
        diffs = [*{chain.uncast(match.weights(sink), dtype) for name, sink in sinks.items() if name != "value"}]
        if not self._is_same_dropout(dropout, fields.setdefault("inner_dropout", dropout)):
            raise NoMatch
        if len(diffs) != 1 or not isinstance(diff := diffs[0], Value):
            raise NoMatch
        fields["keeps_zeros"] = self._keeps_zeros(diff_score, diff)
        return fields | {"slope": chain.function([chain.products[0], diff_score], diff)}, diff_score, delta

    def _delta_from_result(self, node: Node, diff: Operand, dropout: Dropout | None) -> Value:
        """A softmax's gradient subtracts the sum of `p * dp` over the keys, which equals that of `result * diff`."""
        op = node.operation
        assert isinstance(op, Attention)
        if op.probabilities or not self._is_same_dropout(op.inner_dropout, dropout):
            raise NoMatch
        terms = self.builder.add(Binary(node.result, diff, "mul"), self.real)
        return self.builder.add(ReduceOp(terms, "sum", -1), self.real)

    def _value_alone(self, sink: Sink) -> tuple[Labelled, Labelled, Axis]:
        """What stands for the second product where only the value's gradient is made. Its value is only a shape."""
        match = self.match
        kept = {*match.key.factors, *Labelled(sink.node.result, sink.axes).factors} - set(match.rows)
        axes = tuple(axis for axis in match.by_key(sink.width) if not kept.isdisjoint(axis))
        zeros = self.builder.zeros(tuple(map(extent, axes)), first_type(sink.other.operand))
        return sink.other, Labelled(zeros, axes), sink.width

    def _diff_score(self, dtype: DType) -> tuple[Value, Dropout | None, Value | None]:
        """The gradient of the scores, the dropout in it, and `delta` if the graph has it."""
        chain = self.chain
        for value, node in chain.made.items():
            ways: list[tuple[Operand, Operand, Operand | None]] = []
            match node.operation:
                case SoftmaxGradient(diff, dst) if self.softmax:
                    ways.append((dst, diff, None))
                case Binary(a, b, "mul") if node.operation.is_bare:
                    for factor, centred in ((a, b), (b, a)):
                        less = chain.operation(centred)
                        if isinstance(less, Binary) and less.algorithm == "sub" and less.is_bare:
                            ways.append((factor, less.a, less.b))
            for probabilities, dropped, sums in ways:
                product, dropout = chain.undropped(dropped, dtype)
                if product is chain.products[1] and chain.uncast(probabilities, dtype) is self.probabilities:
                    return value, dropout, None if sums is None else self._given_delta(sums)
        raise NoMatch

    def _given_delta(self, sums: Operand) -> Value:
        if not isinstance(sums, Value) or sums in self.chain.made or sums.shape[-1:] not in ((), (1,)):
            raise NoMatch
        return self.builder.stretched(self.builder.shaped(sums, sums.shape[:-1]), self.scores[:-1])

    def _is_same_dropout(self, a: Dropout | None, b: Dropout | None) -> bool:
        if a is None or b is None:
            return a is b
        constants = self.builder.editor.graph.constants
        pairs = zip(leaves(a).values(), leaves(b).values())
        return all(x is y or (x in constants and y in constants and constants[x] == constants[y]) for x, y in pairs)

    def _keeps_zeros(self, diff_score: Value, diff: Value) -> bool:
        """Whether the keys that are masked add nothing to the gradients."""
        zeros: set[Operand] = {diff_score}
        for operation, result, *_ in self.chain.between([self.chain.products[0], diff_score], diff):
            match operation if operation.is_bare else None:
                case Binary(a, b, "mul"):
                    is_zero = a in zeros or b in zeros
                case Binary(a, b, "add" | "sub") | Select(_, a, b):
                    is_zero = all(x in zeros or self.builder.number(x) == 0 for x in (a, b))
                case Binary(a, _, "div") | Eltwise(a, "linear", _, 0) | Reorder(a) | EltwiseBackward(_, a):
                    is_zero = a in zeros
                case _:
                    is_zero = False
            zeros |= {result} if is_zero else set()
        return diff in zeros

    def _gradients(self, op: AttentionGradient, sinks: dict[str, Sink], diff_score: Value | None) -> None:
        match, builder = self.match, self.builder
        shared = tuple(axis for axis, size in zip(match.batch, op.shared()) if size != 1)
        ends: dict[str, tuple[Node, Axes]] = {
            name: match.last_of(sink, sink.axes if name == "query" else (*shared, match.keys, sink.width))
            for name, sink in sinks.items()
        }
        types = {name: match.type_for(node) for name, (node, _) in ends.items()}
        score_type = diff_score.dtype if diff_score else self.real
        op.types = types.get("key", self.real), types.get("value", self.real), score_type
        node = recorded(op, types.get("query", self.real))
        node = builder.keep(node._replace(extras=(*node.extras[:2], diff_score or node.extras[2])))
        results = dict(zip(("query", "key", "value"), (node.result, *node.extras)))
        for name, sink in sinks.items():
            axes = (match.by_query if name == "query" else match.by_key)(sink.width)
            match.deliver(results[name], axes, *ends[name])

    def _escapes(self, diff_score: Value | None) -> None:
        """What comes from the scores' gradient alone may be read elsewhere, as the gradient of a mask is."""
        match, builder, chain = self.match, self.builder, self.chain
        for escape in match.region.escapes:
            if diff_score is None or not chain.comes_from(chain.names[escape], diff_score):
                raise NoMatch
            for step in chain.between([diff_score], chain.names[escape]):
                if step not in builder.nodes:
                    builder.keep(step)
            value = builder.arranged(chain.names[escape], chain.axes, match.region.axes[escape])
            builder.keep(Node(Reorder(builder.shaped(value, escape.shape)), escape))

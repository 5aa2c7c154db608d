"""The records that do what a match does."""

import math
from typing import Any

from tilewright.compiler.passes.attention.axes import Axes, Axis, Laid, Unfit, extent
from tilewright.compiler.passes.attention.builder import is_scalar, recorded
from tilewright.compiler.passes.attention.causal import diagonal
from tilewright.compiler.passes.attention.match import Match, Sink
from tilewright.compiler.steps import changed
from tilewright.core.dtypes import BOOL, DType
from tilewright.core.tree import leaves
from tilewright.primitives.attention import Attention, AttentionGradient
from tilewright.primitives.attention_function import Function
from tilewright.primitives.dropout import Dropout
from tilewright.primitives.eltwise import Binary, Eltwise, EltwiseBackward, Select
from tilewright.primitives.graph import Node, Operand, Value
from tilewright.primitives.operation import first_type
from tilewright.primitives.reduce import Reduction
from tilewright.primitives.reorder import Reorder
from tilewright.primitives.softmax import Softmax, SoftmaxGradient


class Rewrite:
    """`anchor` is the step that makes the probabilities: a softmax, or the exponential of scores less statistics."""

    def __init__(self, match: Match, anchor: Node) -> None:
        self.match, self.chain, self.builder, self.anchor = match, match.chain, match.builder, anchor
        self.real, self.scores = match.region.real, match.chain.products[0].shape
        self.probabilities = self.chain.names[anchor.result]
        self.score: Value = leaves(self.chain.operation(self.probabilities))[".src"]
        self.softmax = anchor.operation if isinstance(anchor.operation, Softmax) else None
        self.query = self.builder.operand(match.query, match.by_query(match.depth))
        self.key = self.builder.operand(match.key, match.by_key(match.depth))
        self.diagonal = diagonal(self.builder, self.score)
        self.causal = self.diagonal.fields(self.builder, self.scores) if self.diagonal else {}

        self.roles: dict[str, Sink] = {}
        for sink in match.sinks:
            is_slope = any(self.chain.comes_from(match.weights(sink), x) for x in self.chain.products[1:])
            names = ("query", "key") if is_slope else ("result", "value")
            if self.roles.setdefault(names[not match.sums_keys(sink)], sink) is not sink:
                raise Unfit

    def run(self) -> None:
        match, sink = self.match, self.roles.get("result")
        if self.roles.keys() != {"result"}:
            self._train(sink)
        elif self.softmax is None or match.region.escapes or len(match.pairs) > 1:
            raise Unfit
        else:
            self._forward(self.roles["result"], splits_stats=False)
        match.commit(sink and sink.node, (sink.node.result, *self.anchor.extras) if sink else ())

    def _scoring(self, lifts_scale: bool, less: Value | None = None) -> dict[str, Any]:
        """The fields that make the scores, `less` something for each query."""
        product, score, scale = self.chain.products[0], self.score, self.builder.scalar(1.0)
        if less is not None:
            score = self.chain.hold(Binary(score, less, "sub"), self.real)
        nodes = self.chain.between([product], score)
        if self.diagonal and self.diagonal.undo and isinstance(kept := self.diagonal.undo[1], Value):
            names = {self.diagonal.undo[0]: kept}
            nodes = [node.renamed(lambda x: names.get(x, x)) for node in nodes if node.result not in names]
            score = names.get(score, score)
        readers = [node for node in nodes if product in leaves(node.operation).values()]
        if lifts_scale and len(readers) == 1 and (factor := self._factor(readers[0], product)):
            product, scale = readers[0].result, factor
            nodes.remove(readers[0])
        function = None if score is product else Function.of(nodes, [product], score)
        return {"query": self.query, "key": self.key, "scale": scale, "score": function}

    def _factor(self, node: Node, product: Value) -> Value | None:
        """If all that it does is to multiply by a scalar."""
        if node.operation.is_bare and node.result.dtype.is_float:
            match node.operation:
                case Binary(Value() as a, Value() as b, "mul") if a is not b and is_scalar(b if a is product else a):
                    return b if a is product else a
                case Eltwise(_, "linear", alpha, 0):
                    return self.builder.scalar(float(alpha))
        return None

    def _weighting(self, sink: Sink, dtype: DType) -> dict[str, Any]:
        """The fields that take the probabilities to what the sink multiplies an operand of this type by."""
        weights = self.match.weights(sink)
        source, dropout = self.chain.undropped(weights, dtype)
        if source is self.probabilities:
            return {"inner_dropout": dropout, "probabilities": None}
        return {"inner_dropout": None, "probabilities": self.chain.function([self.probabilities], weights)}

    def _beside(self, operand: Operand, *sinks: Sink) -> Operand:
        """Widened if the sinks' weights are wider, since the kernel would round those to its type."""
        is_narrow = first_type(operand).bits == 16 and any(first_type(s.weights.operand).bits > 16 for s in sinks)
        return self.builder.stretched(operand, operand.shape, self.real) if is_narrow else operand

    def _attention(self, value: Operand, dtype: DType, splits_stats: bool, **fields: Any) -> Node:
        """Statistics for a gradient must come from the very scores that it computes again."""
        assert self.softmax is not None
        fields |= self._scoring(lifts_scale=not splits_stats) | self.causal
        record = Attention(value=value, inf_as_zero=self.softmax.inf_as_zero, splits_stats=splits_stats, **fields)
        node = self.builder.keep(recorded(changed(record, fpmath=self.match.fpmath), dtype))
        for extra in node.extras:
            extra.dtype = self.real
        if self.anchor.extras:
            self._statistics(node.extras)
        return node

    def _forward(self, sink: Sink, splits_stats: bool) -> Node:
        match = self.match
        value = self.builder.operand(sink.other, match.by_key(sink.width))
        fields = self._weighting(sink, first_type(value))
        node = self._attention(self._beside(value, sink), match.type_for(sink.node), splits_stats, **fields)
        match.deliver(node.result, match.by_query(sink.width), sink.node, sink.axes)
        return node

    def _statistics(self, extras: tuple[Value, ...]) -> None:
        """The softmax's own."""
        assert self.softmax is not None
        builder, match, [target], stats = self.builder, self.match, self.anchor.extras, extras[0]
        if len(extras) == 2:
            stats = builder.binary(stats, builder.add(Eltwise(extras[1], "log"), self.real), "add")
        if self.softmax.inf_as_zero:
            stats = self._without_infinity(stats)
        axes = match.region.axes[self.anchor.result]
        axes = tuple(() if n == self.softmax.axis else axis for n, axis in enumerate(axes))
        stats = builder.shaped(builder.arranged(stats, (*match.batch, match.rows), axes), target.shape)
        builder.keep(Node(Reorder(stats), target))

    def _without_infinity(self, peak: Value) -> Value:
        builder = self.builder
        is_empty = builder.binary(peak, builder.scalar(-math.inf), "eq", BOOL)
        return builder.add(Select(is_empty, builder.scalar(0.0), peak), self.real)

    def _train(self, forward: Sink | None) -> None:
        """With the gradient's record, and before it, where there is a softmax, the forward one for its statistics."""
        match, builder, chain, roles = self.match, self.builder, self.chain, self.roles
        if forward and self.softmax is None:
            raise Unfit
        diff_laid, value_laid, width = match.pairs[1] if len(match.pairs) > 1 else self._value_alone()
        diff = builder.operand(diff_laid, match.by_query(width))
        dtype, rows = first_type(diff), self.scores[:-1]
        value = builder.operand(value_laid, match.by_key(width))
        operands = {"query": (match.key, match.depth), "key": (match.query, match.depth), "value": (diff_laid, width)}
        sinks = {name: roles[name] for name in operands if name in roles}
        if not all(match.is_same(sink, *operands[name]) for name, sink in sinks.items()):
            raise Unfit

        fields: dict[str, Any] = {"inner_dropout": None, "probabilities": None}
        if "value" in roles:
            fields = self._weighting(roles["value"], dtype)
        diff_score = row_sums = None
        if len(match.pairs) > 1:
            diff_score, dropout, row_sums = self._diff_score(dtype)
            if "value" in roles and not self._is_same_dropout(dropout, fields["inner_dropout"]):
                raise Unfit
            fields["inner_dropout"] = dropout
            slopes = {chain.uncast(match.weights(sinks[name]), dtype) for name in sinks if name != "value"}
            if len(slopes) != 1 or not isinstance(slope := slopes.pop(), Value):
                raise Unfit
            fields["slope"] = chain.function([chain.products[0], diff_score], slope)
            if not self._keeps_zeros(diff_score, slope):
                self.diagonal, self.causal = None, {}
        else:
            row_sums = builder.zeros(rows)

        peak, stats = None, builder.zeros(rows)
        if self.softmax is not None:
            if forward:
                node = self._forward(forward, splits_stats=True)
            else:
                needs_result = row_sums is None
                mixed = value if needs_result else builder.zeros((self.scores[-1], 1), dtype)
                node = self._attention(
                    mixed, self.real, True, inner_dropout=fields["inner_dropout"] if needs_result else None
                )
            if row_sums is None:
                record: Any = node.operation
                if forward and not match.is_same(forward, value_laid, width):
                    raise Unfit
                if record.probabilities or not self._is_same_dropout(record.inner_dropout, fields["inner_dropout"]):
                    raise Unfit
                row_sums = builder.add(
                    Reduction(builder.add(Binary(node.result, diff, "mul"), self.real), "sum", -1), self.real
                )
            # Apart, since a row that is all masked with -1e9 has a maximum that would swallow the logarithm.
            peak, mass = node.extras
            peak = builder.shaped(self._without_infinity(peak) if self.softmax.inf_as_zero else peak, (*rows, 1))
            stats = builder.add(Eltwise(mass, "log"), self.real)
        assert row_sums is not None

        diff = self._beside(builder.stretched(diff, (*rows, extent(width))), *sinks.values())
        fields |= self._scoring(lifts_scale=False, less=peak) | self.causal
        record = AttentionGradient(value=value, diff=diff, stats=stats, row_sums=row_sums, **fields)
        self._gradients(changed(record, fpmath=match.fpmath), sinks, diff_score)

    def _value_alone(self) -> tuple[Laid, Laid, Axis]:
        """What stands for the second product where only the value's gradient is made. Its value is only a shape."""
        match, sink = self.match, self.roles["value"]
        kept = {*match.key.factors, *Laid(sink.node.result, sink.axes).factors} - set(match.rows)
        axes = tuple(axis for axis in match.by_key(sink.width) if not kept.isdisjoint(axis))
        zeros = self.builder.zeros(tuple(map(extent, axes)), first_type(sink.other.operand))
        return sink.other, Laid(zeros, axes), sink.width

    def _diff_score(self, dtype: DType) -> tuple[Value, Dropout | None, Value | None]:
        """The gradient of the scores, the dropout in it, and the sums that it subtracts if the graph has them."""
        chain = self.chain
        for value, node in chain.made.items():
            ways: list[tuple[Operand, Operand, Operand | None]] = []
            match node.operation:
                case SoftmaxGradient(diff, probabilities) if self.softmax:
                    ways.append((probabilities, diff, None))
                case Binary(a, b, "mul") if node.operation.is_bare:
                    for probabilities, centred in ((a, b), (b, a)):
                        less = chain.operation(centred)
                        if isinstance(less, Binary) and less.algorithm == "sub" and less.is_bare:
                            ways.append((probabilities, less.a, less.b))
            for probabilities, dropped, sums in ways:
                product, dropout = chain.undropped(dropped, dtype)
                if product is chain.products[1] and chain.uncast(probabilities, dtype) is self.probabilities:
                    return value, dropout, sums and self._row_sums(sums)
        raise Unfit

    def _row_sums(self, sums: Operand) -> Value:
        if not isinstance(sums, Value) or sums in self.chain.made or sums.shape[-1:] not in ((), (1,)):
            raise Unfit
        stretched: Any = self.builder.stretched(self.builder.shaped(sums, sums.shape[:-1]), self.scores[:-1])
        return stretched  # type: ignore[no-any-return]

    def _is_same_dropout(self, a: Dropout | None, b: Dropout | None) -> bool:
        if a is None or b is None:
            return a is b
        constants = self.builder.editor.graph.constants
        pairs = zip(leaves(a).values(), leaves(b).values())
        return all(x is y or (x in constants and y in constants and constants[x] == constants[y]) for x, y in pairs)

    def _keeps_zeros(self, diff_score: Value, slope: Value) -> bool:
        """Whether the keys that are masked add nothing to the gradients."""
        zeros: set[Any] = {diff_score}
        for operation, result, *_ in self.chain.between([self.chain.products[0], diff_score], slope):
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
        return slope in zeros

    def _gradients(self, record: AttentionGradient, sinks: dict[str, Sink], diff_score: Value | None) -> None:
        match, builder, chain = self.match, self.builder, self.chain
        shared = tuple(axis for axis, size in zip(match.batch, record.shared()) if size != 1)
        ends: dict[str, tuple[Node, Axes]] = {
            name: match.last_of(sink, sink.axes if name == "query" else (*shared, match.keys, sink.width))
            for name, sink in sinks.items()
        }
        types = {name: match.type_for(node) for name, (node, _) in ends.items()}
        record.types = (
            types.get("key", self.real),
            types.get("value", self.real),
            diff_score.dtype if diff_score else self.real,
        )
        node = recorded(record, types.get("query", self.real))
        node = builder.keep(node._replace(extras=(*node.extras[:2], diff_score or node.extras[2])))
        results = dict(zip(("query", "key", "value"), (node.result, *node.extras)))
        for name, sink in sinks.items():
            axes = (match.by_query if name == "query" else match.by_key)(sink.width)
            match.deliver(results[name], axes, *ends[name])

        # What comes from the scores' gradient alone may be read elsewhere, as the gradient of a mask is.
        for escape in match.region.escapes:
            if diff_score is None or not chain.comes_from(chain.names[escape], diff_score):
                raise Unfit
            for step in chain.between([diff_score], chain.names[escape]):
                if step not in builder.nodes:
                    builder.keep(step)
            value = builder.arranged(chain.names[escape], chain.axes, match.region.axes[escape])
            builder.keep(Node(Reorder(builder.shaped(value, escape.shape)), escape))

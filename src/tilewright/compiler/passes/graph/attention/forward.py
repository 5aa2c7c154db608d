"""The Attention op that does what a match does."""

import math
from typing import Any

from tilewright.compiler.autodiff.steps import changed
from tilewright.compiler.passes.graph.attention.axes import NoMatch
from tilewright.compiler.passes.graph.attention.builder import is_scalar, recorded
from tilewright.compiler.passes.graph.attention.causal import diagonal
from tilewright.compiler.passes.graph.attention.match import Match, Sink
from tilewright.core.dtypes import BOOL, DType
from tilewright.core.tree import leaves
from tilewright.primitives.attention.attention import Attention
from tilewright.primitives.attention.function import Function
from tilewright.primitives.base.graph import Node, Operand, Value, stored
from tilewright.primitives.base.operation import first_type
from tilewright.primitives.elementwise.eltwise import Binary, Eltwise, Select
from tilewright.primitives.elementwise.reorder import Reorder
from tilewright.primitives.reductions.softmax import Softmax


class Forward:
    """`anchor` is the step that makes the probabilities: a softmax, or the exponential of scores less statistics."""

    def __init__(self, match: Match, anchor: Node) -> None:
        self.match, self.chain, self.builder, self.anchor = match, match.chain, match.builder, anchor
        self.real, self.scores = match.region.real, match.chain.products[0].shape
        self.probabilities = self.chain.names[anchor.result]
        self.score: Value = leaves(self.chain.operation(self.probabilities))[".src"]
        self.softmax = anchor.operation if isinstance(anchor.operation, Softmax) else None
        self.query = self.builder.operand(match.query, match.by_query(match.head_dim))
        self.key = self.builder.operand(match.key, match.by_key(match.head_dim))
        self.diagonal = diagonal(self.builder, self.score)

    def run(self) -> None:
        match = self.match
        if self.softmax is None or match.region.escapes or self._has_layers_of_weights():
            raise NoMatch
        self._forward(match.sinks[0], splits_stats=False)
        match.commit()

    def _has_layers_of_weights(self) -> bool:
        """Two constant matrices, as in a router among experts, are packed once by plain products, which are faster."""
        match, [sink] = self.match, self.match.sinks
        is_constant = all(stored(x.operand) in match.editor.graph.constants for x in (match.key, sink.other))
        return is_constant and set(match.key.factors) <= {*match.keys, *match.head_dim}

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
        if (key_scale := self.match.key_scale) is not None:
            scale = self.builder.binary(self.builder.shaped(scale, ()), self.builder.shaped(key_scale, ()), "mul")
        function = None if score is product else Function.of(nodes, [product], score)
        causal = self.diagonal.fields(self.builder, self.scores) if self.diagonal else {}
        return {"query": self.query, "key": self.key, "scale": scale, "score": function} | causal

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

    def _only_clears_nans(self, sink: Sink, dtype: DType) -> bool:
        """Whether the weights are `where(isnan(p), 0, p)`, which is how exports give a fully masked row zeros."""
        chain = self.chain
        match chain.operation(chain.uncast(self.match.weights(sink), dtype)):
            case Select(condition, zero, kept) as select if select.is_bare and self.builder.number(zero) == 0:
                match chain.operation(condition):
                    case Binary(a, b, "ne") as test if test.is_bare and a is b is kept:
                        return chain.uncast(kept, dtype) is self.probabilities
        return False

    def _beside(self, operand: Operand, *sinks: Sink) -> Operand:
        """Widened if the sinks' weights are wider, since the kernel would round those to its type."""
        is_16_bit = first_type(operand).bits == 16 and any(first_type(s.weights.operand).bits > 16 for s in sinks)
        return self.builder.stretched(operand, operand.shape, self.real) if is_16_bit else operand

    def _attention(self, value: Operand, dtype: DType, splits_stats: bool, **fields: Any) -> Node:
        """Statistics for a gradient must come from the very scores that it computes again."""
        assert self.softmax is not None
        fields |= self._scoring(lifts_scale=not splits_stats)
        op = Attention(value=value, inf_as_zero=self.softmax.inf_as_zero, splits_stats=splits_stats, **fields)
        node = self.builder.keep(recorded(changed(op, fpmath=self.match.fpmath), dtype))
        for extra in node.extras:
            extra.dtype = self.real
        if self.anchor.extras:
            self._statistics(node.extras)
        return node

    def _forward(self, sink: Sink, splits_stats: bool) -> Node:
        match = self.match
        value = self.builder.operand(sink.other, match.by_key(sink.width))
        clears_nans = not splits_stats and self._only_clears_nans(sink, first_type(value))
        fields = {"nan_as_zero": True} if clears_nans else self._weighting(sink, first_type(value))
        node = self._attention(self._beside(value, sink), match.type_for(sink.node), splits_stats, **fields)
        match.deliver(node.result, match.by_query(sink.width), sink.node, sink.axes)
        return node

    def _statistics(self, extras: tuple[Value, ...]) -> None:
        """The softmax's own."""
        assert self.softmax is not None
        builder, match, [target], stats = self.builder, self.match, self.anchor.extras, extras[0]
        if len(extras) == 2:
            stats = builder.binary(stats, builder.add(Eltwise(extras[1], "log"), self.real), "add")
        stats = self._without_infinity(stats)
        axes = match.region.axes[self.anchor.result]
        axes = tuple(() if n == self.softmax.axis else axis for n, axis in enumerate(axes))
        stats = builder.shaped(builder.arranged(stats, (*match.batch, match.rows), axes), target.shape)
        builder.keep(Node(Reorder(stats), target))

    def _without_infinity(self, row_max: Value) -> Value:
        """With 0 for a row that is all masked, where the softmax gives such a row zeros."""
        if not (self.softmax and self.softmax.inf_as_zero):
            return row_max
        builder = self.builder
        is_empty = builder.binary(row_max, builder.scalar(-math.inf), "eq", BOOL)
        return builder.add(Select(is_empty, builder.scalar(0.0), row_max), self.real)

"""Scaled dot-product attention and its gradient: the ops."""

from dataclasses import dataclass
from typing import Any, ClassVar

from tilewright.core.dims import Shape
from tilewright.core.dtypes import BOOL, F32, F64, DType
from tilewright.core.errors import Unsupported
from tilewright.core.tree import map_leaves
from tilewright.primitives.attention import lower as lowering
from tilewright.primitives.attention.function import Function
from tilewright.primitives.base import dropout as dropping
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.dropout import Dropout
from tilewright.primitives.base.graph import Operand, Value
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Gradients, Operation, Tape, float_type
from tilewright.primitives.elementwise.eltwise import Binary, Select
from tilewright.primitives.elementwise.reorder import Reorder
from tilewright.primitives.reductions.reduce import ReduceOp

MAX_HEAD_DIM = 1024  # so that a block of keys fits in a cache
_SHARED = ("query", "key", "value", "mask", "scale", "score", "inner_dropout", "probabilities", "reach")
_FUNCTIONS = ("score", "probabilities", "slope")


@dataclass(eq=False, kw_only=True)
class Scored(Operation):
    """What both passes have. The scores are `query @ key.T`, times `scale`, through `score`, then masked.

    Leading axes broadcast, and on the last of them each key and value may serve several neighbouring heads.
    A key that `causal`, the mask or a -inf from `score` hides from a query is no term of any sum over either.
    """

    optional = (*Operation.optional, *_SHARED[3:], "slope")
    composites: ClassVar[dict[str, type]] = {"inner_dropout": Dropout} | dict.fromkeys(_FUNCTIONS, Function)
    has_float_result, divides_exactly = True, False

    query: Operand
    key: Operand
    value: Operand
    mask: Operand | None = None  # true where a query may attend if it is boolean, and otherwise added
    causal: Any = False  # or "top_left" or "bottom_right"
    reach: Value | None = None  # an integer; with "top_left", query i sees the keys up to i + reach
    scale: Value | None = None  # 1 / √head_dim without it
    score: Function | None = None
    inner_dropout: Dropout | None = None  # of the probabilities,
    probabilities: Function | None = None  # which then go through this

    def check_scores(self, ask: Checker) -> None:
        for name in _SHARED[:3]:
            if len(shape := getattr(self, name).shape) < 2:
                raise ask.error(name, "a shape (batch, heads, tokens, size)", shape)
        query, key, value = self.query.shape, self.key.shape, self.value.shape
        ask.equal(key[-1], query[-1], "key", f"a last axis of {query[-1]}, as query {query} has", key)
        ask.equal(value[-2], key[-2], "value", f"{key[-2]} tokens, as key {key} has", value)
        for name, shape in (("query", query), ("value", value)):
            ask.at_most(shape[-1], MAX_HEAD_DIM, name, f"a last axis of at most {MAX_HEAD_DIM}", shape)
        scores = self.scores(ask)
        if isinstance(self.causal, str):
            ask.choice("causal", self.causal, ("top_left", "bottom_right"))
        else:
            self.causal = ask.flag("causal", self.causal) and "top_left"
        if self.mask is not None:
            ask.stretches("mask", self.mask.shape, scores)
        if self.scale is not None:
            ask.scalar("scale", self.scale)
        if self.reach is not None:
            ask.scalar("reach", self.reach, whole=True)
        if self.inner_dropout is not None:
            dropping.check(self.inner_dropout, ask, scores)
        for name in _FUNCTIONS:
            if (function := getattr(self, name, None)) is not None:
                ask.stretches(name, function.steps[-1][1], scores)

    def shared(self, ask: Checker | None = None) -> Shape:
        """The leading axes of the keys and values together, as many as the scores have."""
        leading = (ask or Checker(self.name, [])).broadcast("value", self.value.shape[:-2], self.key.shape[:-2])
        return (1,) * (len(self.query.shape) - 2 - len(leading)) + leading

    def scores(self, ask: Checker | None = None) -> Shape:
        return scores_of(ask or Checker(self.name, []), self.query.shape, self.shared(ask), self.key.shape[-2])

    @property
    def has_boolean_mask(self) -> bool:
        return isinstance(self.mask, Value) and self.mask.dtype is BOOL

    @property
    def labels(self) -> tuple[str, ...]:
        name, *rest = super().labels
        return name, *["dropout"] * (self.inner_dropout is not None), *rest


def scores_of(ask: Checker, query: Shape, shared: Shape, keys: Any) -> Shape:
    leading = query[:-2]
    heads, fewer = (leading[-1], shared[-1]) if leading else (1, 1)
    if isinstance(heads, int) and isinstance(fewer, int) and heads != fewer and 1 not in (heads, fewer):
        if 0 in (heads, fewer) or heads % fewer:
            raise ask.error("key", f"a number of heads that divides query's {heads}", fewer)
        shared = (*shared[:-1], 1)
    return *ask.broadcast("key", shared, leading), query[-2], keys


@dataclass(eq=False, kw_only=True)
class Attention(Scored):
    """Its further result is the logarithm of the sum of e^score, for each query."""

    name, operands = "attention", _SHARED
    inf_as_zero: bool = True  # whether a query whose scores are all -inf gets zeros, and not NaN
    nan_as_zero: bool = False  # whether any query whose probabilities are NaN gets zeros. Only a pass sets it.
    splits_stats: bool = False  # whether it has two instead: the largest score, and the sum of e^(score - that)

    def check(self, ask: Checker) -> Shape:
        self.check_scores(ask)
        return *self.scores()[:-1], self.value.shape[-1]

    def extra_results(self, result: Value) -> tuple[Value, ...]:
        real = F64 if result.dtype is F64 else F32
        return tuple(Value(result.shape[:-1], real) for _ in range(1 + self.splits_stats))

    @property
    def filled(self) -> dict[str, Value]:
        mask = None if self.inner_dropout is None else self.inner_dropout.mask
        return {} if mask is None else {"dropout.mask": mask}

    def lower(self, plan: Lowering) -> None:
        lowering.forward(self, plan)

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        if self.probabilities is not None:
            raise Unsupported("vjp: attention: a function of the probabilities cannot be differentiated")
        [stats], [diff_stats] = tape.extras, tape.extra_diffs
        real = stats.dtype
        row_sums = tape(ReduceOp(tape(Binary(tape.result, diff, "mul"), real), "sum", -1, False), real)
        if diff_stats is not None:
            row_sums = tape(Binary(row_sums, diff_stats, "sub"), real)
        fields = {name: getattr(self, name) for name in (*_SHARED, "causal")}
        if self.inner_dropout is not None:
            fields["inner_dropout"] = map_leaves(lambda x, path: None if path == ".mask" else x, self.inner_dropout)
        if self.score is not None:
            x = Value(self.scores(), real)
            nodes = self.score.nodes(x)
            dy = Value(nodes[-1].result.shape, real)
            nodes, dx = tape.through(nodes, x, dy)
            fields["slope"] = Function.of(nodes, (x, dy), dx)
        has_scale = self.scale is not None and not self.scale.is_weak
        op = AttentionGradient(diff=diff, stats=stats, row_sums=row_sums, gives_unscaled=has_scale, **fields)
        op.fpmath = self.fpmath
        results = tape.all(op)
        found = dict(zip(("query", "key", "value", "mask"), results))
        if has_scale:  # the scores are as proportional to it as to the query, unless that sees nothing
            unscaled = results[-1]
            terms = tape(Binary(self.query, unscaled, "mul"), real)
            terms = tape(Select(tape(Reorder(unscaled), BOOL), terms, unscaled), real)
            found["scale"] = tape(ReduceOp(terms, "sum", None, False), real)
        return found


@dataclass(eq=False, kw_only=True)
class AttentionGradient(Scored):
    """Gives the gradients of the query, the key, the value and the masked scores. Only those that are read cost time.

    With `p = exp(scores - stats)`, that of the scores is `p * (dropout(diff @ value.T) - row_sums)`. `slope` takes the
    scaled scores and that to the gradient of the scaled scores. `probabilities` acts on the value's gradient alone.
    The gradients of key and value are summed over the heads that share them.
    """

    name, operands = "attention_backward", (*_SHARED, "diff", "stats", "row_sums", "slope")
    diff: Operand
    stats: Value  # these two have the scores' shape, less its last axis
    row_sums: Value
    slope: Function | None = None  # the derivative of `score`
    types: tuple[DType, ...] = ()  # of the further results, if not the operands' own
    keeps_zeros: bool = True  # whether `slope` does; if not, hidden keys add to the gradients as others do
    has_exact_stats: bool = False  # whether to take `stats` as they are, and not as a rounded `log_sum_exp`
    gives_unscaled: bool = False  # whether a last result is the gradient of `query * scale`

    def check(self, ask: Checker) -> Shape:
        self.check_scores(ask)
        rows = self.scores()[:-1]
        for name, shape in (("diff", (*rows, self.value.shape[-1])), ("stats", rows), ("row_sums", rows)):
            ask.shape(name, getattr(self, name).shape, shape, f"shape {shape}")
        return *rows, self.query.shape[-1]

    def extra_results(self, result: Value) -> tuple[Value, ...]:
        real = F64 if result.dtype is F64 else F32
        types = self.types or (float_type(self.key), float_type(self.value), real)
        shapes = *((*self.shared(), *operand.shape[-2:]) for operand in (self.key, self.value)), self.scores()
        return *map(Value, shapes, types), *[Value(result.shape, real)] * self.gives_unscaled

    def lower(self, plan: Lowering) -> None:
        lowering.backward(self, plan)

"""Attention: two contractions around a softmax whose scores are never stored, and its gradient."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from tilewright.core.dims import Dim, product
from tilewright.core.dtypes import DType
from tilewright.kernels import functions
from tilewright.kernels.conversion import decode
from tilewright.kernels.formula import Accumulator, Expr, accumulator, axes_of, const, nodes, nodes_of
from tilewright.kernels.operators import V
from tilewright.kernels.plan import Kernel, Store

# The numbers of the accumulators that formulas read.
PRODUCT, ROW_MAX, ROW_SUM, ACC, POWER = range(5)
DIFF_PRODUCT, DIFF_QUERY, DIFF_KEY, DIFF_VALUE = range(1, 5)


@dataclass(frozen=True, kw_only=True)
class OverScores(Kernel):
    """The axes are `batches` of them, then the heads that share keys and values, the query, the values' head_dim, the
    key and the keys' head_dim. `spans` may have one, which stops the keys at a formula of the query that never falls.

    Where `sees` is false, the key is masked for the query. A sum over either then has 0 for its `a` there, and must
    leave that term out even if its `b` is non-finite.
    """

    batches: int
    reduced: int = 2
    sees: Expr | None = None  # it may read the score, and no operand that the other formulas do not

    def rewritten(self, change: Callable[[list[Expr]], list[Expr]], **fields: Any) -> Self:
        return super().rewritten(change, sees=None if self.sees is None else change([self.sees])[0], **fields)

    @property
    def query(self) -> int:
        return len(self.sizes) - 4

    @property
    def value_dim(self) -> int:
        return len(self.sizes) - 3

    @property
    def key(self) -> int:
        return len(self.sizes) - 2

    @property
    def head_dim(self) -> int:
        return len(self.sizes) - 1

    @property
    def real(self) -> DType:
        return self.reductions[PRODUCT].term.dtype

    @property
    def allowed(self) -> Expr | None:
        """What is known without any product: a score where this is false adds nothing to any sum."""
        raise NotImplementedError

    @property
    def multiplications(self) -> Dim:
        """In all of its products, were no score masked."""
        scores = product(self.sizes[: self.value_dim]) * self.sizes[self.key]
        return scores * sum(self.sizes[axis] for axis in self._further_axes)

    @property
    def _further_axes(self) -> list[int]:
        """For each product that is needed, the axis that it has beside the scores'."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Attention(OverScores):
    """Four reductions, then the stores, which read the last three.

    - PRODUCT is Q @ K.T.
    - ROW_MAX is the largest score, which is a formula of PRODUCT, over the keys.
    - ROW_SUM sums POWER, which stands for e^(score - ROW_MAX), and for 0 where every score is -inf.
    - ACC is P @ V. P is a formula of POWER, and proportional to it, so the sum can be rescaled as ROW_MAX grows.
      With `second_pass` it is any formula of POWER and ROW_SUM.

    Its span may also read a number for each query, and then rise and fall. Without `results` ACC is not needed.
    """

    second_pass: bool = False

    @property
    def score(self) -> Expr:
        return self.reductions[ROW_MAX].term

    @property
    def results(self) -> list[Store]:
        acc = accumulator(self.real, ACC)
        return [store for store in self.stores if acc in nodes(store) or self.value_dim in axes_of(store.place)]

    @property
    def statistics(self) -> list[Store]:
        """The other stores, which are made once for each query."""
        return [store for store in self.stores if store not in self.results]

    @property
    def allowed(self) -> Expr | None:
        return None if self.second_pass else known_condition(self.score, -math.inf)

    @property
    def _further_axes(self) -> list[int]:
        return [self.head_dim, self.value_dim] if self.results else []


@dataclass(frozen=True, kw_only=True)
class AttentionBackward(OverScores):
    """Five sums of products. The `a` of the last three is a formula of the first two.

    - PRODUCT is Q @ K.T, and DIFF_PRODUCT is dO @ V.T.
    - DIFF_QUERY is dS @ K.
    - DIFF_KEY is dS.T @ Q and DIFF_VALUE is P.T @ dO, which also sum over the heads that share keys.

    Each store reads one of the last three, and one that no store reads is not needed. A store that reads none of them
    is made at every score, and then there is no span.
    """

    @property
    def allowed(self) -> Expr | None:
        of_ds, of_p = (known_condition(self.product(number).a, 0) for number in (DIFF_KEY, DIFF_VALUE))
        return of_ds if of_ds is of_p and not self.stores_of(None) else None

    @property
    def gradient_axes(self) -> dict[int, int]:
        """The head_dim axis of each gradient that is stored."""
        axes = {DIFF_QUERY: self.head_dim, DIFF_KEY: self.head_dim, DIFF_VALUE: self.value_dim}
        return {number: axis for number, axis in axes.items() if self.stores_of(number)}

    @property
    def _further_axes(self) -> list[int]:
        return [self.head_dim, self.value_dim, *self.gradient_axes.values()]

    def stores_of(self, reduction: int | None) -> list[Store]:
        """Those that read that sum; for None, those that are made at every score."""
        sums = {accumulator(self.real, number): number for number in (DIFF_QUERY, DIFF_KEY, DIFF_VALUE)}
        read = [{sums[node] for node in nodes_of(Accumulator, *store) if node in sums} for store in self.stores]
        return [store for store, found in zip(self.stores, read) if (reduction in found if reduction else not found)]


def probability(logarithm: V) -> V:
    """Statistics that are given may be any numbers, so this stops short of overflow."""
    return functions.short_exp(logarithm.minimum(functions.FORMATS[logarithm.dtype].bias * math.log(2)))


def is_nonfinite(operand: V, dtype: DType) -> V:
    """For an operand as a dot of that type takes it."""
    return ~(decode(operand, dtype).magnitude() < math.inf)


def finite_or_zero(operand: V, dtype: DType) -> V:
    return is_nonfinite(operand, dtype).select(0, operand)


def known_condition(formula: Expr, otherwise: float) -> Expr | None:
    """A condition that reads no accumulator, and without which the formula is `otherwise`."""
    if formula.op != "select" or formula.operands[2] is not const(otherwise, formula.dtype):
        return None
    return None if nodes_of(Accumulator, *formula.operands[:1]) else formula.operands[0]

"""Sums of products over labelled axes, a pair of operands at a time."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.api import norms, operations
from tilewright.core.dims import Dim, evaluate, is_integer, product
from tilewright.core.dtypes import F32, S64, DType
from tilewright.core.errors import invalid
from tilewright.ops.numpy.operands import array, cast, promoted, type_of
from tilewright.ops.numpy.registry import implements
from tilewright.ops.numpy.shapes import diagonal
from tilewright.ops.numpy.sizes import checker
from tilewright.ops.shapes import indexed, permuted, reshaped

Labels = Sequence[Hashable]
_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class Term(NamedTuple):
    """An array, with a label for each axis."""

    x: Any
    labels: Labels

    def sizes(self, labels: Iterable[Hashable]) -> list[Dim]:
        """1 for a label that it lacks."""
        return [self.x.shape[self.labels.index(label)] if label in self.labels else 1 for label in labels]

    def ordered(self, labels: Labels) -> Any:
        """With an axis for each of these, among which are all its own."""
        x = permuted(self.x, [self.labels.index(label) for label in labels if label in self.labels])
        return reshaped(x, self.sizes(labels))


@implements(np.einsum)
def einsum(*operands: Any, optimize: Any = None, dtype: Any = None) -> Any:
    """Whatever `optimize` says, the order of the products is chosen here."""
    equation, arrays = (operands[0], operands[1:]) if isinstance(operands[0], str) else _from_sublists(operands)
    return contracted(*labelled(equation, arrays, dtype), "einsum")


def labelled(equation: str, arrays: Sequence[Any], dtype: Any = None) -> tuple[list[Term], Labels]:
    """The terms, and the result's labels."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(written := left.split(",")) != len(arrays):
        raise invalid("einsum: subscripts", f"a term for each of {len(arrays)} operands", equation)
    terms = []
    for text, x in zip(written, promoted(*map(array, arrays)) if dtype is None else (cast(x, dtype) for x in arrays)):
        terms.append(Term(x, _labels(text, x.ndim - len(text.replace("...", "")))))
        if len(terms[-1].labels) != x.ndim:
            raise invalid("einsum: subscripts", f"a letter for each axis of {x.shape}", text)
    counts = Counter(label for term in terms for label in term.labels)
    once = "".join(letter for letter in _LETTERS if counts[letter] == 1)
    wanted = _labels(right if arrow else "..." + once, sum(isinstance(label, int) for label in counts))
    if len({*wanted} & counts.keys()) != len(wanted):
        raise invalid("einsum: subscripts", "a result with letters of the operands, each at most once", equation)
    return _unstretched([*map(_without_repeats, terms)]), wanted


def _from_sublists(operands: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    def text(sublist: Any) -> str:
        if not all(n is ... or (is_integer(n) and 0 <= n < len(_LETTERS)) for n in sublist):
            raise invalid("einsum: subscripts", f"an ellipsis or integers below {len(_LETTERS)}", sublist)
        return "".join("..." if n is ... else _LETTERS[n] for n in sublist)

    left = ",".join(map(text, operands[1::2]))
    return (f"{left}->{text(operands[-1])}" if len(operands) % 2 else left), operands[:-1:2]


def _labels(text: str, unnamed: int) -> Labels:
    """The axes of an ellipsis are numbered from its end."""
    if not (found := _TERM.fullmatch(text)):
        raise invalid("einsum: subscripts", "letters and at most one ellipsis", text)
    before, dots, after = found.groups()
    return [*before, *range(unnamed if dots else 0, 0, -1), *after]


def _without_repeats(term: Term) -> Term:
    """The diagonal of the axes that share a label."""
    for first, second in itertools.combinations(range(len(term.labels)), 2):
        if (label := term.labels[first]) == term.labels[second]:
            shape = term.x.shape
            checker("einsum").equal(shape[first], shape[second], "operands", f"one size for {label!r}", shape)
            others = [each for axis, each in enumerate(term.labels) if axis not in (first, second)]
            return _without_repeats(Term(diagonal(term.x, 0, first, second), [*others, label]))
    return term


def _unstretched(terms: list[Term]) -> list[Term]:
    """Without the axes of size 1 that broadcast."""
    long = {label for x, labels in terms for label, size in zip(labels, x.shape) if size != 1}

    def without(x: Any, labels: Labels) -> Term:
        gone = [axis for axis, label in enumerate(labels) if label in long and x.shape[axis] == 1]
        for axis in reversed(gone):
            x = indexed(x, axis, 0)
        return Term(x, [label for axis, label in enumerate(labels) if axis not in gone])

    return [*itertools.starmap(without, terms)]


def contracted(terms: Sequence[Term], wanted: Labels, name: str) -> Any:
    """The product of the terms, which have one type, summed over all but the `wanted` axes."""
    dtype, sizes = type_of(terms[0].x), dict[Hashable, Dim]()
    for x, labels in terms:
        for label, size in zip(labels, x.shape):
            known = sizes.setdefault(label, size)
            checker(name).equal(size, known, "operands", f"size {known} on the axis that they share", x.shape)
    pending = dict(enumerate(terms))

    def kept(*gone: int) -> set[Hashable]:
        return {*wanted}.union(*(term.labels for number, term in pending.items() if number not in gone))

    def cost(pair: tuple[int, int]) -> tuple[int, int]:
        """As in NumPy's greedy order: the elements that the product adds, and then its work."""
        a, b = ({*pending[number].labels} for number in pair)
        result, work, *own = (
            evaluate(product(map(sizes.__getitem__, x))) for x in ((a | b) & kept(*pair), a | b, a, b)
        )
        return result - sum(own), work

    pending = {number: _summed(term, kept(number), _wide(dtype)) for number, term in pending.items()}
    while len(pending) > 1:
        first, second = min(itertools.combinations(pending, 2), key=cost)
        held = dtype if len(pending) == 2 else _wide(dtype)
        pending[first] = _multiplied(pending[first], pending.pop(second), kept(first), held)
    return cast(pending[0].ordered(wanted), dtype)


def _wide(dtype: DType) -> DType:
    """For the steps on the way. Integers wrap alike wherever they do."""
    return F32 if dtype.is_float and dtype.bits < 32 else dtype


def _summed(term: Term, kept: Collection[Hashable], dtype: DType) -> Term:
    if not (gone := [axis for axis, label in enumerate(term.labels) if label not in kept]):
        return term
    total = norms.reduce(term.x, "sum", tuple(gone), dtype=_wide(dtype) if dtype.is_float else S64)
    return Term(cast(total, dtype), [label for label in term.labels if label in kept])


def _multiplied(a: Term, b: Term, kept: Collection[Hashable], dtype: DType) -> Term:
    shared = [label for label in a.labels if label in b.labels]
    batch, k = ([label for label in shared if (label in kept) == stays] for stays in (True, False))
    m, n = ([label for label in term.labels if label not in shared] for term in (a, b))
    if not k or not ((m and n) if batch else (m or n)):  # a matrix product would find little to reuse
        labels = [*a.labels, *n]
        left, right = (cast(term.ordered(labels), _wide(dtype)) for term in (a, b))
        return _summed(Term(left * right, labels), kept, dtype)

    def matrices(term: Term, rows: Labels, columns: Labels) -> Any:
        shape = *term.sizes(batch), product(term.sizes(rows)), product(term.sizes(columns))
        return reshaped(term.ordered([*batch, *rows, *columns]), shape)

    left, right = matrices(a, m, k), matrices(b, k, n)
    result = operations.matmul(left, right, dtype=dtype) if dtype.is_float else left @ right
    return Term(reshaped(result, [*result.shape[:-2], *a.sizes(m), *b.sizes(n)]), [*batch, *m, *n])

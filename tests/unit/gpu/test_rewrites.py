"""Split-K and split-KV."""

import operator

import pytest

from tests.unit.gpu.kernels import H100, attention, matmul
from tilewright.gpu.rewrites import fitted
from tilewright.kernels.formula import Const, Index, Size

OPERATORS = {name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le")}
OPERATORS["select"] = lambda condition, a, b: a if condition else b


def value(formula, split):
    match formula:
        case Const():
            return formula.value
        case Size():
            return formula.dim
        case Index(axis=0):
            return split
    return OPERATORS[formula.op](*(value(operand, split) for operand in formula.operands))


@pytest.mark.parametrize("length", [1024, 3001, 100_000])
@pytest.mark.parametrize("make", [lambda k: matmul(4, 64, k), lambda keys: attention(1, keys)], ids=["K", "KV"])
def test_the_splits_take_each_term_once(make, length):
    partial, merge = fitted(kernel := make(length), H100)
    [(axis, start, stop)], splits = partial.spans, partial.sizes[0]
    terms = [term for split in range(splits) for term in range(value(start, split), value(stop, split))]
    assert partial.sizes[axis] == length and terms == [*range(length)]
    assert 2 <= splits == merge.sizes[-1] <= 4 * H100.processors
    assert partial.writes() == merge.reads() and merge.writes() == kernel.writes()


def test_work_that_fills_the_gpu_or_is_short_is_not_split():
    for kernel in matmul(4096, 4096, 4096), matmul(4, 64, 512), attention(64, 8192), attention(1, 300):
        assert len(fitted(kernel, H100)) == 1

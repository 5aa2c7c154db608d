"""The formula IR and index maps. Addresses are worked out here in plain integers, and compared with NumPy's."""

import itertools
import math
import operator
import random

import numpy as np
import pytest

from tilewright.core.desc import Desc
from tilewright.core.dtypes import F32, F64, S64
from tilewright.kernels import loops
from tilewright.kernels.formula import (
    Affine,
    Const,
    Index,
    Load,
    Size,
    accumulator,
    axes_of,
    const,
    index,
    loop,
    nodes,
    nodes_of,
    reindex,
    rewrite,
)
from tilewright.kernels.plan import Map, Reduction, stages
from tilewright.kernels.view import View

OPERATORS = {"add": operator.add, "mul": operator.mul, "div": operator.floordiv}


def value(node, point):
    """Of an integer formula; of a load, the offset of its element."""
    match node:
        case Const():
            return node.value
        case Size():
            return node.dim
        case Index():
            return point[node.axis]
        case Load():
            steps = sum(point[axis] // divisor * stride for axis, divisor, stride in node.terms)
            return node.offset + steps + value(node.further, point)
    return OPERATORS[node.op](*(value(operand, point) for operand in node.operands))


def element(shape, layout=None):
    return View.new(Desc(shape, "f32", layout)).element()


def test_equal_formulas_are_one_object_and_others_print_differently():
    assert index(0) * 2 + 1 is index(0) * 2 + 1
    assert const(math.nan, F32) is const(float("nan"), F32)
    different = [const(0.0, F32), const(-0.0, F32), const(0.0, F64), const(0, S64), index(0), accumulator(S64, 0)]
    assert len({*different}) == len({*map(repr, different)}) == len(different)


def test_nodes_come_once_and_after_their_operands_however_deep():
    formula = index(0)
    for _ in range(3000):
        formula = formula + formula
    assert [node.operands for node in nodes([formula])[1:]] == [(node, node) for node in nodes([formula])[:-1]]
    assert repr(formula).startswith("add:")


def test_rewriting_keeps_the_kind_and_fields_of_a_node():
    masked = element((4, 5)).only_where(index(2) < 3)
    [moved] = rewrite([masked], given={index(2): index(3)})
    assert (type(moved), moved.terms, moved.valid) == (Load, masked.terms, index(3) < 3)
    assert nodes_of(Load, moved * 2 + masked) == [moved, masked]
    assert axes_of(moved) == {0, 1, 3}


@pytest.mark.parametrize(
    "layout, offsets",
    [
        ("abc", np.arange(96).reshape(2, 16, 3)),
        ("cab", np.arange(96).reshape(3, 2, 16).transpose(1, 2, 0)),
        ("aBc8b", np.arange(96).reshape(2, 2, 3, 8).transpose(0, 1, 3, 2).reshape(2, 16, 3)),
    ],
)
def test_an_index_map_finds_each_element_of_a_layout(layout, offsets):
    place = element(offsets.shape, layout)
    assert [value(place, point) for point in np.ndindex(offsets.shape)] == offsets.ravel().tolist()


def test_reindexing_is_substitution(seed):
    rng = random.Random(seed)
    place = element((64, 64), rng.choice(["ab", "ba", "Ab8a", "AB4b8a", "aB16b"]))

    def position():
        affine = sum((loop(axis) * rng.choice([1, 2, 3, 8, 16]) for axis in rng.sample(range(3), 2)), Affine())
        affine += rng.choice([0, 1, 5, 8])
        return affine if rng.random() < 0.8 else affine.formula

    at = [position(), position()]
    [moved] = reindex([place], at)
    for point in itertools.product(range(4), range(9), range(3)):
        assert value(moved, point) == value(place, [value(getattr(p, "formula", p), point) for p in at])


def copied(kernel):
    [(target, source)] = kernel.stores
    return sorted((value(target, point), value(source, point)) for point in np.ndindex(kernel.sizes))


@pytest.mark.parametrize("layout, sizes", [("abcd", (24,)), ("acdb", (2, 3, 4)), ("dcab", (6, 4))])
def test_merged_loops_copy_the_same_elements(layout, sizes):
    source, target = (View.new(Desc((2, 3, 1, 4), "f32", each)) for each in (layout, None))
    kernel = Map(sizes=target.shape, stores=(target.write(source.read()),))
    merged, _ = loops.rearranged(kernel, [range(4)], [1], reducing=0)
    assert merged.sizes == sizes
    assert copied(merged) == copied(kernel) == copied(loops.flattened(kernel, [0, 1, 3]))


def test_reductions_share_a_pass_until_one_reads_another():
    x = element((8,))
    terms = x, x * x, x - accumulator(F32, 0), x * accumulator(F32, 1), x * accumulator(F32, 3)
    assert stages([Reduction("sum", term) for term in terms]) == [[0, 1], [2, 3], [4]]

"""The walks over nested operands agree with each other, since a Program's arguments are matched by their order."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.core.tree import flattener, leaves, map_leaves, outline, refill

VALUES = np.zeros((4, 4), np.int8)


def nest(group=None, **more):
    return [{"z": 1, "a": (2, None, 3), **more}, tw.Quantized(VALUES, 0.5, group=group)]


def test_every_walk_meets_the_leaves_in_one_order():
    paths, flat = [], []
    map_leaves(lambda _, path: paths.append(path), nest())
    assert paths == [*leaves(nest())] == ["[0]['a'][0]", "[0]['a'][2]", "[0]['z']", "[1].values", "[1].scale"]
    assert flattener(nest(), lambda _: None)(nest(), flat)
    assert flat == [*leaves(nest()).values()]


def test_refilling_keeps_the_nest():
    filled = refill(nest(), "abcde")
    assert outline(filled) == outline(nest())
    assert list(filled[0].items()) == [("z", "c"), ("a", ("a", None, "b"))]
    assert (filled[1].values, filled[1].scale, filled[1].zero_point) == ("d", "e", None)


@pytest.mark.parametrize("other", [nest()[:1], tuple(nest()), nest(extra=4), nest(a=(2, 0, 3)), nest((-1, -1))])
def test_the_flattener_notices_another_nest(other):
    assert not flattener(nest(), lambda _: None)(other, [])

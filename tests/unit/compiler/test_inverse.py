"""Inverting index maps, against NumPy's views of an array that holds each element's own address."""

import itertools
import math
import random

import numpy as np
import pytest

from tilewright.compiler.passes.kernel.inverse import RowMajorMap, position, split_for
from tilewright.core.dtypes import F32
from tilewright.kernels.formula import Buffer, Term, load
from tilewright.kernels.plan import Map, Store

SHAPES = [(24,), (4, 6), (6, 4), (2, 3, 4), (3, 2, 2, 2), (12, 1, 2)]
BUFFER = Buffer(4 * 24)


def load_of(view, buffer=BUFFER):
    terms = [Term(axis, 1, stride // view.itemsize) for axis, stride in enumerate(view.strides) if view.shape[axis] > 1]
    return load(F32, buffer, int(view.flat[0]), terms)


def addresses(place, sizes):
    indices = np.indices(sizes)
    return sum(
        (indices[axis] // divisor * stride for axis, divisor, stride in place.terms), np.full(sizes, place.offset)
    )


def copier(target, seed):
    """A Map that copies to `target` from strides that let no loops merge, and the address that it reads for each."""
    strides = random.Random(seed).sample([1, 100, 10_000, 1_000_000], target.ndim)
    source = load(F32, Buffer(1 << 30), 0, [Term(axis, 1, stride) for axis, stride in enumerate(strides)])
    sources = np.empty(24, int)
    sources[target] = addresses(source, target.shape)
    return Map(sizes=target.shape, stores=(Store(load_of(target), source),)), sources


def views():
    steps = slice(None), slice(1, None), slice(None, None, 2), slice(None, None, -1), slice(1, 2)
    draw = random.Random(0)
    for shape in SHAPES:
        for _ in range(12):
            view = np.arange(24).reshape(shape)[tuple(draw.choice(steps) for _ in shape)]
            yield view.transpose(draw.sample(range(view.ndim), view.ndim)) if view.size else np.arange(24)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_position_that_is_found_is_right(shape):
    found_any = 0
    for seed, view in enumerate(views()):
        order = random.Random(seed).sample(range(len(shape)), len(shape))
        kernel, sources = copier(np.arange(24).reshape(shape).transpose(order), seed)
        row_major = RowMajorMap.of(kernel, kernel.stores[0].place)
        if (found := position(row_major, load_of(view), view.shape)) is not None:
            [moved] = found.moved([row_major.kernel.stores[0].value])
            assert moved.is_regular
            np.testing.assert_array_equal(addresses(moved, view.shape), sources[view])
            found_any += 1
    assert found_any >= 12


@pytest.mark.parametrize("shape", SHAPES)
def test_every_transpose_and_flattening_is_seen_through(shape):
    whole = np.arange(24).reshape(shape)
    kernel, _ = copier(whole, 0)
    row_major = RowMajorMap.of(kernel, kernel.stores[0].place)
    for view in (whole.ravel(), *map(whole.transpose, itertools.permutations(range(len(shape))))):
        assert position(row_major, load_of(view), view.shape) is not None


def test_splitting_a_loop_spares_a_division():
    (kernel, sources), flat = copier(np.arange(24).reshape(4, 6), 0), np.arange(24)
    row_major = RowMajorMap.of(kernel, kernel.stores[0].place)
    reader = Map(sizes=(24,), stores=(Store(load_of(flat, Buffer(96)), load_of(flat)),))
    split = split_for(reader, position(row_major, load_of(flat), reader.sizes))
    found = position(row_major, split.stores[0].value, split.sizes)
    assert (math.prod(split.sizes), found.quotients) == (24, [])
    [moved] = found.moved([row_major.kernel.stores[0].value])
    np.testing.assert_array_equal(addresses(moved, split.sizes), sources[addresses(split.stores[0].place, split.sizes)])


@pytest.mark.parametrize("index", [np.s_[1:], np.s_[:3], np.s_[:, ::2], np.s_[::-1]])
def test_a_map_that_does_not_fill_its_buffer_in_order_has_no_inverse(index):
    kernel, _ = copier(np.arange(24).reshape(4, 6)[index], 0)
    assert RowMajorMap.of(kernel, kernel.stores[0].place) is None

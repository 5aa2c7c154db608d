"""Descs, format tags and Memory's layouts, against NumPy."""

import itertools
import math
import pickle
import random

import numpy as np
import pytest

import tilewright as tw
from tests.support import f32
from tilewright.core.arrays import describe
from tilewright.core.dims import Symbol
from tilewright.core.dtypes import as_dtype


def layouts():
    """Seeded shapes with a format tag, and where NumPy's reshape and transpose put each element under that tag."""
    for seed in range(100):
        draw = random.Random(seed)
        shape = [draw.randint(2, 7) for _ in range(draw.randint(1, 4))]
        order = draw.sample(range(len(shape)), len(shape))
        blocks = [(draw.choice(order), draw.randint(2, 4)) for _ in range(draw.randint(0, 3))]
        tag = "".join(("ABCD" if axis in dict(blocks) else "abcd")[axis] for axis in order)
        tag += "".join(f"{size}{'abcd'[axis]}" for axis, size in blocks)

        units = [math.prod(size for blocked, size in blocks if blocked == axis) for axis in range(len(shape))]
        axes, sizes = zip(*((axis, -(-shape[axis] // units[axis])) for axis in order), *blocks)
        padded = np.arange(math.prod(sizes)).reshape(sizes).transpose(np.argsort(axes, kind="stable"))
        padded = padded.reshape([-(-size // unit) * unit for size, unit in zip(shape, units)])
        yield tuple(shape), tag, padded[tuple(map(slice, shape))], padded.shape


@pytest.mark.parametrize(
    ("layout", "tag", "strides", "nbytes"),
    [
        (None, "abcd", (60, 20, 5, 1), 480),
        ("nhwc", "acdb", (60, 1, 15, 3), 480),
        ("hwio", "cdba", (1, 2, 30, 6), 480),
        ("nChw8c", "aBcd8b", (160, 160, 40, 8), 1280),
        ("OIhw4i8o", "ABcd4b8a", (640, 640, 160, 32), 2560),
    ],
)
def test_named_format_tags(layout, tag, strides, nbytes):
    desc = f32(2, 3, 4, 5, layout=layout)
    assert (desc.layout, desc.strides, desc.nbytes) == (tag, strides, nbytes)
    assert {desc, f32(2, 3, 4, 5, layout=tag), pickle.loads(pickle.dumps(desc))} == {desc}


def test_strides_are_in_elements():
    assert tw.Desc((2, 3), "f32", strides=(1, 2)) == f32(2, 3, layout="ba")
    padded = tw.Desc((2, 3), "f32", strides=(10, 1))
    assert (padded.layout, padded.nbytes) == (None, 52)


def test_the_digits_give_each_elements_offset():
    for shape, tag, offsets, padded_shape in layouts():
        desc, index = f32(*shape, layout=tag), np.indices(shape)
        found = sum(index[axis] // unit % size * stride for axis, unit, size, stride in desc.digits())
        assert (found == offsets).all(), desc
        assert (desc.padded_shape, desc.nbytes) == (padded_shape, 4 * math.prod(padded_shape)), desc
        assert desc.is_dense and not desc.overlaps_itself, desc
        assert f32(*shape, layout=desc.layout).same_layout(desc), desc


def test_run_time_sizes_give_the_layout_that_known_ones_do():
    for shape, tag, _, _ in layouts():
        names = "nmkl"[: len(shape)]
        desc = f32(*names, layout=tag)
        assert desc.layout == tag
        assert desc.at(dict(zip(map(Symbol, names), shape))) == f32(*shape, layout=tag)


def test_memory_reads_and_transposes_its_layout():
    for shape, tag, offsets, padded_shape in layouts():
        memory = tw.Memory(tw.Desc(shape, "s32", tag), np.arange(math.prod(padded_shape), dtype=np.int32))
        assert (np.asarray(memory) == offsets).all(), memory
        axes = np.roll(range(len(shape)), 1)
        assert (np.asarray(memory.transpose(axes)) == offsets.transpose(axes)).all(), memory


def test_four_bit_values_lie_low_nibble_first():
    memory = tw.Memory(tw.Desc((2, 3), "u4", "ba"))
    memory.assign(np.array([[1, 2, 3], [4, 5, 6]], as_dtype("u4", "test").numpy))
    assert memory.buffer.tolist() == [0x41, 0x52, 0x63]


def test_an_arrays_desc_spans_what_numpy_says():
    whole = np.zeros((4, 6, 5), np.float32)
    for steps, axes in itertools.product(itertools.product((1, 2, -1), repeat=3), itertools.permutations(range(3))):
        array = whole[tuple(slice(None, None, step) for step in steps)].transpose(axes)
        desc, (low, high) = describe(array, "test"), np.lib.array_utils.byte_bounds(array)
        assert desc.nbytes == high - low, desc
        assert desc.is_dense == (steps == (1, 1, 1)), desc
        assert desc.has_negative_stride == (-1 in steps), desc
        assert not desc.overlaps_itself, desc


def test_no_overlap_goes_unnoticed():
    shape = 2, 3, 2
    for strides in itertools.product(range(-1, 7), repeat=3):
        offsets = np.tensordot(strides, np.indices(shape), 1)
        if len(np.unique(offsets)) < offsets.size:
            assert tw.Desc(shape, "f32", strides=strides).overlaps_itself, strides

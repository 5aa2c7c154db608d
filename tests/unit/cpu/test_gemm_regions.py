"""A convolution's padding regions, against a look at every tap of every pixel."""

import itertools
import math
import random

import pytest

from tests.unit.cpu.binders import Launched
from tests.unit.cpu.gemms import FMA, strided
from tilewright.core.dims import Symbol, variable
from tilewright.core.dtypes import F32
from tilewright.cpu.gemm import launch
from tilewright.cpu.gemm.regions import region_rows
from tilewright.cpu.target.isa import PORTABLE
from tilewright.kernels.formula import accumulator
from tilewright.kernels.plan import Contract, Reduction, Store, WindowAxis

IMAGE, Y, X, FILTER, TAP_Y, TAP_X, CHANNEL = range(7)


def convolution(sizes, along_y, along_x):
    """Of a channels-last source. Each window is (stride, dilation, padding, extent)."""
    y, x, channels = WindowAxis(Y, TAP_Y, *along_y), WindowAxis(X, TAP_X, *along_x), sizes[CHANNEL]
    row = x.extent * channels
    strides = {IMAGE: y.extent * row, Y: y.stride * row, X: x.stride * channels}
    a = strided(F32, strides | {TAP_Y: y.dilation * row, TAP_X: x.dilation * channels, CHANNEL: 1})
    reductions = (Reduction.of_products(FMA, a, strided(F32, {FILTER: 1})),)
    stores = (Store(strided(F32, {IMAGE: 4096, Y: 512, X: 8, FILTER: 1}), accumulator(F32)),)
    return Contract(sizes=sizes, batches=0, reduced=3, window_axes=(y, x), reductions=reductions, stores=stores)


@pytest.fixture
def padding_regions(monkeypatch):
    monkeypatch.setattr(launch, "with_axes_merged", lambda kernel: kernel)

    def listed(kernel, sizes):
        found = Launched(kernel, PORTABLE).bind(sizes, 1)
        regions = [(box, region.rows, segments) for region, box, segments in found.regions(3)] if found else []
        assert [rows for _, rows, _ in regions] == sorted(region_rows(kernel, sizes), reverse=True)
        return regions

    return listed


def inside(kernel, pixel):
    """Each step of K that is no padding, and how many bytes A lies there from where it does at step 0."""
    found = []
    for k, point in enumerate(itertools.product(*map(range, kernel.sizes[TAP_Y:]))):
        at = (*pixel, 0, *point)
        if all(0 <= at[w.axis] * w.stride + at[w.tap] * w.dilation - w.padding < w.extent for w in kernel.window_axes):
            found.append((k, 4 * sum(at[axis] * kernel.a.stride(axis) for axis in (TAP_Y, TAP_X, CHANNEL))))
    return found


@pytest.mark.parametrize("number", range(60))
def test_each_pixel_is_in_one_region_which_has_just_its_taps(number, padding_regions):
    draw = random.Random(number).randint
    windows = [(draw(1, 3), draw(1, 2), draw(-1, 4), draw(1, 7)) for _ in range(2)]
    kernel = convolution((draw(1, 2), draw(1, 6), draw(1, 6), 8, draw(1, 4), draw(1, 4), draw(1, 3)), *windows)
    found = {}
    for box, rows, segments in padding_regions(kernel, {}):
        assert rows == math.prod(map(len, box)) > 0
        for pixel in itertools.product(*box):
            assert pixel not in found
            found[pixel] = [(k, offset + 4 * k) for offset, start, stop in segments for k in range(start, stop)]
    assert found == {pixel: inside(kernel, pixel) for pixel in itertools.product(*map(range, kernel.sizes[:FILTER]))}


def test_a_padded_3x3_has_nine_regions_and_a_segment_for_each_row_of_taps(padding_regions):
    images = Symbol("images")
    kernel = convolution((variable(images), 8, 8, 4, 3, 3, 5), (1, 1, 1, 8), (1, 1, 1, 8))
    regions = padding_regions(kernel, {images: 2})
    assert [rows for _, rows, _ in regions] == [72, *[12] * 4, *[2] * 4]
    assert [segment[1:] for segment in regions[0][2]] == [(0, 15), (15, 30), (30, 45)]
    assert padding_regions(kernel, {images: 0}) == []

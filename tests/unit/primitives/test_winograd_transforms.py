"""Winograd's transforms, in rational arithmetic, against the sums that define a convolution."""

import itertools
from fractions import Fraction

import numpy as np
import pytest

from tilewright.core.dtypes import F64
from tilewright.kernels.formula import Accumulator, Const, accumulator
from tilewright.primitives.conv import winograd_transforms as transforms
from tilewright.primitives.conv.winograd_tiles import Tiling

OPS = {"add": lambda a, b: a + b, "sub": lambda a, b: a - b, "mul": lambda a, b: a * b}
OPS["fma"] = lambda a, b, c: a * b + c


def matrix(transform, count):
    """Of a linear transform of `count` values, with no rounding but that of its constants."""

    def row(x):
        if isinstance(x, Accumulator):
            return np.array([Fraction(n == x.number) for n in range(count)])
        return Fraction(x.value) if isinstance(x, Const) else OPS[x.op](*map(row, x.operands))

    return np.array([row(x) for x in transform([accumulator(F64, n) for n in range(count)])])


@pytest.mark.parametrize("size", transforms.POINTS)
def test_each_result_is_the_sum_of_its_three_products_and_of_no_other(size):
    source, products = matrix(transforms.of_source, size + 2), matrix(transforms.of_products, size + 2)
    weights = matrix(lambda taps: transforms.of_weights(size, taps), 3)
    for result, tap, position in itertools.product(range(size), range(3), range(size + 2)):
        coefficient = sum(products[result] * weights[:, tap] * source[:, position])
        assert abs(coefficient - (position == result + tap)) < 2**-50


@pytest.mark.parametrize("size", transforms.POINTS)
def test_only_the_transform_of_the_weights_has_constants_that_f32_rounds(size):
    for transform in transforms.of_source, transforms.of_products:
        assert all(Fraction(float(np.float32(x))) == x for x in matrix(transform, size + 2).flat)


@pytest.mark.parametrize("shape", [(1, 32, 1, 1), (5, 64, 14, 13), (3, 512, 56, 57), (64, 256, 7, 7)])
@pytest.mark.parametrize("size", transforms.POINTS)
def test_the_blocks_of_tiles_cover_the_images_and_none_is_empty(size, shape):
    tiling, (images, _, height, width) = Tiling.of(size, shape, inputs=64), shape
    for count, step, extent in [
        (tiling.blocks // tiling.per_image, tiling.images, images),
        (tiling.per_image, tiling.rows * size, height),
        (tiling.columns, size, width),
    ]:
        assert (count - 1) * step < extent <= count * step

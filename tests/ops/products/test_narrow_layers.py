"""Convolutions with few channels, small groups or small images, which each have a way of their own to fill vectors."""

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, channels_last, integers, numpy_type, reference


def compiled_exactly(function, *arrays):
    program = tw.compile(function, *arrays)
    assert_same(program(*arrays), reference(function, *arrays))
    return program


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("layout", [channels_last, np.asarray])
@pytest.mark.parametrize(("dtype", "channels", "taps", "stride"), [("u8", 3, 7, 2), ("s8", 1, 5, 1), ("bf16", 3, 3, 2)])
def test_a_first_layer(layout, dtype, channels, taps, stride):
    src = layout((integers(2, channels, 9, 37) + 4).astype(numpy_type(dtype)))
    weights = integers(20, channels, taps, taps).astype(numpy_type("bf16" if dtype == "bf16" else "s8"))

    def layer(src):
        src = src if dtype == "bf16" else tw.Quantized(src, 1.0, np.uint8(2))
        return tw.conv(src, weights, stride=stride, padding=[(1, 2), (3, 1)], dtype="f32")

    compiled_exactly(layer, src)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(("groups", "inputs", "outputs"), [(9, 4, 4), (5, 8, 8), (16, 3, 2), (4, 5, 3)])
def test_a_nan_stays_in_its_small_group(groups, inputs, outputs):
    src, weights = channels_last(integers(1, groups * inputs, 12, 15)), integers(groups * outputs, inputs, 3, 3)
    src[0, inputs - 1, 5, 5] = np.nan
    program = compiled_exactly(lambda src: tw.conv(src, weights, integers(len(weights)), padding=1, groups=groups), src)
    assert np.isnan(program(src)).sum() == 9 * outputs


@pytest.mark.parametrize("weight", [1, np.inf])
def test_the_padding_of_a_small_image_is_copied_only_for_finite_weights(weight):
    src, weights = channels_last(abs(integers(1, 20, 8, 8)) + 1), integers(24, 20, 7, 7)
    weights[0, 0, 3, 0] = weight
    program = tw.compile(lambda src: tw.conv(src, weights, padding=3), src)
    assert (len(program.kernels) > 1) == (weight == 1)
    assert_same(program(src), tw.conv(src, weights, padding=3))
    assert np.isinf(program(src)).sum() == 8 * 5 * (weight != 1) and not np.isnan(program(src)).any()


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("dtype", ["bf16", "f32"])
@pytest.mark.parametrize(("images", "inputs", "outputs", "taps"), [(4, 9, 140, 3), (3, 40, 5, 1), (8, 40, 5, 1)])
def test_the_gradient_of_the_weights(dtype, images, inputs, outputs, taps):
    src, diff = (integers(images, n, 5, 6).astype(numpy_type(dtype)) for n in (inputs, outputs))
    desc = tw.Desc((outputs, inputs, taps, taps), "f32")
    compiled_exactly(lambda diff, src: tw.backward.conv_weights(diff, src, desc, padding=taps // 2), diff, src)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("dtype", ["u8", "bf16", "f64"])
@pytest.mark.parametrize("channels", [2, 3, 4])
def test_a_few_channels_are_interleaved_and_taken_apart(dtype, channels):
    src = (np.arange(2 * channels * 111) % 251).reshape(2, channels, 3, 37).astype(numpy_type(dtype))
    assert_same(packed := tw.reorder(src, tw.Desc(src.shape, dtype, "nhwc")), src)
    assert_same(tw.reorder(packed, tw.Desc(src.shape, dtype, "nchw")), src)


def test_the_padding_of_a_small_image_is_skipped_where_a_factor_makes_weights_infinite():
    src, weights = channels_last(np.ones((1, 20, 8, 8), np.float32)), np.ones((24, 20, 7, 7), np.float32)
    program = tw.compile(lambda src: tw.conv(src, tw.binary(weights, np.inf, "mul"), padding=3), src)
    assert np.isposinf(program(src)).all()


@pytest.mark.usefixtures("isa")
def test_junk_in_the_padding_of_blocked_weights_meets_zeros():
    desc, src = tw.Desc((18, 16), "s8", "BA16b4a"), np.full((9, 18), 3, np.uint8)
    tw.matmul(np.full((9, 20), 255, np.uint8)[:, ::-1], np.ones((20, 16), np.int8))  # leaves scratch memory dirty
    assert_same(tw.matmul(src, tw.Memory(desc, np.ones(desc.nbytes, np.uint8))), np.full((9, 16), 54, np.int32))

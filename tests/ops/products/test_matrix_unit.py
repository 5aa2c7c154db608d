"""AMX: its real assembly, and its results with plain vector code for each tile instruction that cannot run here."""

import functools
import re
import struct

import numpy as np
import pytest

import tilewright as tw
from benchmarks.inner_loops import codes
from tests.support import assert_same, channels_last, integers, numpy_type, reference, threads
from tests.support.layouts import against_fence
from tilewright.core.arrays import words_at
from tilewright.cpu.codegen import jit
from tilewright.cpu.codegen.emitter import words_in
from tilewright.cpu.codegen.matrix_unit import configuration
from tilewright.cpu.gemm.driver import Header
from tilewright.cpu.gemm.tile_brgemm import TileBrgemm
from tilewright.cpu.runtime.image import Image
from tilewright.cpu.runtime.table import Step
from tilewright.cpu.target.isa import ISAS

pytestmark = pytest.mark.parametrize("isa", ["avx512_amx"], indirect=True)
each_pair = pytest.mark.parametrize("pair", [("u8", "s8"), ("s8", "s8"), ("s8", "u8"), ("bf16", "bf16")], ids="x".join)
each_source = pytest.mark.parametrize("is_prepacked", [True, False], ids=["prepacked", "packed"])


def values(name, *shape):
    whole = integers(*shape) if name == "bf16" else np.random.default_rng(shape).integers(-128, 128, shape)
    return whole.astype(numpy_type(name))


def on_tiles(function, src, weights, is_prepacked):
    if is_prepacked:
        program, arrays = tw.compile(lambda src: function(src, weights), src), [src]
    else:
        program, arrays = tw.compile(function, src, weights), [src, weights]
    assert any(isinstance(code, TileBrgemm) for kernel in program.kernels for code in kernel._codes)
    return program(*arrays)


def check(function, src, weights, is_prepacked):
    assert_same(on_tiles(function, src, weights, is_prepacked), reference(function, src, weights))


def matmul(src, weights):
    return tw.matmul(src, weights, dtype="f32")


def test_the_configuration_has_intels_layout(isa):
    # The palette, the row to restart at, 14 zeros; 8 widths in bytes, 16 zeros; 8 heights, 8 zeros.
    assert configuration() == struct.pack("<BB14x8H16x8B8x", 1, 0, *[64] * 8, *[16] * 8)


@pytest.mark.parametrize(
    ("src", "weights", "instruction"), [("u8", "s8", "tdpbusd"), ("s8", "u8", "tdpbsud"), ("bf16", "bf16", "tdpbf16ps")]
)
def test_the_real_assembly(src, weights, instruction, isa):
    driver, kernel = map(jit.assembly, codes(ISAS[isa], src, weights))
    assert re.findall(r"\t(\w*tile\w+)", driver) == ["ldtilecfg", "tilerelease"]
    used = {}
    for name, operands in re.findall(r"\t(\w*tile\w+|tdp\w+)(.*)", kernel):
        used.setdefault(name, set()).add("".join(re.findall(r"%tmm(\d)", operands)))
    # Each product names b, a, then its accumulators: 2 by 2 tiles of them, which stay in their registers.
    acc, products = {*"0123"}, {"640", "741", "652", "753"}
    assert used == {"tilezero": acc, "tileloadd": {*"01234567"}, instruction: products, "tilestored": acc}
    assert not re.search(r"vpdpbusd|vdpbf16ps", kernel)


@each_pair
@each_source
@pytest.mark.parametrize("side", ["start", "end"])
def test_tails_of_m_n_and_k_stay_inside_their_operands(pair, is_prepacked, side, isa):
    for m, n, k in (9, 3, 5), (16, 16, 64), (17, 33, 68), (32, 64, 128), (33, 70, 131), (63, 48, 200):
        src, weights = values(pair[0], m, k), values(pair[1], k, n)
        check(matmul, against_fence(src, side), against_fence(weights, side), is_prepacked)


@each_pair
@each_source
def test_c_accumulates_over_several_blocks_of_k(pair, is_prepacked, isa, monkeypatch):
    bind, blocks = Image.bind, []

    def counting(*arguments):
        bound = bind(*arguments)
        for address, _ in bound.steps():  # only a Contract has K in this word
            header = Header(*words_at(address + 8 * words_in(Step), words_in(Header)))
            blocks.extend([header.k / header.kc] if header.k in (17_004 // 2, 17_004 // 4) else [])
        return bound

    monkeypatch.setattr(Image, "bind", counting)
    for count in 1, 3:
        with threads(count):
            check(matmul, values(pair[0], 70, 17_004), values(pair[1], 17_004, 100), is_prepacked)
    assert min(blocks) > 1


@each_pair
@each_source
@pytest.mark.parametrize(
    ("inputs", "window"), [(3, {"padding": 1}), (64, {"padding": 1}), (20, {"padding": 2, "stride": 2, "dilation": 2})]
)
def test_convolutions_with_padding(pair, is_prepacked, inputs, window, isa):
    def layer(src, weights):
        src = src.transpose(0, 3, 1, 2)
        return tw.conv(src if pair[0] == "bf16" else tw.Quantized(src, 1.0, 3), weights, dtype="f32", **window)

    for side in "start", "end":
        src = against_fence(values(pair[0], 2, 7, 37, inputs), side)
        check(layer, src, values(pair[1], 35, inputs, 3, 3), is_prepacked)


@each_source
def test_a_nan_beyond_k_reaches_no_result(is_prepacked, isa):
    for k in 6, 33, 34:
        src, weights = (np.full(shape, np.nan, numpy_type("bf16")) for shape in [(40, 100), (100, 50)])
        src[:, :k], weights[:k, :20] = integers(40, k), integers(k, 20)
        src[7, 0] = weights[0, 17] = np.nan
        check(matmul, src[:, :k], weights[:k, :20], is_prepacked)


@each_source
def test_a_nan_in_a_tap_that_lies_in_the_padding_reaches_no_result(is_prepacked, isa):
    def layer(src, weights):
        return tw.conv(src, weights, padding=1, dtype="f32")

    src, weights = channels_last(values("bf16", 20, 6, 5)), values("bf16", 19, 6, 3)
    expected = reference(layer, src, weights)
    weights[..., 2] = expected[..., :-1] = np.nan
    assert_same(on_tiles(layer, src, weights, is_prepacked), expected)


@pytest.mark.parametrize(
    ("operation", "shapes", "wanted"),
    [
        (tw.matmul, [(40, 34), (34, 50)], 0),
        (tw.matmul, [(40, 34), (34, 50)], 1),
        (functools.partial(tw.conv, padding=1, stride=2), [(2, 20, 9, 9), (18, 20, 3, 3)], 0),
        (functools.partial(tw.deconv, padding=1, stride=2), [(2, 20, 5, 5), (20, 18, 3, 3)], 0),
    ],
    ids=["matmul_data", "matmul_weights", "conv_data", "deconv_data"],
)
def test_gradients(operation, shapes, wanted, isa):
    def gradient(src, weights):
        result, backward = tw.vjp(operation, src, weights)
        return backward(values("bf16", *result.shape))[wanted]

    check(gradient, *(channels_last(values("bf16", *shape)) for shape in shapes), is_prepacked=False)

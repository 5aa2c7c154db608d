"""The kernels that an op lowers to, with no passes and no engine."""

import numpy as np
import pytest

import tilewright as tw
from tests.support import f32
from tests.unit.primitives.plans import lowered, names
from tilewright.core.dtypes import BF16, F32, F64, S8, S32, U8
from tilewright.kernels.plan import Dot

VNNI, BF16_DOT = Dot(U8, S8, S32, 4, "vnni"), Dot(BF16, BF16, F32, 2, "bf16")
IMAGE = f32(2, 8, 10, 12, layout="nhwc")


@pytest.mark.parametrize(
    ("function", "descs", "expected"),
    [
        (lambda x: tw.relu(x, post=["tanh", "exp"], dtype="s8"), [f32(5, 7)], ["map"]),
        (tw.softmax, [f32(5, 7)], ["reduce"]),
        (tw.layer_norm, [f32(5, 64)], ["reduce"]),
        (tw.matmul, [f32(5, 7), f32(7, 9), f32(9)], ["contract"]),
        (lambda x: tw.concat([x, x, x], 0), [f32(5, 7)], ["map"] * 3),
        (tw.gather, [f32(5, 7), tw.Desc((3,), "s32")], ["reduce", "map"]),  # the first checks the indices
        (lambda x: tw.pool(x, "max", 2), [IMAGE], ["window"]),
        (lambda x: tw.pool(x, "max", 2), [f32(*IMAGE.shape)], ["map", "window", "map"]),  # between two transposes
        (tw.conv, [IMAGE, f32(4, 8, 3, 3)], ["contract"]),
        (lambda x, w: tw.conv(x, w, groups=8), [IMAGE, f32(8, 1, 3, 3, layout="any")], ["window"]),
        (lambda x, w: tw.deconv(x, w, stride=(2, 3)), [IMAGE, f32(8, 4, 3, 3)], ["contract"] * 6),  # one for each phase
        (tw.attention, [f32(2, 3, 5, 8)] * 3, ["attention"]),
    ],
)
def test_the_kernels_of_an_op(function, descs, expected):
    assert names(lowered(lambda *operands: function(*operands), *descs)) == expected


def test_views_only_change_the_index_map():
    plan = lowered(lambda x: tw.relu(x.reshape(4, 6).T[1::2, ::-1]), f32(24))
    [kernel], expected = plan.kernels, np.arange(24).reshape(4, 6).T[1::2, ::-1]
    [load] = kernel.loads()
    rows, columns = np.indices(kernel.sizes)
    assert load.buffer is plan.inputs[0].buffer
    np.testing.assert_array_equal(load.offset + rows * load.stride(0) + columns * load.stride(1), expected)


def test_a_batch_that_shares_its_weights_is_more_rows():
    [shared], [own] = (lowered(tw.matmul, f32(2, 5, 7), weights).kernels for weights in (f32(7, 9), f32(2, 7, 9)))
    assert (shared.sizes, shared.batches) == ((2, 5, 9, 7), 0)
    assert (own.sizes, own.batches) == ((2, 5, 9, 7), 1)


@pytest.mark.parametrize(
    ("a", "b", "fpmath", "expected"),
    [
        ("u8", "s8", "strict", VNNI),
        ("s8", "s8", "strict", VNNI),  # shifted by 128
        ("bf16", "bf16", "strict", BF16_DOT),
        ("bf16", "s8", "strict", BF16_DOT),  # which holds every byte
        ("f16", "bf16", "strict", Dot(F32, F32, F32)),
        ("f32", "f32", "strict", Dot(F32, F32, F32)),
        ("f32", "f32", "bf16", BF16_DOT),
        ("f64", "f32", "bf16", Dot(F64, F64, F64)),
    ],
)
def test_a_product_takes_the_fastest_dot_that_holds_its_operands(a, b, fpmath, expected):
    descs = tw.Desc((8, 7), a), tw.Desc((7, 9), b)
    kernel = lowered(lambda a, b: tw.matmul(a, b, fpmath=fpmath), *descs, dots=[VNNI, BF16_DOT]).kernels[-1]
    assert kernel.dot == expected
    assert kernel.sizes[-1] == {1: 7, 2: 8, 4: 8}[expected.k_pack]


def test_an_op_in_place_goes_through_scratch_memory_only_if_it_would_overwrite_what_it_has_yet_to_read():
    assert names(lowered(lambda x: tw.binary(x, x, "add", out=x), f32(4, 4))) == ["map"]
    plan = lowered(lambda x: tw.binary(x, x.T, "add", out=x), f32(4, 4))
    compute, copy = plan.kernels
    assert compute.writes() == copy.reads() != copy.writes() == {plan.inputs[0].buffer}


def test_a_second_attempt_prepacks_the_constants_of_the_first_again():
    plan = lowered(lambda x: tw.matmul(x, np.ones((32, 32), np.float32), out=x), f32(4, 32))
    [(captured, packed)], (prepack, product, _) = plan.constants.values(), plan.kernels
    assert (prepack.reads(), prepack.writes()) == ({captured.buffer}, {packed.buffer})
    assert packed.buffer in product.reads()

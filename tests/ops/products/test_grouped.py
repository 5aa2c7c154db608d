"""`matmul(group_ends=)`. The values are small and whole, so no tolerance is needed."""

import pickle

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_exact, assert_same, f32, integers, no_new_code, numpy_type, reference, refused, threads
from tests.support.layouts import against_fence

ENDS = np.int32([0, 1, 14, 14, 67, 70, 70])
each_split = pytest.mark.parametrize("split", ["rows", "k"])


def operands(split, ends=ENDS, other=37, columns=50):
    if split == "rows":
        return integers(ends[-1], other), integers(len(ends), other, columns)
    return integers(other, ends[-1]), integers(ends[-1], columns)


def grouped(src, weights, ends, *bias, **keywords):
    return tw.matmul(src, weights, *bias, group_ends=ends, **keywords)


def test_against_one_product_for_each_group():
    ends, bias = np.array([2, 2, 5]), integers(3, 50)
    src, weights = operands("rows", ends)
    expected = np.concatenate([src[:2] @ weights[0] + bias[0], src[2:] @ weights[2] + bias[2]])
    assert_same(grouped(src, weights, ends, bias), expected)
    src, weights = operands("k", ends)
    expected = np.stack([src[:, :2] @ weights[:2], np.zeros((37, 50), np.float32), src[:, 2:] @ weights[2:]])
    assert_same(grouped(src, weights, ends, bias), expected + bias[:, None])


@pytest.mark.usefixtures("isa")
@each_split
@pytest.mark.parametrize("pair", [("f32", "f32"), ("bf16", "bf16"), ("s8", "s8"), ("f16", "f8_e4m3")], ids="x".join)
def test_types_with_bias_and_post_ops(split, pair):
    src, weights = (array.astype(numpy_type(name)) for array, name in zip(operands(split), pair))

    def layer(src, weights, ends):
        post = ["relu", tw.post.binary(integers(len(src), 1), "mul")]
        return grouped(src, weights, ends, integers(len(ENDS), 50), post=post, dtype="f32")

    assert_exact(layer, src, weights, ENDS)
    assert_same(tw.compile(lambda src: layer(src, weights, ENDS), src)(src), layer(src, weights, ENDS))


@pytest.mark.usefixtures("isa")
@each_split
@pytest.mark.parametrize(("src_type", "name", "size"), [("f32", "u4", 32), ("u8", "s4", 16), ("u8", "s8", -1)])
def test_quantized_operands(split, src_type, name, size):
    src, weights = operands(split, other=70)
    if src_type == "u8":
        src = tw.Quantized(np.uint8(src + 4), 2 ** integers(len(src), 1).clip(-1, 1), 3)
    group = (1, size, 1)[-weights.ndim :]
    counts = (*weights.shape[:-2], 1 if size == -1 else -(-70 // size), 50)
    zero_point = abs(integers(*counts, seed=1)).astype(numpy_type(name))
    weights = tw.quantize(weights, name, scale=2 ** integers(*counts).clip(-1, 1), zero_point=zero_point, group=group)
    assert_exact(grouped, src, weights, ENDS)
    program = tw.compile(lambda src, ends: grouped(src, weights, ends), src, ENDS)
    assert_same(program(src, ENDS), grouped(src, weights, ENDS))


@pytest.mark.usefixtures("isa")
@each_split
def test_one_program_serves_any_groups_on_any_threads_after_pickling(split):
    shapes = [("n", 37), ("groups", 37, 50)] if split == "rows" else [(37, "n"), ("n", 50)]
    program = tw.compile(grouped, *(f32(*shape) for shape in shapes), tw.Desc(("groups",), "s64"))
    program = pickle.loads(pickle.dumps(program))
    for count, ends in (1, [0]), (1, [1]), (2, [0, 0, 9]), (3, [700, 701, 3000]), (2, range(1, 40)):
        arrays = *operands(split, ends), np.int64(ends)
        with no_new_code(), threads(count):
            result = program(*arrays)
        assert_same(result, reference(grouped, *arrays))


@pytest.mark.usefixtures("isa")
@each_split
@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("name", ["f32", "bf16", "s8"])
def test_groups_stay_inside_their_operands(split, side, name):
    for ends, other, columns in (ENDS, 37, 50), (np.int32([3]), 1, 1), (np.int32([1, 1]), 5, 17):
        arrays = [array.astype(numpy_type(name)) for array in operands(split, ends, other, columns)]
        arrays = [against_fence(array, side) for array in (*arrays, ends, integers(len(ends), columns))]
        expected = reference(grouped, *arrays)
        assert_same(grouped(*arrays, out=against_fence(np.ones_like(expected), side)), expected)


@each_split
def test_dropout_and_a_sum_into_a_transposed_out(split):
    def layer(src, weights, out):
        return grouped(src, weights, ENDS, dropout=tw.Dropout(0.5, 1), post=[tw.post.sum()], out=out)

    src, weights = operands(split)
    out = np.asfortranarray(integers(*grouped(src, weights, ENDS).shape))
    expected = reference(layer, src, weights, out.copy())
    assert_same(layer(src, weights, out), expected)


@each_split
@pytest.mark.parametrize("engine", ["cpu", "reference"])
@pytest.mark.parametrize("ends", [[3, 2, 5], [-1, 2, 5], [1, 2, 4], [1, 2, 6], [1, 1 << 40, 5]], ids=str)
def test_wrong_ends_are_refused_before_anything_is_written(split, engine, ends):
    arrays = *operands(split, [1, 2, 5]), np.array(ends)
    program = tw.compile(grouped, *arrays, engine=engine)
    out = np.ones(program.outputs[0].shape, np.float32)
    with refused("matmul: group_ends: expected ends that never fall"):
        program(*arrays, out=out)
    assert (out == 1).all()


@pytest.mark.parametrize(
    ("argument", "change"),
    [
        ("group_ends", {"group_ends": np.float32(ENDS)}),
        ("group_ends", {"group_ends": ENDS.tolist()}),
        ("group_ends", {"group_ends": ENDS[:0]}),
        ("src", {"src": integers(1, 70, 37)}),
        ("weights", {"weights": integers(6, 37, 50)}),
        ("weights", {"weights": integers(37)}),
        ("bias", {"bias": integers(70, 50)}),
    ],
)
def test_a_wrong_argument(argument, change):
    with refused(f"matmul: {argument}: expected"):
        tw.matmul(**dict(zip(["src", "weights"], operands("rows"))) | {"group_ends": ENDS} | change)

"""Symbolic sizes give what fixed ones give, which is what ONNX Runtime gives."""

import contextlib
import itertools

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx.models import case, model, node, session, side_by_side
from tests.support import integers

pytestmark = pytest.mark.further
MAX = 2**63 - 1
STEPS = [1, 2, -1, -2, MAX, -MAX - 1]
# ONNX Runtime takes an end of MAX for the start of the axis when it steps back, which the specification does not.
SLICES = [
    each
    for each in itertools.product([0, 1, 3, -1, -4, MAX, -MAX], [0, 2, -2, 5, MAX, -MAX], STEPS)
    if each[1] != MAX or each[2] > 0
]


def sliced(start, stop, step):
    return case("Slice", "x", *np.array([[start], [stop], [0], [step]]))


def assert_equal(results, expected):
    assert [(x.shape, x.tolist()) for x in results] == [(x.shape, x.tolist()) for x in expected]


def agreements(built, all_feeds):
    """How often the program for any size answered. Otherwise `run` compiles one with fixed sizes."""
    program, theirs, count = tw.onnx.load(built).program, session(built), 0
    for feeds in all_feeds if program else ():
        with contextlib.suppress(tw.InvalidArgument):
            assert_equal([*map(np.asarray, program(*feeds.values()))], theirs.run(None, feeds))
            count += 1
    return count


@pytest.mark.parametrize("length", [0, 1, 3])
def test_slices_of_a_fixed_length(length):
    feeds = {"x": np.arange(length, dtype="f4")}
    built = side_by_side([sliced(*each) for each in SLICES], feeds)
    assert_equal(tw.onnx.load(built).run(None, feeds), session(built).run(None, feeds))


def test_slices_of_a_symbolic_length():
    all_feeds = [{"x": np.arange(length, dtype="f4")} for length in range(7)]
    counts = [agreements(side_by_side([sliced(*each)], {"x": ("f4", ["n"])}), all_feeds) for each in SLICES]
    assert sum(counts) > 2 * len(counts)


@pytest.mark.parametrize(("bounds", "expected"), [((-4, -MAX, -1), [1]), ((0, MAX, MAX), [1]), ((-1, -MAX, -MAX), [3])])
def test_a_start_that_is_clamped_and_an_endless_step(bounds, expected):
    ours = tw.onnx.load(side_by_side([sliced(*bounds)], {"x": ("f4", ["n"])}))
    assert ours.run(None, {"x": np.float32([1, 2, 3])})[0].tolist() == expected


@pytest.mark.parametrize(
    "steps",
    [
        [("Slice", "x,m,end,zero,back", "y")],
        [("Concat", "m,back", "shape", {"axis": 0}), ("Reshape", "x,shape", "y")],
        [("Mul", "m,huge", "product"), ("Div", "product,three", "y")],
        [("Mul", "m,large", "product"), ("Cast", "product", "small", {"to": 6}), ("Cast", "small", "y", {"to": 7})],
    ],
    ids=["a start beyond the end", "a size of 0 that copies", "an int64 that wraps", "an int32 that wraps"],
)
def test_sizes_that_mean_something_else_at_the_edges(steps):
    nodes = [node("Shape", "z", "m"), *(node(*step[:3], **dict(*step[3:])) for step in steps)]
    constants = {"end": [-MAX], "zero": [0], "back": [-1], "three": [3], "huge": [2**62], "large": [2**30]}
    built = model(nodes, {"x": ("f4", ["n"]), "z": ("f4", ["m"])}, constants)
    ours, theirs = tw.onnx.load(built), session(built)
    for feeds in ({"x": integers(3), "z": integers(length)} for length in (0, 1, 3)):
        assert_equal(ours.run(None, feeds), theirs.run(None, feeds))


def test_one_pixel_of_pytorchs_resizing():
    resize = node("Resize", "x,,,shape", mode="linear", coordinate_transformation_mode="pytorch_half_pixel")
    built = model([node("Shape", "z", "shape"), resize], {"x": ("f4", [1, 1, 3]), "z": ("f4", [1, 1, "n"])})
    feeds = {"x": np.float32([[[1, 2, 3]]]), "z": integers(1, 1, 1)}
    assert tw.onnx.load(built).run(None, feeds)[0].item() == 1


@pytest.mark.parametrize(
    ("opset", "mask", "declared", "expected"),
    [(24, [0.0], 1, 2), (24, [True, True], 2, 3), (24, [0.0], "m", 2), (23, [0.0], 1, 5)],
)
def test_a_short_attention_mask_hides_the_other_keys(opset, mask, declared, expected):
    """Opset 23 broadcasts it."""
    mask, keys = np.array([mask], "f4" if mask == [0.0] else bool), ("f4", [1, 1, "n", 1])
    inputs = {"q": ("f4", [1] * 4), "k": keys, "v": keys, "mask": (mask.dtype, [1, declared])}
    value = np.float32([2, 4, 9]).reshape(1, 1, 3, 1)
    ours = tw.onnx.load(model([node("Attention", "q,k,v,mask")], inputs, opset=opset))
    [result] = ours.run(None, {"q": 0 * value[:, :, :1], "k": 0 * value, "v": value, "mask": mask})
    assert result.item() == pytest.approx(expected)


def test_lengths_that_do_not_add_up_to_a_symbolic_size():
    ours = tw.onnx.load(model([node("Split", "x,lengths", "y,z")], {"x": ("f4", ["n"])}, {"lengths": [1, 1]}))
    with pytest.raises(tw.InvalidArgument, match="add up to 3"):
        ours.run(None, {"x": integers(3)})

"""Symbolic sizes give what fixed ones give, which is what ONNX Runtime gives."""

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


def assert_agrees(built, all_feeds):
    program, theirs = tw.onnx.load(built).program, session(built)
    for feeds in all_feeds:
        assert_equal([*map(np.asarray, program(*feeds.values()))], theirs.run(None, feeds))


@pytest.mark.parametrize("length", [0, 1, 3])
def test_slices_of_a_fixed_length(length):
    feeds = {"x": np.arange(length, dtype="f4")}
    built = side_by_side([sliced(*each) for each in SLICES], feeds)
    assert_equal(tw.onnx.load(built).run(None, feeds), session(built).run(None, feeds))


def test_slices_of_a_symbolic_length():
    all_feeds = [{"x": np.arange(length, dtype="f4")} for length in range(7)]
    assert_agrees(side_by_side([sliced(*each) for each in SLICES], {"x": ("f4", ["n"])}), all_feeds)


@pytest.mark.parametrize("step", [1, -2, "step"])
@pytest.mark.parametrize("are_sizes", [False, True])
def test_slice_bounds_that_come_at_run_time(step, are_sizes):
    inputs = {"x": ("f4", ["n"]), "a": ("f4", ["a"]), "b": ("f4", ["b"])}
    inputs |= dict.fromkeys(("start", "stop", "step"), ("i8", [1]))
    nodes = [node("Shape", name, f"{name}'s") for name in "ab"] + [node("Sub", f"{n}'s,four", f"at {n}") for n in "ab"]
    bounds = "at a,at b" if are_sizes else "start,stop"
    nodes.append(node("Slice", f"x,{bounds},zero,{'step' if step == 'step' else 'stride'}"))
    built = model(nodes, inputs, {"four": [4], "zero": [0], "stride": [1 if step == "step" else step]})
    values = itertools.product([0, 1, 3], range(9), range(9), [1, 2, -1] if step == "step" else [1])
    arrays = ((integers(n), integers(a), integers(b), *np.array([[a - 4], [b - 4], [s]])) for n, a, b, s in values)
    assert_agrees(built, (dict(zip(inputs, each)) for each in arrays))


def arithmetic(*steps):
    """From the float sizes `a` and `b`, and constants in their places."""
    nodes = [each for n in "ab" for each in (node("Shape", n * 2, f"{n}'s"), node("Cast", f"{n}'s", n, to=1))]
    constants = {}
    for kind, *operands in steps:
        constants |= {repr(x): np.float32([x]) for x in operands if not isinstance(x, str)}
        names = [f"t{len(nodes) - 1}" if x == "_" else x if isinstance(x, str) else repr(x) for x in operands]
        nodes.append(node(kind, ",".join(names), f"t{len(nodes)}"))
    nodes += [node("Cast", f"t{len(nodes) - 1}", "size", to=7), node("Abs", "size", "n"), node("ConstantOfShape", "n")]
    return model(nodes, {"aa": ("f4", ["a"]), "bb": ("f4", ["b"])}, constants, "y,size")


@pytest.mark.parametrize(
    ("steps", "is_symbolic"),
    [
        ([("Mul", "a", 0.5), ("Floor", "_")], True),
        ([("Div", "a", 3.0), ("Ceil", "_")], True),
        ([("Sub", "a", 4.5), ("Div", "_", 3.0)], True),
        ([("Div", "a", "b"), ("Ceil", "_"), ("Mul", "_", "b")], True),
        ([("Mul", "a", 0.7)], False),
        ([("Div", "a", 7.0), ("Mul", "_", 7.0)], False),
        ([("Sqrt", "a")], False),
    ],
)
def test_sizes_that_pass_through_floats(steps, is_symbolic):
    built = arithmetic(*steps)
    assert_agrees(built, ({"aa": integers(a), "bb": integers(b)} for a in range(70) for b in (1, 3)))
    assert ("#" not in repr(tw.onnx.load(built).program.outputs)) == is_symbolic


@pytest.mark.parametrize("kind", ["Div", "Mod", "Less", "Equal", "GreaterOrEqual", "Min"])
def test_sizes_that_go_negative(kind):
    nodes = [node("Shape", "x", "n"), node("Sub", "n,five", "m"), node(kind, "m,three"), node(kind, "m,minus", "z")]
    built = model(nodes, {"x": ("f4", ["n"])}, {"five": [5], "three": [3], "minus": [-2]}, "y,z")
    assert_agrees(built, ({"x": integers(n)} for n in range(12)))


@pytest.mark.parametrize(
    ("each", "all_values"),
    [
        (case("Reshape", "x", "v"), [[3, 8], [-1, 2], [0, -1], [24, 1]]),
        (case("Expand", "x", "v"), [[2, 1, 1], [1, 4, 6], [50, 1, 6], [0, 1, 1]]),
        (case("ConstantOfShape", "v"), [[1, 1, 3000], [3000, 1, 1], [1, 3000, 1], [0, 2, 2]]),
        (case("Tile", "x", "v"), [[1, 1], [3, 2], [0, 1]]),
        (case("Pad", "x", "v"), [[1, 0, 2, 3], [-1, 2, 0, -2]]),
        (case("Pad", "x", "v", mode="reflect"), [[1, 0, 2, 3], [0, 2, 0, 0]]),
        (case("Split", "x", "v", outputs=2), [[1, 3], [4, 0]]),
        (case("Trilu", "x", "v"), [1, -2]),
        (case("Range", np.array(2), "v", np.array(3)), [0, 9, 5000]),
        (case("Range", np.array(20), np.array(1), "v"), [-3, 2]),
        (case("Range", np.float32(0.5), "v", np.float32(0.25)), np.float32([0, 1.1, 9])),
    ],
    ids=lambda each: getattr(each, "kind", ""),
)
def test_sizes_that_are_fed(each, all_values):
    values = np.array(all_values)
    built = side_by_side([each], {"x": ("f4", ["n", 6]), "v": values[0, ...]})
    assert_agrees(built, ({"x": integers(4, 6), "v": values[n, ...]} for n in range(len(values))))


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
    assert_agrees(built, ({"x": integers(3), "z": integers(length)} for length in (0, 1, 3)))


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
    with pytest.raises(tw.InvalidArgument, match=r"x \(3,\).*Split.*the sum of the lengths"):
        ours.run(None, {"x": integers(3)})

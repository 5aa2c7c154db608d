"""The forms of ONNX's operators that its node tests leave out, against ONNX Runtime."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx.models import assert_like_the_runtime, case, model, node, side_by_side
from tests.support import integers

pytestmark = pytest.mark.further


@pytest.mark.parametrize(("extent", "scale"), [(10, 0.7), (10, 1.3), (9, 1 / 3), (10, 1 / 3), (6, 0.6)])
@pytest.mark.parametrize("placing", ["asymmetric", "half_pixel"])
def test_resize_by_a_scale_that_f32_does_not_hold(extent, scale, placing):
    resize = node("Resize", "x,,scales", nearest_mode="floor", coordinate_transformation_mode=placing)
    feeds = {"x": np.arange(extent, dtype="f4")}
    assert_like_the_runtime(model([resize], feeds, {"scales": np.float32([scale])}), feeds)


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes"),
    [
        ("Div", "gap,three", {}),
        ("Mod", "gap,three", {"fmod": 1}),
        ("Equal", "gap,back", {}),
        ("Slice", "x,three,gap,zero,back", {}),
    ],
)
def test_a_difference_of_sizes_may_be_negative(kind, inputs, attributes):
    nodes = [node("Shape", "x", "n"), node("Sub", "n,ten", "gap"), node(kind, inputs, **attributes)]
    built = model(nodes, {"x": ("f4", ["n"])}, {"ten": [10], "three": [3], "zero": [0], "back": [-1]})
    assert assert_like_the_runtime(built, {"x": integers(11)}, {"x": integers(9)}).program


def test_a_slice_from_minus_a_size_of_zero():
    nodes = [node("Shape", "z", "n"), node("Neg", "n", "start"), node("Slice", "x,start,end")]
    built = model(nodes, {"x": integers(5), "z": ("f4", ["n"])}, {"end": [5]})
    assert_like_the_runtime(built, *({"x": integers(5), "z": integers(n)} for n in (2, 0)))


@pytest.mark.parametrize(("dtype", "largest"), [("f4", 1), ("i8", 0)])
def test_the_top_of_a_long_axis_keeps_ties_in_order(dtype, largest):
    x = integers(700, 3).astype(dtype)
    x[:, 0] = -np.inf if largest else np.iinfo(dtype).max
    built = model([node("TopK", "x,k", "y,places", axis=0, largest=largest)], {"x": x}, {"k": [30]}, "y,places")
    assert (
        tw.onnx.load(built).run(["places"], {"x": x})[0] == np.argsort(-x if largest else x, 0, "stable")[:30]
    ).all()


def test_einsum_broadcasts_what_it_sums_over():
    feeds = {"a": integers(2, 1), "b": integers(3, 2)}
    assert_like_the_runtime(model([node("Einsum", "a,b", equation="ij,jk")], feeds), feeds)


def test_a_sequence_of_no_steps():
    feeds = {"x": integers(3, 2, 2) / 8, "lengths": np.int32([0, 2]), "first": integers(1, 2, 2) / 8}
    gru = node("GRU", "x,w,w,,lengths,first", "y,last", hidden_size=2)
    assert_like_the_runtime(model([gru], feeds, {"w": integers(1, 6, 2) / 8}, "y,last"), feeds)


def test_one_program_takes_sequences_of_any_lengths():
    rng, both = np.random.default_rng(0), {"direction": "bidirectional", "hidden_size": 3}

    def random(*shape):
        return rng.standard_normal(shape, "f4") / 2

    def layer(kind, gates, *further, **attributes):
        weights = random(2, 3 * gates, 2), random(2, 3 * gates, 3), random(2, 6 * gates)
        return case(kind, "x", *weights, *further, outputs=2 + (kind == "LSTM"), **both, **attributes)

    names = ["HardSigmoid", "ScaledTanh", "Softsign", "Sigmoid", "LeakyRelu", "Affine"]
    unusual = {"activation_alpha": [0.3, 0.9, 0.1, 0.7], "activation_beta": [0.4, 1.2, 0.1]}
    cases = [
        layer("LSTM", 4, "lengths", "h", "h", random(2, 9), clip=0.6),
        layer("LSTM", 4, activations=names, input_forget=1, **unusual),
        layer("GRU", 3, "lengths", "h", linear_before_reset=1),
        layer("GRU", 3, activations=["Sigmoid", "Elu", "Sigmoid", "Softplus"], activation_alpha=[0.5], clip=0.8),
        layer("RNN", 1, "lengths", activations=["ThresholdedRelu", "Relu"], activation_alpha=[0.2]),
    ]
    declared = {"x": ("f4", ["t", "n", 2]), "lengths": ("i4", ["n"]), "h": ("f4", [2, "n", 3])}
    feeds = [{"x": random(5, len(n), 2), "lengths": np.int32(n), "h": random(2, len(n), 3)} for n in ([4, 0, 1], [5])]
    program = assert_like_the_runtime(side_by_side(cases, declared), *feeds).program
    with pytest.raises(tw.InvalidArgument, match="sequence_lens"):
        program(random(4, 1, 2), np.int32([5]), random(2, 1, 3))


def test_one_program_resizes_and_samples_any_size():
    def resize(mode, placing, *scales, **attributes):
        settings = {"mode": mode, "coordinate_transformation_mode": placing, **attributes}
        return case("Resize", "x", None, np.float32([1, 1, *scales]), **settings)

    cases = [
        resize("linear", "pytorch_half_pixel", 0.5, 2),
        resize("linear", "asymmetric", 0.7, 1.5),
        resize("linear", "half_pixel", 1, 1 / 3, antialias=1),
        resize("cubic", "half_pixel_symmetric", 1.5, 0.75, exclude_outside=1),
        resize("nearest", "half_pixel", 0.7, 3, nearest_mode="ceil"),
        case(
            "Resize", "x", None, None, [1, 2, 1, 5], mode="linear", coordinate_transformation_mode="pytorch_half_pixel"
        ),
        case("GridSample", "x", "grid", mode="cubic"),
        case("GridSample", "x", "grid", padding_mode="reflection", align_corners=1),
    ]
    grid = np.random.default_rng(0).uniform(-1.5, 1.5, (1, 3, 4, 2)).astype("f4")
    built = side_by_side(cases, {"x": ("f4", [1, 2, "h", "w"]), "grid": ("f4", [1, "rows", "columns", 2])})
    assert assert_like_the_runtime(built, *({"x": integers(1, 2, *n), "grid": grid} for n in ((10, 9), (3, 7)))).program


def test_one_program_takes_sizes_and_scales_from_its_feeds():
    cases = [
        case("Resize", "x", None, "scales", mode="linear", antialias=1, axes=[2, 3]),
        case("Resize", "x", None, None, "sizes", axes=[2, 3]),
        case("TopK", "x", "k", outputs=2),
        case("OneHot", [0, -1], "depth", np.float32([1, 2])),
        case("InstanceNormalization", "x", "scales", "scales"),
    ]
    x = np.random.default_rng(0).standard_normal((1, 2, 6, 10), "f4")
    feeds = [
        {
            "x": x,
            "scales": np.float32(scales),
            "sizes": np.array(sizes),
            "k": np.array([k]),
            "depth": np.float32([k + 1]),
        }
        for scales, sizes, k in (([0.5, 0.7], [3, 13], 2), ([1, 2.5], [6, 1], 7))
    ]
    declared = feeds[0] | {"x": ("f4", ["n", "c", "h", "w"])}
    assert assert_like_the_runtime(side_by_side(cases, declared), *feeds).program


def test_an_axis_that_a_scale_divides_is_resampled():
    nodes = [node("Resize", "x,,up", "long"), node("Resize", "long,,down", mode="linear")]
    scales = {"up": np.float32([1, 1, 300]), "down": np.float32([1, 1, 1 / 300])}
    program = assert_like_the_runtime(
        model(nodes, {"x": ("f4", [1, 2, "n"])}, scales), {"x": integers(1, 2, 7)}
    ).program
    assert program.outputs[0].shape == (1, 2, "n") and "gather" not in program.explain()


def test_a_loop_of_no_iterations():
    steps = [node("Identity", "go", "on"), node("Neg", "v", "next"), node("Abs", "v", "left")]
    body = model(steps, {"turn": ("i8", []), "go": (bool, []), "v": ("f4", [2])}, outputs="on,next,left").graph
    feeds = {"x": integers(2)}
    built = model([node("Loop", "count,yes,x", "y,z", body=body)], feeds, {"count": 0, "yes": True}, "y,z")
    assert_like_the_runtime(built, feeds)


def test_a_scan_along_any_axis_and_backwards():
    steps = [node("Add", "v,a", "next"), node("Mul", "next,b", "left")]
    body = model(steps, dict.fromkeys("vab", ("f4", [2])), outputs="next,left").graph
    ways = {"input_axes": [0, -1], "input_directions": [1, 0], "output_axes": [1], "output_directions": [1]}
    scan = node("Scan", "s,p,q", "y,z", body=body, num_scan_inputs=2, **{f"scan_{name}": ways[name] for name in ways})
    feeds = {"s": integers(2), "p": integers(3, 2), "q": integers(2, 3)}
    assert_like_the_runtime(model([scan], feeds, outputs="y,z"), feeds)


def test_lp_pool_with_ceil_mode():
    pool = node("LpPool", "x", p=3, kernel_shape=[3, 2], strides=[2, 3], pads=[0, 0, 0, 1], ceil_mode=1)
    assert_like_the_runtime(model([pool], {"x": ("f4", [1, 2, "h", "w"])}), {"x": integers(1, 2, 6, 7)})


@pytest.mark.parametrize(("mode", "ratio"), [("avg", 0), ("max", 0), ("avg", 2)])
def test_roi_align_of_boxes_that_are_empty_or_reach_outside(mode, ratio):
    boxes = np.float32([[0, 0, 13, 11], [-7, 2, 30, 5], [3, 3, 3, 3], [1, 2, 4, 4.5]])
    feeds = {"x": integers(2, 3, 6, 7), "boxes": boxes, "images": np.array([1, 0, 0, 1])}
    settings = {"mode": mode, "sampling_ratio": ratio, "output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    declared = {"x": ("f4", ["n", 3, "h", "w"]), "boxes": ("f4", ["k", 4]), "images": ("i8", ["k"])}
    ours = assert_like_the_runtime(model([node("RoiAlign", "x,boxes,images", **settings)], declared), feeds)
    assert ours.program


@pytest.mark.parametrize("length", [5, 16])
def test_fourier_transforms_cut_or_pad_as_numpys_do(length):
    nodes = [node("DFT", "x,n,axis", "y"), node("DFT", "x,n,axis", "z", inverse=1, onesided=1)]
    built, x = model(nodes, {"x": ("f4", ["n", 3, 2])}, {"n": length, "axis": 0}, "y,z"), integers(7, 3, 2)
    spectrum, signal = tw.onnx.load(built).run(None, {"x": x})
    np.testing.assert_allclose(spectrum @ [1, 1j], np.fft.fft(x @ [1, 1j], length, 0), rtol=1e-6, atol=1e-12)
    np.testing.assert_allclose(signal[..., 0], np.fft.irfft(x @ [1, 1j], length, 0), rtol=1e-6, atol=1e-12)


def test_one_program_takes_the_spectrogram_of_any_signal():
    built = model([node("STFT", "x,step,window")], {"x": ("f4", ["n", "t", 1])}, {"step": 3, "window": integers(10)})
    assert assert_like_the_runtime(built, {"x": integers(2, 50, 1)}, {"x": integers(1, 10, 1)}).program


def test_erasing_from_a_sequence():
    nodes = [node("SplitToSequence", "x", "all"), node("SequenceErase", "all,one", "fewer")]
    nodes += [node("SequenceErase", "fewer", "rest"), node("ConcatFromSequence", "rest", axis=0)]
    feeds = {"x": integers(4, 3)}
    assert_like_the_runtime(model(nodes, feeds, {"one": 1}), feeds)


def test_attention_never_reads_the_padding_of_a_cache():
    value = np.float32([2, 4, np.nan]).reshape(1, 1, 3, 1)
    feeds = {"q": np.zeros((1, 1, 2, 1), "f4"), "k": 0 * value, "v": value, "lengths": np.array([2])}
    built = model([node("Attention", "q,k,v,,,,lengths", is_causal=1)], feeds, opset=24)
    np.testing.assert_allclose(tw.onnx.load(built).run(None, feeds)[0].ravel(), [2, 3], rtol=1e-6)

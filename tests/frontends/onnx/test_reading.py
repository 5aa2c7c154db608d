"""The ONNX front end reads all of a node, or refuses it."""

import importlib

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx.models import MS, assert_like_the_runtime, model, node
from tests.support import assert_same, integers, required

pytestmark = pytest.mark.further
X, IMAGE = integers(2, 4), integers(1, 1, 3, 3)
CONSTANTS = {"c": X, "w": IMAGE, "sizes": [1, 1, 6, 6], "scales": np.float32([1, 1, 2, 2]), "yes": True, "zero": [0]}
CONSTANTS["grid"] = IMAGE[..., :2]


def refused(message, nodes, outputs="y", **keywords):
    with pytest.raises(tw.Error, match=message):
        tw.onnx.load(model(nodes, {"x": X, "image": IMAGE}, CONSTANTS, outputs, **keywords))


def function(nodes, attributes=()):
    return required("onnx").helper.make_function("local", "F", ["a"], ["b"], nodes, [], attributes)


def test_no_standard_operator_takes_an_attribute_that_it_does_not_have():
    onnx = required("onnx")
    for kind in filter(onnx.defs.has, importlib.import_module("tilewright.onnx.operators").OPERATORS):
        for name in {"alpha", "axis", "activation", "block_size"} - {*onnx.defs.get_schema(kind).attributes}:
            opset = onnx.defs.onnx_opset_version()
            refused(rf"node 'y' \({kind}\).* attribute {name}", [node(kind, "x", **{name: 1})], opset=opset)


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes", "message"),
    [
        ("Relu", "x", {"alpha": 0.5}, r"node 'y' \(Relu\): in opset 21 it has no attribute alpha"),
        ("Relu", "c", {"alpha": 0.5}, "attribute alpha"),
        ("Add", "zero,zero", {"axis": 0}, "attribute axis"),
        ("ReduceSum", "x", {"axes": [0]}, "attribute axes"),
        ("Relu", "x,x", {}, "input 1"),
        ("Conv", "image,w,,image", {}, "input 3"),
        (f"{MS}.Gelu", "x,x", {}, r"node 'y' \(com.microsoft.Gelu\): input 1 is not supported"),
        ("SimplifiedLayerNormalization", "x,c", {"eps": 1.0}, "attribute eps is not supported"),
        ("Conv", "image,w", {"kernel_shape": [2, 2]}, "kernel_shape: expected 3, got 2"),
        ("Conv", "image,w", {"auto_pad": "VALID", "pads": [1] * 4}, "pads: expected none"),
        ("Split", "x", {"num_outputs": 2}, "num_outputs: expected 1"),
        ("Resize", "image,,scales,sizes", {}, "scales or sizes"),
        ("Resize", "image,,scales", {"nearest_mode": "round"}, "nearest_mode='round'"),
        ("GridSample", "image,grid", {"padding_mode": "wrap"}, "padding_mode='wrap'"),
        ("Mod", "zero,zero", {"fmod": 2}, "fmod=2"),
        (f"{MS}.FusedConv", "image,w", {"activation": "LeakyRelu"}, "parameters: expected 1"),
    ],
)
def test_what_is_not_understood(kind, inputs, attributes, message):
    refused(message, [node(kind, inputs, **attributes)])


def test_outputs_that_are_not_computed():
    refused("output 1", [node("Relu", "x", "y,z")])
    refused("output 1 is not supported", [node(f"{MS}.Gelu", "x", "y,z")], "z")


@pytest.mark.parametrize("kind", ["Relu", f"{MS}.Gelu"])
def test_inside_branches_and_functions(kind):
    branch = model([node(kind, "x", "b", alpha=0.5)], {}, outputs="b").graph
    refused("node 'b'.* attribute alpha", [node("If", "yes", then_branch=branch, else_branch=branch)])
    refused(
        "node 'b'.* attribute alpha", [node("local.F", "x")], functions=[function([node(kind, "a", "b", alpha=0.5)])]
    )


def test_a_function_takes_what_it_declares():
    functions = [function([node("Neg", "a", "b")], ["unused"])]
    refused("attribute other is not supported", [node("local.F", "x", other=1)], functions=functions)
    refused("at most 1 inputs", [node("local.F", "x,x")], functions=functions)
    ours = tw.onnx.load(model([node("local.F", "x", unused=1)], {"x": X}, functions=functions))
    assert (ours.run(None, {"x": X})[0] == -X).all()


def test_attributes_that_cannot_change_a_result():
    nodes = [
        node("Resize", "x,,scales", "a", cubic_coeff_a=-0.5, exclude_outside=0, extrapolation_value=3.0),
        node("MaxPool", "a", "b", kernel_shape=[2, 2], storage_order=1),
        node("Dropout", "b,ratio", "c", seed=3),
        node("Cast", "c", "d", to=11),
        node("Reshape", "d,flat", "e", allowzero=1),
        node("TopK", "e,one", "y,z", sorted=0, __note="a tool's"),
    ]
    constants = {"scales": CONSTANTS["scales"], "ratio": np.float32(0.3), "flat": [-1], "one": [1]}
    assert_like_the_runtime(model(nodes, {"x": IMAGE}, constants), {"x": IMAGE})


def test_the_first_opsets():
    nodes = [node("Clip", "x", "a", min=3.0, max=2.0, consumed_inputs=[0]), node("Dropout", "a", is_test=1)]
    assert (tw.onnx.load(model(nodes, {"x": X}, opset=1)).run(None, {"x": X})[0] == 2).all()


def test_opsets_that_there_are_not():
    assert (tw.onnx.load(model([node("Abs", "x")], {"x": X}, opset=2**39)).run(None, {"x": X})[0] == abs(X)).all()
    with pytest.raises(tw.InvalidArgument, match="there is no opset -1"):
        tw.onnx.load(model([node("Abs", "x")], {"x": X}, opset=-1))


def test_a_feed_that_decides_a_shape_is_not_kept():
    nodes = [node("Reshape", "x,shape", "r"), node("Add", "r,shape")]
    loaded = tw.onnx.load(model(nodes, {"x": np.int64(X), "shape": np.int64([4, 2])}))
    shape = tw.Memory(tw.Desc((16,), "u8")).buffer.view(np.int64)  # aligned, as a program's own constants are
    shape[:] = 4, 2
    [first] = loaded.run(None, {"x": np.int64(X), "shape": shape})
    shape[:] = 0
    assert_same(loaded.run(None, {"x": np.int64(X), "shape": np.int64([4, 2])})[0], first)

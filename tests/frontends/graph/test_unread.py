"""The Graph API reads all of an op, or refuses it."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.graph.cases import CASES, assert_close
from tests.support import assert_same, integers
from tilewright.graph import Graph, LogicalTensor, Op, load
from tilewright.graph.attributes import Attribute
from tilewright.graph.kinds import KINDS
from tilewright.graph.kinds.kind import Kind

X = integers(2, 4, 4, 4)


def graph(kind, *arrays, result=None, engine="reference", **attributes):
    inputs = [LogicalTensor(id, array.dtype, array.shape) for id, array in enumerate(arrays)]
    return Graph([Op(kind, inputs, [LogicalTensor(9, "f32", result)], **attributes)], engine=engine)


def run(kind, *arrays, **settings):
    return graph(kind, *arrays, **settings).compile()(*arrays)


@pytest.mark.parametrize("through_json", [False, True])
def test_a_kind_cannot_forget_an_attribute_or_an_input(through_json, monkeypatch, tmp_path):
    def compiled(*arrays, **attributes):
        (made := graph("Forgetful", *arrays, **attributes)).save(tmp_path / "graph.json")
        return (load(tmp_path / "graph.json") if through_json else made).compile()

    attributes = {"alpha": Attribute("f32", 0.0)}
    forgetful = Kind(lambda ctx, src, *_: tw.relu(src), (1, 2), (1, 1), attributes, lambda *_: None)
    monkeypatch.setitem(KINDS, "Forgetful", forgetful)
    assert_same(compiled(X)(X), np.maximum(X, 0))
    with pytest.raises(tw.InvalidArgument, match="alpha: expected no such attribute"):
        compiled(X, alpha=0.5)
    with pytest.raises(tw.InvalidArgument, match="inputs: expected no input 1"):
        compiled(X, X)


def test_attributes_that_contradict_the_op_are_refused():
    with pytest.raises(tw.InvalidArgument, match="alpha"):
        graph("ReLU", X, alpha=0.5)
    with pytest.raises(tw.InvalidArgument, match="group_shape: expected no such attribute"):
        run("DynamicDequantize", X.astype(np.int8), X[0, 0, 0], qtype="per_channel", group_shape=[1, 2, 2, 1])
    with pytest.raises(tw.InvalidArgument, match="diff_dst"):
        run("InterpolateBackward", X, integers(2, 8, 8, 4), mode="linear", scales=[3.0, 3.0])


def test_what_onednn_ignores_is_ignored():
    vector, q = X[0, 0, 0], X.astype(np.int8)
    assert_same(run("LayerNorm", X, vector, vector, use_affine=False), run("LayerNorm", X))
    assert_same(run("Interpolate", X, mode="nearest", sizes=[4, 4], scales=[2.0, 2.0]), X)
    assert_same(run("Dequantize", q, scales=[2.0], axis=0), 2 * X)
    assert_same(run("Dequantize", q[:1], scales=[2.0], axis=0, qtype="per_channel"), 2 * X[:1])


def with_shape_input(name):
    """A case's op with its shape as an input, and that input."""
    op, arrays, _ = CASES[name]
    [key] = {"dst_shape", "weights_shape", "src_shape", "sizes", "axes"} & op.attributes.keys()
    held, [expected] = np.int32(op.attributes[key]), CASES[name].run("reference")
    return op.kind, [*arrays, held], {**op.attributes, key: None, "result": expected.shape}, expected


@pytest.mark.parametrize(
    "kind",
    [
        *("ConvolutionBackwardData", "ConvolutionBackwardWeights", "ConvTransposeBackwardWeights", "AvgPoolBackward"),
        *("Interpolate", "InterpolateBackward", "ReduceL1"),
    ],
)
def test_an_input_that_holds_a_shape_is_checked_at_each_call(kind, tilewright, tmp_path):
    kind, arrays, settings, expected = with_shape_input(f"{kind}-0")
    made = graph(kind, *arrays, engine="cpu", **settings)
    program = made.compile()
    assert_close([np.asarray(program(*arrays))], [expected], kind)
    arrays[-1][-1] += 1
    with pytest.raises(tw.InvalidArgument, match="expected an input that holds"):
        program(*arrays)
    made.save(tmp_path / "graph.json")
    assert tilewright("run", str(tmp_path / "graph.json"))[0] == 0


def test_the_length_of_sizes_may_be_unknown():
    src, sizes = LogicalTensor(0, "f32", (None, 2, 1)), LogicalTensor(1, "s32", (None,))
    program = Graph([Op("Interpolate", [src, sizes], [LogicalTensor(2, "f32")], mode="nearest", sizes=[4])]).compile()
    assert_same(program(X[:1, 0, :2, :1], np.int32([4])), X[:1, 0, :2, :1].repeat(2, 1))

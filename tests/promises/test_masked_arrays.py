"""What lies under a mask is never taken for a value. Other subclasses of NumPy's array are read as arrays."""

import numpy as np
import pytest

import tilewright as tw
from tests.support import required
from tilewright.graph import Graph, LogicalTensor, Op

X = np.ones((2, 2), np.float32)


def graph(property):
    source, result = LogicalTensor(0, "f32", X.shape, property=property), LogicalTensor(1, "f32", X.shape)
    return Graph([Op("Abs", [source], [result])]).compile()


def warmed(program):
    program(X)
    return program


WAYS_IN = {
    "an operand": lambda x: tw.reduce(x, "max"),
    "out": lambda x: tw.relu(X, out=x),
    "a post-op": lambda x: tw.relu(X, post=[tw.post.binary(x, "mul")]),
    "an input": lambda x: warmed(tw.compile(tw.relu, X))(x),
    "a program's out": lambda x: warmed(tw.compile(tw.relu, X))(X, out=x),
    "a scalar input": lambda x: tw.compile(lambda a, b: a * b, X, 2.0)(X, x[0, 1, ...]),
    "a constant": lambda x: tw.compile(lambda a: x * a, X)(X),
    "values": lambda x: tw.reorder(tw.Quantized(x.astype(np.int8), 1.0), dtype="f32"),
    "a scale": lambda x: tw.reorder(tw.Quantized(X.astype(np.int8), x).T, dtype="f32"),
    "quantize": lambda x: tw.quantize(x, "s8").values > 0,
    "a Memory": lambda x: tw.Memory(tw.Desc(X.shape, "f32"), x),
    "assign": lambda x: tw.Memory(tw.Desc(X.shape, "f32")).assign(x) or 1,
    "sgemm": lambda x: tw.blas.sgemm("N", "N", 2, 2, 2, 1, x, 2, X, 2, 0, X.copy(), 2) or 1,
    "a gradient": lambda x: tw.vjp(tw.relu, X)[1](x)[0],
    "a graph's input": lambda x: warmed(graph("variable"))(x),
    "a graph's constant": lambda x: warmed(graph("constant"))(x),
}


@pytest.mark.parametrize("name", WAYS_IN)
def test_masked_elements_are_refused(name):
    assert (np.asarray(WAYS_IN[name](np.ma.array(X.copy(), mask=False))) == 1).all()
    with pytest.raises(tw.InvalidArgument, match="got a masked array"):
        WAYS_IN[name](np.ma.array(X.copy(), mask=[[0, 1], [0, 0]]))


def test_the_masked_constant_is_no_number():
    with pytest.raises(tw.InvalidArgument, match="got a masked array"):
        tw.binary(X, np.ma.masked, "add")
    with pytest.raises(tw.InvalidArgument, match="alpha"):
        tw.eltwise(X, "linear", np.ma.masked)


@pytest.mark.further
def test_a_masked_feed_is_refused():
    required("onnx")
    from tests.frontends.onnx import models as onnx_models

    model = tw.onnx.load(onnx_models.model([onnx_models.node("Relu", "x")], {"x": X}))
    with pytest.raises(tw.InvalidArgument, match=r"feed 'x': .* masked array"):
        model.run(None, {"x": np.ma.masked_equal(X, 1)})


def test_other_subclasses_are_arrays(tmp_path):
    mapped = np.memmap(tmp_path / "out", np.float32, "w+", shape=X.shape)
    assert tw.relu(X.view(np.recarray), out=mapped) is mapped
    assert (tw.binary(mapped, X.view(np.matrix), "add") == 2).all()

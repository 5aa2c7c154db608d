"""Sharing memory with torch: autograd learns of our writes, and storages stay as they were."""

import functools

import numpy as np
import pytest
import torch

import tilewright as tw
from tests.frontends.onnx import models as onnx_models
from tests.support import refused
from tilewright.graph import Graph, LogicalTensor, Op

pytestmark = pytest.mark.further
ONES, PLAIN, BLOCKED = torch.ones(4, 4), tw.Desc((4, 4), "f32"), tw.Desc((4, 4), "f32", "aB2b")


def graph(kind, property="variable", shape=(4, 4)):
    source, result = LogicalTensor(0, "f32", shape, property=property), LogicalTensor(1, "f32", shape)
    return Graph([Op(kind, [source], [result])]).compile()


def doubled(x):
    x += x


def updated(x):
    x += 1
    return x


def tracked(running):
    dst, mean, _ = tw.batch_norm(running, return_stats=True)
    running[0] += 0.1 * mean
    return dst


@functools.cache
def program(function):
    return tw.compile(function, PLAIN)


def two(x):
    return x + 1, x * 2


WRITES = {
    "out": lambda t: tw.relu(ONES, out=t),
    "out, from NumPy": lambda t: tw.relu(np.ones((4, 4), np.float32), out=t),
    "a view as out": lambda t: tw.relu(ONES[1], out=t[:, 2]),
    "in place": lambda t: tw.binary(t, 2, "mul", out=t),
    "a program's out": lambda t: program(tw.relu)(ONES, out=t),
    "an out of another layout": lambda t: program(tw.relu)(ONES, out=t.T),
    "one of several outs": lambda t: program(two)(ONES, out=(torch.empty(4, 4), t)),
    "a program's input": lambda t: program(doubled)(t),
    "an input that is handed back": lambda t: program(updated)(t),
    "profile": lambda t: program(doubled).profile(t),
    "the reference engine": lambda t: tw.compile(doubled, PLAIN, engine="reference")(t),
    "a Memory": lambda t: tw.reorder(ONES, out=tw.Memory(PLAIN, t)),
    "a blocked Memory, turned": lambda t: tw.reorder(ONES, out=tw.Memory(BLOCKED, t).transpose()),
    "assign": lambda t: tw.Memory(BLOCKED, t).assign(ONES),
    "sgemm": lambda t: tw.blas.sgemm("N", "N", 4, 4, 4, 1, ONES, 4, ONES, 4, 0, t, 4),
    "brgemm": lambda t: tw.ukernel.brgemm(ONES[None], ONES[None], t, out=t),
    "running statistics": lambda t: program(tracked)(t),
    "a graph's output": lambda t: graph("ReLU")(ONES, out=t),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_counted_or_refused_as_torch_would(name):
    write = WRITES[name]
    for _ in range(3):  # later calls take the quick way
        a, b = torch.ones(4, 4, requires_grad=True), torch.full((4, 4), 3.0)
        loss = (a * b).sum()
        write(b)
        assert (b != 3).any()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        assert b.resize_(999).numel() == 999
    with torch.inference_mode():
        write(uncounted := torch.full((4, 4), 3.0))
        uncounted.fill_(3)
    leaf = torch.full((4, 4), 3.0, requires_grad=True)
    for target, reason in (leaf, "requires grad"), (leaf * 1, "requires grad"), (uncounted, "inference tensor"):
        with pytest.raises(tw.InvalidArgument, match=reason):
            write(target)
        assert (target == 3).all()
    with torch.no_grad():
        write(leaf)
    assert leaf._version > 0
    assert ONES._version == 0


def test_a_mask_of_dropout_and_quantized_values_are_counted():
    mask, values = torch.zeros(4, 4, dtype=torch.uint8), torch.zeros(4, 4, dtype=torch.int8)
    for count in 1, 2:
        tw.softmax(ONES, dropout=tw.Dropout(0.5, 1, mask=mask))
        tw.relu(ONES, out=tw.Quantized(values, 0.5))
        assert (mask._version, values._version) == (count, count)


READS = {
    "an operation": tw.relu,
    "with a number": lambda x: tw.binary(x, 2, "add"),
    "bf16": lambda x: tw.reorder(x, dtype="bf16"),
    "with gaps": lambda x: tw.reorder(x, tw.Desc((4, 4), "f32", strides=(8, 1))),
    "empty": lambda x: tw.relu(x[:0]),
    "large": lambda x: tw.binary(x, torch.ones(1 << 16, 1, 1), "add"),
    "several results": lambda x: program(two)(x)[1],
    "another layout": lambda x: program(tw.relu)(x.T),
    "a constant": lambda x: tw.compile(lambda y: y + x, PLAIN)(ONES),
    "the reference engine": lambda x: tw.compile(tw.relu, PLAIN, engine="reference")(x),
    "a gradient": lambda x: tw.vjp(tw.relu, x)[1](x)[0],
    "a graph's constant": lambda x: graph("ReLU", "constant")(x),
}


@pytest.mark.parametrize("name", READS)
def test_operands_and_results_can_be_resized_afterwards(name):
    for _ in range(3):
        result = READS[name](x := torch.ones(4, 4))
        assert (result >= 1).all()
        assert x._version == result._version == 0
        for tensor in x, result:
            assert tensor.resize_(1 << 21).numel() == 1 << 21


def test_a_feed_of_an_onnx_model_can_be_resized_afterwards():
    model = tw.onnx.load(onnx_models.model([onnx_models.node("Relu", "x")], {"x": np.ones((4, 4), np.float32)}))
    x = torch.ones(4, 4)
    [y], (_, arguments) = model.run(None, {"x": x}), model.program_for({"x": x})
    x.resize_(1 << 20).fill_(2)
    assert (y == 1).all() and (arguments["x"] == 1).all()


@pytest.mark.parametrize("desc", [PLAIN, BLOCKED])
def test_a_memory_follows_its_tensors_storage(desc):
    memory = tw.Memory(desc, tensor := torch.ones(4, 4))
    assert (np.array(tw.relu(memory)) == 1).all() and (np.array(memory) == 1).all()
    tensor.resize_(1 << 20).fill_(2)
    assert (np.array(tw.relu(memory)) == 2).all()
    tensor.untyped_storage().resize_(0)
    with pytest.raises(tw.InvalidArgument, match="its storage has been freed"):
        tw.relu(memory)


def test_a_view_that_the_user_keeps_pins_the_storage():
    view = tw.Memory(PLAIN, tensor := torch.ones(4, 4)).buffer
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(1 << 20)
    assert (view.view(np.float32) == 1).all()


@pytest.mark.parametrize("side", [4, 40])
def test_a_graph_notices_what_torch_counts_of_its_constants(side):
    square, constant = graph("Square", "constant", (side, side)), torch.ones(side, side)
    assert square(constant)[1, 2] == 1
    constant[1, 2] = 2
    assert square(constant)[1, 2] == 4
    constant.data = torch.full((side, side), 3.0)
    assert square(constant)[1, 2] == 9


TYPES = "float64 float32 float16 bfloat16 float8_e5m2 float8_e4m3fn float8_e8m0fnu int64 int32 int8 uint8 bool"


def test_the_quick_way_takes_each_type_and_no_other(monkeypatch):
    tensors = [torch.tensor([1.0, 2.0]).to(getattr(torch, name)) for name in TYPES.split()]
    others = [torch.ones(2).to(dtype) for dtype in (torch.int16, torch.complex64, torch.float8_e5m2fnuz)]
    for x in tensors:
        copy = tw.compile(tw.reorder, x)
        copy(x)
        for other in (*tensors, *others, x[:1], x[None], x.to("meta")):
            if other is not x:
                with pytest.raises(tw.Error):
                    copy(other)
        assert isinstance(copy(np.ones(2, copy.inputs[0].dtype.numpy)), np.ndarray)
        copy(x)
        monkeypatch.setattr(copy, "_run", None)
        assert copy(torch.nn.Parameter(x, x.is_floating_point())).float().tolist() == x.float().tolist()


def test_tensors_whose_bytes_are_not_their_values():
    class Named(torch.Tensor):
        pass

    add = tw.compile(lambda x: x + 1, PLAIN)
    freed = torch.ones(4, 4)
    freed.untyped_storage().resize_(0)
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(4, 4)
    for x, expected in (
        (ONES._neg_view(), 0),
        (torch.complex(ONES, 3 * ONES).conj().imag, -2),
        (torch._efficientzerotensor(5, 4)[1:], 1),
        (ONES.as_subclass(Named), 2),
    ):
        add(ONES)
        assert (add(x) == expected).all()
    for x in freed, fake, torch._to_functional_tensor(ONES), ONES.to_sparse(), ONES.to_mkldnn():
        with pytest.raises(tw.InvalidArgument, match="x: cannot read this"):
            add(x)
    with refused("program: x: cannot read this Tensor"):
        torch.vmap(add)(ONES[None])
    for out in torch.ones(4, 4)._neg_view(), torch._efficientzerotensor(4, 4):
        add(ONES, out=torch.empty(4, 4))
        with refused("program: out: expected an array that can be written"):
            add(ONES, out=out)

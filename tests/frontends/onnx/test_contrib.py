"""The operators of ONNX Runtime's own, and the forms of older opsets, against ONNX Runtime."""

import importlib
import re

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx.models import MS, assert_like_the_runtime, model, node
from tests.support import required

pytestmark = pytest.mark.further

rng = np.random.default_rng(0)


def f(*shape):
    return rng.standard_normal(shape, np.float32)


def whole(dtype, *shape, low=0, high=256):
    return rng.integers(low, high, shape).astype(dtype)


def scales(*shape):
    return np.asarray(rng.uniform(0.01, 0.03, shape), np.float32)


def u8(*shape):
    """Values, a scale and a zero point."""
    return whole("u1", *shape), scales(), whole("u1", low=100, high=150)


def s8(*shape):
    """Of 7 bits, since the peer's products saturate on some processors."""
    return whole("i1", *shape, low=-64, high=64)


def case(kind, *inputs, outputs="y", opset=21, **attributes):
    return pytest.param(kind, inputs, outputs, opset, attributes, id=kind)


def ms(kind, *inputs, **keywords):
    return case(f"{MS}.{kind}", *inputs, **keywords)


X, MASK, TARGET = f(2, 5, 32), np.int32([[1] * 5, [1, 1, 1, 0, 0]]), (np.float32(0.05), np.uint8(120))
TABLES, KV = (np.cos(angles := f(16, 8)), np.sin(angles)), (f(1, 1, 3, 16), f(1, 1, 3, 16))
GROUPS = {"outputs": "y,k,v", "num_heads": 2, "kv_num_heads": 1}
PROMPT = X, *f(2, 2, 5, 16), None, None, np.int32([4, 4]), np.int32(5)
PADDED, STEP = (*PROMPT[:5], np.int32([4, 2]), np.int32(5)), (f(2, 1, 32), *f(2, 2, 1, 16), *f(2, 2, 1, 6, 16))
STEP += np.int32([3, 1]), np.int32(4)
IDS, SLIDING = whole("i8", 2, 5, high=9), {"sliding_window_cache": 1, "local_window_size": 2, **GROUPS}
CAUSAL, INT4 = {"num_heads": 1, "unidirectional": 1}, {"K": 72, "N": 20, "block_size": 32}
CASES = [
    ms("Gelu", X),
    ms("BiasGelu", X, f(32)),
    ms("FastGelu", X, f(32)),
    ms("QuickGelu", X),
    ms("FusedMatMul", f(3, 2, 4, 5), f(2, 6, 4), transA=1, transB=1, alpha=0.5),
    ms("FusedMatMul", f(4, 2, 5), f(5, 2, 6), transBatchA=1, transBatchB=1),
    ms("FusedGemm", f(3, 4), f(5, 4), f(5), transB=1, activation="LeakyRelu", activation_alpha=0.2),
    ms("FusedConv", f(1, 3, 6, 6), f(4, 3, 3, 3), f(4), f(1, 4, 4, 4), activation="Clip", activation_params=[0.0, 2.0]),
    ms("SkipLayerNormalization", X, f(2, 5, 32), f(32), f(32), f(32), outputs="y,,,sum"),
    ms("SkipSimplifiedLayerNormalization", X, f(2, 5, 32), f(32), outputs="y,,,sum", epsilon=1e-6),
    case("SimplifiedLayerNormalization", X, f(32)),
    case("LayerNormalization", X, f(32), f(32), opset=12),
    ms("EmbedLayerNormalization", MASK * 3, MASK, f(9, 32), f(8, 32), f(2, 32), f(32), f(32), MASK, outputs="y,n"),
    ms("Attention", X, f(32, 96) / 6, f(96), MASK, num_heads=4),
    ms("Attention", X, f(32, 96) / 6, f(96), np.int32([5, 2]), None, f(2, 4, 5, 5), num_heads=4, scale=0.2),
    ms("Attention", X, f(32, 96) / 6, f(96), None, f(2, 2, 4, 3, 8), outputs="y,kv", num_heads=4, unidirectional=1),
    ms("QAttention", u8(2, 5, 32)[0], s8(32, 96), f(96), scales() / 5, scales(), MASK, np.uint8(128), num_heads=4),
    ms("MultiHeadAttention", f(2, 3, 32), X, f(2, 5, 16), f(80), MASK, f(1, 4, 3, 5), num_heads=4),
    ms("MultiHeadAttention", *f(3, 1, 2, 16), None, None, None, *KV, outputs="y,k,v", num_heads=1, unidirectional=1),
    ms("RotaryEmbedding", X, np.int64([3]), *TABLES),
    ms("RotaryEmbedding", f(2, 3, 5, 16), whole("i8", 2, 5, high=16), *TABLES, interleaved=1),
    ms("GroupQueryAttention", f(1, 1, 32), *f(2, 1, 1, 16), *KV, np.int32([3]), np.int32(4), **GROUPS),
    ms("GroupQueryAttention", f(1, 1, 32), *f(2, 1, 1, 16), *f(2, 1, 1, 8, 16), np.int32([7]), np.int32(8), **GROUPS),
    ms("GroupQueryAttention", f(1, 2, 64), None, None, *KV, np.int32([4]), np.int32(5), *TABLES, do_rotary=1, **GROUPS),
    ms("GroupQueryAttention", *PROMPT, softcap=2.0, **GROUPS),
    ms("GroupQueryAttention", *PROMPT, local_window_size=2, **GROUPS),
    ms("GroupQueryAttention", *PADDED, causal=0, **GROUPS),
    ms("GroupQueryAttention", *PADDED, *TABLES, IDS, do_rotary=1, smooth_softmax=1, **GROUPS),
    ms("GroupQueryAttention", *STEP, *TABLES, IDS[:, :1], f(1, 2, 1, 4), f(2), do_rotary=1, **GROUPS),
    ms("GroupQueryAttention", f(1, 1, 64), None, None, *f(2, 1, 1, 2, 16), np.int32([4]), np.int32(5), **SLIDING),
    ms("GroupQueryAttention", f(1, 4, 64), None, None, *KV, np.int32([8]), np.int32(9), **SLIDING),
    ms("RotaryEmbedding", X, np.int64([3]), *TABLES, num_heads=2, rotary_embedding_dim=4),
    ms("RotaryEmbedding", X, IDS, *TABLES, num_heads=1, rotary_embedding_dim=16, scale=2.0),
    ms("MultiHeadAttention", f(1, 2, 16), *f(2, 1, 1, 16), None, None, None, *KV, outputs="y,k,v", **CAUSAL),
    ms("MultiHeadAttention", f(2, 3, 32), X, X, None, np.int32([5, 4, 0, 3, 6, 0, 5, 9]), **CAUSAL),
    ms("Attention", X, f(32, 80) / 6, f(80), np.int32([5, 4, 1, 0]), num_heads=4, qkv_hidden_sizes=[32, 32, 16]),
    ms("FusedGemm", f(3, 4), f(4, 5), f(5), activation="Relu", activation_alpha=0.2),
    ms("FusedGemm", f(3, 4), f(4, 5), f(5), activation="Elu", activation_alpha=0.2),
    ms("FusedConv", f(1, 3, 6, 6), f(4, 3, 3, 3), activation="HardSwish", activation_params=[0.1, 0.2]),
    ms("MatMulIntegerToFloat", whole("u1", 7, 32), s8(32, 7), scales(7), scales()),
    ms("GatherBlockQuantized", whole("u1", 9, 48), np.int32([-1, 9, -10]), scales(9, 3), block_size=32),
    ms("QLinearAveragePool", *u8(1, 6, 6, 3), *TARGET, kernel_shape=[3, 3], strides=[2, 2], channels_last=1,
       ceil_mode=1, count_include_pad=1),
    ms("QuantizeLinear", f(3, 4), scales(3), whole("u1", 3), axis=0),
    ms("DequantizeLinear", s8(3, 4), scales(4), s8(4)),
    ms("MatMulNBits", f(2, 3, 72), whole("u1", 20, 3, 16), scales(60), **INT4),
    ms("MatMulNBits", f(1, 72), whole("u1", 20, 3, 16), scales(20, 3), whole("u1", 20, 2), None, f(20), **INT4),
    ms("MatMulNBits", f(9, 72), whole("u1", 20, 3, 16), scales(20, 3), f(20, 3) + 8, **INT4),
    ms("MatMulNBits", f(9, 72), whole("u1", 20, 3, 32), scales(20, 3), whole("u1", 20, 3), bits=8, **INT4),
    ms("MatMulNBits", f(2, 3, 72), whole("u1", 20, 3, 16), scales(60), accuracy_level=1, **INT4),
    ms("GatherBlockQuantized", whole(ml_dtypes.int4, 9, 64, low=-8, high=8), MASK * 7, scales(9, 2), block_size=32),
    ms("GatherBlockQuantized", whole("u1", 9, 48), MASK * 7, scales(9, 3), block_size=32),
    ms("GatherBlockQuantized", whole("u1", 9, 48), MASK * 7, scales(9, 3), whole("u1", 9, 2), block_size=32),
    ms("DynamicQuantizeMatMul", X, s8(32, 7), scales(7), np.zeros(7, "i1"), f(7)),
    ms("MatMulIntegerToFloat", whole("u1", 3, 32), s8(32, 7), scales(), scales(7), np.uint8(9), None, f(7)),
    ms("QGemm", *u8(3, 32), s8(7, 32), scales(7), np.zeros(7, "i1"), whole("i4", 7), *TARGET, transB=1),
    ms("QLinearAdd", *u8(3, 20), *u8(20), *TARGET),
    ms("QLinearMul", *u8(3, 20), *u8(3, 1), *TARGET),
    ms("QLinearConcat", *TARGET, *u8(3, 20), *u8(3, 2), axis=1),
    ms("QLinearSigmoid", *u8(3, 20), *TARGET),
    ms("QLinearLeakyRelu", *u8(3, 20), *TARGET, alpha=0.3),
    ms("QLinearAveragePool", *u8(1, 3, 6, 6), *TARGET, kernel_shape=[3, 3], pads=[1] * 4),
    ms("QLinearGlobalAveragePool", *u8(1, 3, 6, 6), *TARGET),
    case("MatMulInteger", whole("u1", 3, 4000, low=250), whole("u1", 4000, 5, low=250),
         np.uint8(1), whole("u1", 5, high=3)),
    case("Softmax", X, opset=11),
    case("Slice", X, opset=9, starts=[1, -3], ends=[100, -1], axes=[1, 2]),
    case("Pad", X, opset=10, pads=[0, 1, 2, 0, 0, 3], value=2.0),
    case("Clip", X, opset=10, min=0.0),
    case("Split", X, outputs="y,z", opset=11, axis=1, split=[2, 3]),
    case("ReduceSum", X, opset=11, axes=[0, -1], keepdims=0),
    case("TopK", X, outputs="y,z", opset=9, k=3),
    case("Upsample", f(1, 2, 3, 4), opset=7, scales=[1.0, 1.0, 2.0, 1.5], mode="linear"),
    case("Resize", f(1, 2, 7, 4), np.float32([1, 1, 0.6, 2]), opset=10),
    case("LRN", f(1, 6, 3, 3), size=3, alpha=0.5),
    case("LSTM", f(4, 2, 3), f(2, 20, 3), f(2, 20, 5), f(2, 40), np.int32([4, 2]),
         outputs="y,h,c", hidden_size=5, direction="bidirectional"),
    case("Einsum", f(2, 3, 4), f(4, 5), f(2, 5), equation="...ij,jk,...k->i..."),
]  # fmt: skip


def built(kind, inputs, outputs, opset, attributes):
    """The model and its feeds. The first input is fed, and the rest are constants."""
    names = ["" if x is None else f"x{place}" for place, x in enumerate(inputs)]
    feeds, constants = {"x0": np.asarray(inputs[0])}, {name: x for name, x in zip(names[1:], inputs[1:]) if name}
    if feeds["x0"].dtype == ml_dtypes.int4:  # which the peer cannot be fed
        feeds, constants = {}, constants | feeds
    return model([node(kind, ",".join(names), outputs, **attributes)], feeds, constants, outputs, opset), feeds


@pytest.mark.parametrize(("kind", "inputs", "outputs", "opset", "attributes"), CASES)
def test_operator(kind, inputs, outputs, opset, attributes):
    steps = int("QLinear" in kind or "QGemm" in kind)
    assert_like_the_runtime(*built(kind, inputs, outputs, opset, attributes), steps=steps)


@pytest.mark.parametrize("bits, rows, has_zero_points", [(4, 1, False), (4, 9, True), (8, 3, True)])
def test_accuracy_level_4_quantizes_the_activations_as_the_runtime_does(bits, rows, has_zero_points):
    x = np.random.default_rng(1).standard_normal((2, rows, 72), np.float32)
    x[0, 0, :32] = 0
    zero_points = whole("u1", 20, 2 if bits == 4 else 3) if has_zero_points else None
    inputs = x, whole("u1", 20, 3, 4 * bits), scales(20, 3), zero_points, None, f(20)
    assert_like_the_runtime(*built(f"{MS}.MatMulNBits", inputs, "y", 21, {"bits": bits, "accuracy_level": 4, **INT4}))


def test_each_takes_the_attributes_of_its_schema_and_no_others():
    required("onnxruntime")
    onnx, state = required("onnx"), importlib.import_module("onnxruntime.capi._pybind_state")
    schemas = {f"{schema.domain}.{schema.name}": schema for schema in state.get_all_operator_schema()}
    names = {name for schema in schemas.values() for name in schema.attributes}
    for kind, inputs, *rest, attributes in {each.values[0]: each.values for each in CASES if MS in each.id}.values():
        own, beyond = schemas[kind].attributes, schemas[kind].max_input
        usual = (onnx.AttributeProto.FromString(each._default_value) for each in own.values())
        given = {each.name: onnx.helper.get_attribute_value(each) for each in usual if each.type} | attributes
        inputs = (*inputs, *[None] * (beyond - len(inputs)), X) if beyond < 99 else inputs
        source, feeds = built(kind, inputs, *rest, given)
        source.graph.node[0].attribute.extend(onnx.helper.make_attribute(name, 1) for name in names - {*own})
        with pytest.raises(tw.Unsupported) as error:
            tw.onnx.load(source).run(None, feeds)
        assert {*re.findall(r"attribute (\w+)", str(error.value))} == names - {*own}, kind
        assert (f"input {beyond}" in str(error.value)) == (beyond < 99), kind

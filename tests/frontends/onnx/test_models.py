"""Whole models from ONNX files, against ONNX Runtime."""

import importlib

import numpy as np
import pytest

from tests.frontends.onnx.models import assert_like_the_runtime, session
from tests.support import no_new_code, required

pytestmark = pytest.mark.further

TRANSFORMERS = ["gpt2", "llama", "vit"]


def exports():
    required("torch"), required("transformers")
    return importlib.import_module("tests.frontends.onnx.exports")


@pytest.mark.parametrize("name", [*TRANSFORMERS, "mobilenet", "detector", "tagger"])
def test_exports_of_torch_serve_any_size(name):
    source, shapes = exports().tiny(name)
    ours = assert_like_the_runtime(source, exports().feeds(shapes, batch=1, tokens=19, height=48, width=40))
    feeds = exports().feeds(shapes)
    with no_new_code():
        assert ours.program_for(feeds)[0] is ours.program
    for got, expected in zip(ours.run(None, feeds), session(source).run(None, feeds), strict=True):
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * abs(expected).max())
    assert any(kernel.name == "attention" for kernel in ours.program.kernels) == (name in TRANSFORMERS)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_network_that_the_runtime_quantized(form, tmp_path):
    quantization = required("onnxruntime.quantization")
    source, shapes = exports().tiny("resnet")
    (tmp_path / "float.onnx").write_bytes(source)
    batches = iter([feeds := exports().feeds(shapes), None])
    reader = type("Reader", (), {"get_next": lambda _: next(batches)})()
    settings = {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(tmp_path / "float.onnx", tmp_path / "int8.onnx", reader, per_channel=True, **settings)
    ours = assert_like_the_runtime(
        tmp_path / "int8.onnx", feeds, tolerance=2.01 / 255
    )  # a near tie may fall either way
    assert [kernel.name for kernel in ours.program.kernels].count("map") <= 3


@pytest.mark.parametrize("file", ["model", "model_quantized"])
def test_minilm(file):
    path = required("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx")
    feeds = exports().feeds({"input_ids": (2, 21), "attention_mask": (2, 21)})
    feeds |= {"input_ids": feeds["input_ids"] * 200, "token_type_ids": 0 * feeds["input_ids"]}
    # Once one near tie of a quantization falls the other way, the later layers' ties are drawn anew.
    ours = assert_like_the_runtime(path, feeds, tolerance=1e-5 if file == "model" else 0.1)
    [got], [expected] = (side.run(None, feeds) for side in (ours, session(path)))
    assert np.corrcoef(got.ravel(), expected.ravel())[0, 1] > 0.995
    with no_new_code():
        assert ours.run(None, {name: x[:1, :5] for name, x in feeds.items()})[0].shape == (1, 5, 384)
    assert [kernel.name for kernel in ours.program.kernels].count("contract") == 6 * 6


def test_resnet_50():
    model = required("transformers").AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    shapes = {"pixel_values": ("batch", 3, 224, 224)}
    assert_like_the_runtime(exports().exported(model, shapes), exports().feeds(shapes, batch=1), tolerance=1e-4)

"""A model as ONNX files, in f32, bf16 and int8. They are made once, and kept beside the peers."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import torch
import transformers
from onnxruntime import quantization

from benchmarks.harness import peers

FOLDER = peers.ROOT / ".peers" / "models"
OPSET, BF16_OPSET = 17, 22
F32, BF16 = onnx.TensorProto.FLOAT, onnx.TensorProto.BFLOAT16
LARGEST = float(ml_dtypes.finfo(ml_dtypes.bfloat16).max)
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_CACHE = [f"{layer}.{part}" for layer in range(30) for part in ("key", "value")]


def exported(name: str, module: torch.nn.Module, inputs: Mapping[str, torch.Tensor]) -> Path:
    """For inputs of these shapes."""
    return _kept(name, lambda path: _export(module, (), path, kwargs=inputs, input_names=[*inputs]))


def resnet_50() -> Path:
    """For a batch of any size."""

    def export(path: Path) -> None:
        model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
        axes = {"pixels": {0: "batch"}, "logits": {0: "batch"}}
        pixels = torch.zeros(2, 3, 224, 224)
        _export(model, (pixels,), path, input_names=["pixels"], output_names=["logits"], dynamic_axes=axes)

    return _kept("ResNet-50-any-batch", export)


def smollm2() -> Path:
    """In f32 with its key/value cache, and with the inputs, outputs and run-time sizes that Optimum gives a decoder."""

    def export(path: Path) -> None:
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
        feeds = smollm2_feeds(tokens=3, past=2)
        batch, tokens, past, total = "batch_size", "sequence_length", "past_sequence_length", "total_sequence_length"
        inputs = {"input_ids": {1: tokens}, "attention_mask": {1: total}, "position_ids": {1: tokens}}
        inputs |= {f"past_key_values.{name}": {2: past} for name in SMOLLM2_CACHE}
        outputs = {"logits": {1: tokens}} | {f"present.{name}": {2: total} for name in SMOLLM2_CACHE}
        axes = {name: {0: batch, **others} for name, others in (inputs | outputs).items()}
        arguments = tuple(torch.from_numpy(feeds[name]) for name in inputs)
        _export(_Decoder(model), arguments, path, input_names=[*inputs], output_names=[*outputs], dynamic_axes=axes)

    return _kept("SmolLM2", export)


def smollm2_feeds(tokens: int, past: int) -> dict[str, np.ndarray]:
    """For one sequence: `tokens` random tokens, after `past` others whose keys and values are random."""
    rng = np.random.default_rng(0)
    return {
        "input_ids": rng.integers(49152, size=(1, tokens)),
        "attention_mask": np.ones((1, past + tokens), np.int64),
        "position_ids": np.arange(past, past + tokens)[None],
        **{f"past_key_values.{name}": rng.standard_normal((1, 3, past, 64), np.float32) for name in SMOLLM2_CACHE},
    }


class _Decoder(torch.nn.Module):
    """Takes and returns the cache as plain tensors, which is all that ONNX has."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, *past: torch.Tensor) -> tuple:
        cache = transformers.DynamicCache(zip(past[::2], past[1::2]))
        logits = self.model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
        return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))


def quantized(name: str, source: Path, feeds: Mapping[str, np.ndarray], is_transformer: bool) -> list[Path]:
    """By ONNX Runtime's tools, with a scale for each channel of the weights.

    The scales of the activations are fixed. A transformer is often deployed with those found at each call, so it
    comes in both ways.
    """

    class Calibration(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self.batches = iter([feeds])

        def get_next(self) -> Mapping[str, np.ndarray] | None:
            return next(self.batches, None)

    settings = {"per_channel": True, "weight_type": quantization.QuantType.QInt8}
    if is_transformer:  # as there, only products with weights. Their results stay in f32.
        products = ["MatMul", "Gemm"]
        extras = {"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": products}
        settings |= {"op_types_to_quantize": products, "extra_options": extras}

    def static(path: Path) -> None:
        model = onnx.version_converter.convert_version(onnx.load(source), OPSET)  # early ones have one scale for all
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(model, path, Calibration(), activation_type=unsigned, **settings)

    def dynamic(path: Path) -> None:
        quantization.quantize_dynamic(source, path, **settings)

    return [_kept(f"{name}-{make.__name__}", make) for make in [static, dynamic][: 1 + is_transformer]]


def in_bf16(name: str, source: Path) -> Path:
    """With bf16 for every f32 between its inputs and its results, as OpenVINO makes of a file that it runs in bf16."""

    def convert(path: Path) -> None:
        model = onnx.version_converter.convert_version(onnx.load(source), BF16_OPSET)
        graph, attributes = model.graph, [each for node in model.graph.node for each in node.attribute]
        del graph.value_info[:]
        for tensor in *graph.initializer, *(each.t for each in attributes):
            if tensor.data_type == F32:
                values = onnx.numpy_helper.to_array(tensor).clip(-LARGEST, LARGEST).astype(ml_dtypes.bfloat16)
                tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(values), tensor.name))
        for each in attributes:
            if (each.name, each.i) == ("to", F32):
                each.i = BF16
        edges = [each.name for each in (*graph.input, *graph.output) if each.type.tensor_type.elem_type == F32]
        for names in (names for node in graph.node for names in (node.input, node.output)):
            names[:] = [f"{name}.bf16" if name in edges else name for name in names]
        for edge in edges:
            if edge in (each.name for each in graph.input):
                graph.node.insert(0, onnx.helper.make_node("Cast", [edge], [f"{edge}.bf16"], to=BF16))
            else:
                graph.node.append(onnx.helper.make_node("Cast", [f"{edge}.bf16"], [edge], to=F32))
        onnx.save(model, path)

    return _kept(f"{name}-bf16", convert)


def _export(module: torch.nn.Module, arguments: tuple, path: Path, **settings: object) -> None:
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, arguments, path, opset_version=OPSET, dynamo=False, **settings)


def _kept(name: str, make: Callable[[Path], None]) -> Path:
    if not (path := FOLDER / f"{name}.onnx").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        make(partial := path.with_suffix(".partial.onnx"))
        partial.rename(path)
    return path

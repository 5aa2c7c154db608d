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
from benchmarks.problems.tokens import SMOLLM2_CACHE, smollm2_feeds

FOLDER = peers.ROOT / ".peers" / "models"
OPSET, BF16_OPSET = 17, 22
F32, BF16 = onnx.TensorProto.FLOAT, onnx.TensorProto.BFLOAT16
LARGEST = float(ml_dtypes.finfo(ml_dtypes.bfloat16).max)
DETR, WHISPER = "facebook/detr-resnet-50", "openai/whisper-tiny"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# From timm's names for the weights of a ResNet to those of transformers.
FROM_TIMM = {
    r"model\.conv1\.": "model.embedder.embedder.convolution.",
    r"model\.bn1\.": "model.embedder.embedder.normalization.",
    **{rf"\.layer{n + 1}\.": f".encoder.stages.{n}.layers." for n in range(4)},
    **{rf"\.conv{n + 1}\.": f".layer.{n}.convolution." for n in range(3)},
    **{rf"\.bn{n + 1}\.": f".layer.{n}.normalization." for n in range(3)},
    r"\.downsample\.0\.": ".shortcut.convolution.",
    r"\.downsample\.1\.": ".shortcut.normalization.",
}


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


def detr() -> Path:
    """For images of any size."""

    def export(path: Path) -> None:
        backbone = transformers.ResNetConfig(out_features=["stage4"])  # the checkpoint's own would need timm
        config = transformers.DetrConfig.from_pretrained(DETR, backbone_config=backbone)
        model, found = transformers.DetrForObjectDetection.from_pretrained(
            DETR, config=config, key_mapping=FROM_TIMM, output_loading_info=True
        )
        if found["missing_keys"]:
            raise RuntimeError(f"{DETR} has no weights for {min(found['missing_keys'])}")
        axes = {"pixel_values": {0: "batch_size", 2: "height", 3: "width"}}
        _export_results(model, {"pixel_values": torch.zeros(2, 3, 96, 128)}, ["logits", "pred_boxes"], axes, path)

    return _kept("DETR", export)


def whisper_encoder() -> Path:
    def export(path: Path) -> None:
        model = transformers.WhisperModel.from_pretrained(WHISPER).encoder
        axes = {"input_features": {0: "batch_size"}}
        _export_results(model, {"input_features": torch.zeros(1, 80, 3000)}, ["last_hidden_state"], axes, path)

    return _kept("Whisper-encoder", export)


def whisper_decoder() -> Path:
    """With no cache: it reads all the tokens so far."""

    def export(path: Path) -> None:
        model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
        inputs = {"input_ids": torch.zeros(2, 3, dtype=torch.int64), "encoder_hidden_states": torch.zeros(2, 5, 384)}
        axes = {name: {0: "batch_size", 1: size} for name, size in zip(inputs, ("tokens", "frames"))}

        def call(input_ids: torch.Tensor, encoder_hidden_states: torch.Tensor) -> Mapping[str, torch.Tensor]:
            return model(decoder_input_ids=input_ids, encoder_outputs=(encoder_hidden_states,))

        _export_results(model, inputs, ["logits"], axes, path, call)

    return _kept("Whisper-decoder", export)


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


def _export_results(
    model: torch.nn.Module, inputs: dict, results: list[str], axes: dict, path: Path, call: Callable | None = None
) -> None:
    """The named fields of what the model returns for these keywords, or of what `call` does."""

    class Positional(torch.nn.Module):
        def forward(self, *arguments: torch.Tensor) -> tuple:
            returned = (call or model)(**dict(zip(inputs, arguments)))
            return tuple(returned[name] for name in results)

    (module := Positional()).model = model
    _export(module.eval(), (*inputs.values(),), path, input_names=[*inputs], output_names=results, dynamic_axes=axes)


def _export(module: torch.nn.Module, arguments: tuple, path: Path, **settings: object) -> None:
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, arguments, path, opset_version=OPSET, dynamo=False, **settings)


def _kept(name: str, make: Callable[[Path], None]) -> Path:
    if not (path := FOLDER / f"{name}.onnx").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        make(partial := path.with_suffix(".partial.onnx"))
        partial.rename(path)
    return path

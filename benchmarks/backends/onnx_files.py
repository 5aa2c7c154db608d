"""A model as ONNX files, in f32 and in int8. They are made once, and kept beside the peers."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxruntime import quantization

from benchmarks.harness import peers

FOLDER = peers.ROOT / ".peers" / "models"
OPSET = 17


def exported(name: str, module: torch.nn.Module, inputs: Mapping[str, torch.Tensor]) -> Path:
    """For inputs of these shapes."""

    def export(path: Path) -> None:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module, (), path, kwargs=inputs, input_names=[*inputs], opset_version=OPSET, dynamo=False)

    return _kept(name, export)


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


def _kept(name: str, make: Callable[[Path], None]) -> Path:
    if not (path := FOLDER / f"{name}.onnx").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        make(partial := path.with_suffix(".partial.onnx"))
        partial.rename(path)
    return path

"""ONNX models, run as ONNX Runtime runs them, and under its names.

`operators/` has their translations. It may import `ops/`, `api/` and the layers below, and no other front end.
"""

from tilewright.onnx.arguments import Argument, ModelMetadata
from tilewright.onnx.model import Model, load
from tilewright.onnx.session import module as _module
from tilewright.onnx.session.inference import InferenceSession
from tilewright.onnx.session.module import get_available_providers, get_device, get_version_string, replace_onnxruntime
from tilewright.onnx.session.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from tilewright.onnx.session.values import IOBinding, OrtValue

__version__, NodeArg, get_all_providers = _module.VERSION, Argument, get_available_providers
set_default_logger_severity = set_default_logger_verbosity = preload_dlls = _module.ignored
disable_telemetry_events = enable_telemetry_events = _module.ignored

__all__ = [
    "Argument",
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "Model",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "load",
    "preload_dlls",
    "replace_onnxruntime",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]

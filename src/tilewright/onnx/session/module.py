"""The functions of the `onnxruntime` module, and taking its place."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from typing import Any

from tilewright.core.errors import Error, InvalidArgument, Unsupported
from tilewright.onnx.session.inference import PROVIDER

VERSION = "1.32.0"  # of ONNX Runtime, whose interface this is. Packages compare it with the one that they need.
_ERRORS = {
    **dict.fromkeys(("Fail", "EPFail", "EngineError", "RuntimeException"), Error),
    **dict.fromkeys(("InvalidArgument", "InvalidGraph", "InvalidProtobuf", "NoModel", "NoSuchFile"), InvalidArgument),
    "NotImplemented": Unsupported,
}


def replace_onnxruntime() -> None:
    """From now on, `import onnxruntime` gives `tilewright.onnx`. Modules that have imported it already keep theirs."""
    own = sys.modules["onnxruntime"] = sys.modules["tilewright.onnx"]
    names = {name: getattr(own, name) for name in own.__all__} | _ERRORS
    for path in (
        "capi",
        "capi._pybind_state",
        "capi.onnxruntime_pybind11_state",
        "capi.onnxruntime_inference_collection",
    ):
        module = importlib.util.module_from_spec(ModuleSpec(name := f"onnxruntime.{path}", None, is_package=True))
        vars(module).update(names)
        parent, _, last = name.rpartition(".")
        sys.modules[name] = vars(sys.modules[parent]).setdefault(last, module)


def get_available_providers() -> list[str]:
    """Returns the name of ONNX Runtime's provider for the CPU, in a list."""
    return [PROVIDER]


def get_device() -> str:
    """Returns "CPU"."""
    return "CPU"


def get_version_string() -> str:
    """Returns the release of ONNX Runtime whose interface this is."""
    return VERSION


def ignored(*arguments: Any, **keywords: Any) -> None:
    """Does nothing with its `arguments` and `keywords`: there is no such log, telemetry or library here."""

"""One function for each operator.

They may import the rest of `onnx/`, except `schemas`, `translation`, `model` and `backend`, which lie above them.
"""

import importlib
import pkgutil

from tilewright.onnx.node import OPERATORS

__all__ = ["OPERATORS"]

for _module in pkgutil.iter_modules(__path__):  # each registers its operators
    importlib.import_module(f"{__name__}.{_module.name}")

_BY_DEFINITION = """
    AffineGrid BlackmanWindow CausalConvWithState CenterCropPad GeGLU GroupedMatMul HammingWindow HannWindow
    LinearAttention RotaryEmbedding SwiGLU
"""
OPERATORS.update(dict.fromkeys(_BY_DEFINITION.split(), lambda _: None))

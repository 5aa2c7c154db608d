"""One function for each operator. Importing a module registers its own."""

from tilewright.onnx.node import OPERATORS
from tilewright.onnx.operators import (  # noqa: F401
    attention,
    control,
    decoding,
    fourier,
    indexing,
    movement,
    norms,
    pointwise,
    products,
    quantized,
    recurrent,
    reductions,
    resize,
    windows,
)

__all__ = ["OPERATORS"]

_BY_DEFINITION = """
    AffineGrid BlackmanWindow CausalConvWithState CenterCropPad GeGLU GroupedMatMul HammingWindow HannWindow
    LinearAttention RotaryEmbedding SwiGLU
"""
OPERATORS.update(dict.fromkeys(_BY_DEFINITION.split(), lambda _: None))

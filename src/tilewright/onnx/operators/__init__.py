"""One function for each operator. Importing a module registers its own."""

from tilewright.onnx.node import OPERATORS
from tilewright.onnx.operators import (  # noqa: F401
    attention,
    control,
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

# These run as the functions of other operators that ONNX defines them to be.
_BY_DEFINITION = """
    AffineGrid Attention BlackmanWindow CausalConvWithState CenterCropPad GeGLU HammingWindow HannWindow
    MeanVarianceNormalization NegativeLogLikelihoodLoss RotaryEmbedding SoftmaxCrossEntropyLoss SwiGLU
"""
SUPPORTED = frozenset([*OPERATORS, *_BY_DEFINITION.split()])

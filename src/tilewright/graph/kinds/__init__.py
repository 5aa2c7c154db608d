"""Every op kind of oneDNN's, and the public operations that it stands for."""

from tilewright.graph.kinds import movement, norms, pointwise, products, quantization, windows  # noqa: F401  they register
from tilewright.graph.kinds.kind import KINDS, OpContext

__all__ = ["KINDS", "OpContext"]

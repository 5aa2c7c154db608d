"""Every op kind of oneDNN's, and the public operations that it stands for.

Importing a module registers its kinds. Of `graph/`, they may import only `attributes` and `tensor`.
"""

from tilewright.graph.kinds import movement, norms, pointwise, products, quantization, windows  # noqa: F401
from tilewright.graph.kinds.kind import KINDS, OpContext

__all__ = ["KINDS", "OpContext"]

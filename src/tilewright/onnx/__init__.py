"""ONNX models, run as ONNX Runtime runs them.

`operators/` has their translations. It may import `ops/`, `api/` and the layers below, and no other front end.
"""

from tilewright.core.errors import Unsupported

try:
    import onnx  # noqa: F401
except ModuleNotFoundError:
    raise Unsupported('onnx: the onnx package is missing: install "tilewright[onnx]"') from None

from tilewright.onnx.model import Model, load
from tilewright.onnx.reading import Argument

__all__ = ["Argument", "Model", "load"]

"""ONNX models, run as ONNX Runtime runs them.

`operators/` has their translations. It may import `ops/`, `api/` and the layers below, and no other front end.
"""

from tilewright.onnx.arguments import Argument
from tilewright.onnx.model import Model, load

__all__ = ["Argument", "Model", "load"]

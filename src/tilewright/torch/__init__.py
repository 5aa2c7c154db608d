"""The backend of `torch.compile(model, backend="tilewright")`.

`operators/` has a rule for each ATen operator. It may import `ops/`, `api/` and the layers below, and no other front
end. Only `team` imports an engine.
"""

from tilewright.torch.compilation import backend
from tilewright.torch.report import Report, record

__all__ = ["Report", "backend", "record"]

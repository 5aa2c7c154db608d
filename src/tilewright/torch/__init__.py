"""The backend of `torch.compile(model, backend="tilewright")`.

`operators/` has a rule for each ATen operator. It may import `ops/`, `api/` and the layers below, and no other front
end. Only `team` imports an engine.
"""

from tilewright import compile as _  # noqa: F401  (first, so that the compiler loads where no fork can cut in)
from tilewright.torch.compilation import backend
from tilewright.torch.report import Report, record

__all__ = ["Report", "backend", "record"]

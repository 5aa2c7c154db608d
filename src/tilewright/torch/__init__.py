"""The backend of `torch.compile(model, backend="tilewright")`."""

from tilewright.torch.compilation import backend
from tilewright.torch.report import Report, record

__all__ = ["Report", "backend", "record"]

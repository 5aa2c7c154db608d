"""Environment variables."""

import functools
import os
import re

from tilewright.core.errors import invalid

FPMATH_MODES = ("strict", "tf32", "bf16", "f16", "any")


def setting(name: str) -> str:
    """TILEWRIGHT_<name> wins over oneDNN's two spellings, so that either library can be steered alone."""
    values = (os.environ.get(prefix + name) for prefix in ("TILEWRIGHT_", "ONEDNN_", "DNNL_"))
    return next(filter(None, values), "").strip()


@functools.cache
def default_fpmath() -> str:
    mode = setting("DEFAULT_FPMATH_MODE") or "strict"
    if mode.lower() not in FPMATH_MODES:
        raise invalid("ONEDNN_DEFAULT_FPMATH_MODE", "one of " + ", ".join(FPMATH_MODES).upper(), mode)
    return mode.lower()


def number(name: str, default: int) -> int:
    if not (text := setting(name)):
        return default
    if not re.fullmatch("[0-9]{1,18}", text):
        raise invalid(f"ONEDNN_{name}", "a whole number", text)
    return int(text)

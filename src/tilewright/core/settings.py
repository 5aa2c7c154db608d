"""Environment variables, and the log that one of them turns on."""

import functools
import os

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


def note(message: str) -> None:
    if setting("VERBOSE").lower() not in ("", "0", "none", "error"):
        print(f"onednn_verbose,v1,common,info,{message}", flush=True)

"""Environment variables, and the log that one of them turns on."""

import os


def setting(name: str) -> str:
    """TILEWRIGHT_<name> wins over oneDNN's two spellings, so that either library can be steered alone."""
    values = (os.environ.get(prefix + name) for prefix in ("TILEWRIGHT_", "ONEDNN_", "DNNL_"))
    return next(filter(None, values), "").strip()


def note(message: str) -> None:
    if setting("VERBOSE").lower() not in ("", "0", "none", "error"):
        print(f"onednn_verbose,v1,common,info,{message}", flush=True)

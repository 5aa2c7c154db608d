"""Environment variables. Under oneDNN's names no value stops a program, since none would stop oneDNN."""

import functools
import os
import re
import sys

from tilewright.core.errors import invalid

FPMATH_MODES = ("strict", "tf32", "bf16", "f16", "any")


def setting(name: str) -> str:
    """TILEWRIGHT_<name> wins over oneDNN's two spellings, so that either library can be steered alone."""
    values = (os.environ.get(prefix + name) for prefix in ("TILEWRIGHT_", "ONEDNN_", "DNNL_"))
    return next(filter(None, values), "").strip()


def ignore_invalid(name: str, expected: str) -> None:
    """Ignores an invalid value, except under our own prefix, where it cannot be meant for oneDNN and is an error."""
    if value := os.environ.get(f"TILEWRIGHT_{name}"):
        raise invalid(f"TILEWRIGHT_{name}", expected, value)


def cannot_write(name: str, error: OSError) -> None:
    """For a file that the variable asks for, which the program then goes without."""
    ignore_invalid(name, f"a file that can be written ({error.filename}: {error.strerror})")
    _say_once(f"tilewright: ONEDNN_{name}: cannot write its file: {error.strerror}")


@functools.cache
def _say_once(text: str) -> None:
    print(text, file=sys.stderr)


@functools.cache
def default_fpmath() -> str:
    mode = setting("DEFAULT_FPMATH_MODE").lower() or "strict"
    if mode in FPMATH_MODES:
        return mode
    ignore_invalid("DEFAULT_FPMATH_MODE", "one of " + ", ".join(FPMATH_MODES).upper())
    return "strict"


def number(name: str, default: int) -> int:
    text = setting(name)
    if text and not re.fullmatch("[0-9]{1,18}", text):
        ignore_invalid(name, "a whole number")
    return leading_number(text, default)


def leading_number(text: str, default: int) -> int:
    """As C's `atoi` finds it, whatever follows."""
    found = re.match(r"\s*\+?([0-9]{1,18})", text)
    return int(found[1]) if found else default

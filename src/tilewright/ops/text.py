"""The bytes of users' files, as text."""

import io
import json
from typing import BinaryIO, TextIO


def as_text(file: BinaryIO, errors: str = "replace") -> TextIO:
    """UTF-8, or UTF-16 as PowerShell writes it, with any line ends. An invalid byte becomes U+FFFD."""
    buffered = io.BufferedReader(file)  # type: ignore[type-var]
    head = buffered.peek(4)[:4].replace(b"\0\0\0\0", b"")  # a log that was truncated in place starts with zeros
    return io.TextIOWrapper(buffered, json.detect_encoding(head), errors)

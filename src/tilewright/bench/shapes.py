"""Parsers for problems: dims such as `2x16x7x7`, and descriptors such as `ic3oc16_ih5kh3`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.bench.values import Shape, natural, real, sizes

_PAIR = r"([a-z]+)((?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"
_NEUTRAL = {"s": 1, "p": 0, "d": 0}  # these alone do not make an axis


def dims(text: str, *counts: int) -> tuple[Shape, ...]:
    """The shapes of several tensors. Those of lower rank gain trailing ones."""
    shapes = [sizes(part) for part in text.split(":")]
    if counts and len(shapes) not in counts:
        raise ValueError(f"expected {' or '.join(map(str, counts))} shapes separated by ':', got {len(shapes)}")
    rank = max(map(len, shapes))
    return tuple(shape + (1,) * (rank - len(shape)) for shape in shapes)


def broadcast(*shapes: Shape) -> Shape:
    spans = [set(column) - {1} or {1} for column in zip(*shapes)]
    if any(len(span) > 1 for span in spans):
        raise ValueError(f"the sizes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(span.pop() for span in spans)


def descriptor(
    text: str, plain: Mapping[str, float | None], spatial: str
) -> tuple[dict[str, Any], list[dict[str, int]]]:
    """The `plain` keys (a default of None: required), and for each spatial axis its keys out of `spatial`."""
    known = [*plain, *(letter + axis for letter in spatial for axis in "dhw")]
    # No second try at a pair, or each `e1` would be tried both as an exponent and as a key.
    if not re.fullmatch(f"(?>_?{_PAIR})+_?", text):
        raise ValueError(f"expected a problem: keys out of {' '.join(known)}, each followed by a number")
    pairs = re.findall(_PAIR, text)
    given: dict[str, Any] = {key: (real if isinstance(plain.get(key), float) else natural)(n) for key, n in pairs}
    if unknown := [key for key in given if key not in known]:
        raise ValueError(f"unknown key {unknown[0]!r}: expected one of {' '.join(known)}")
    if missing := [key for key, default in plain.items() if default is None and key not in given]:
        raise ValueError(f"{missing[0]} is missing")
    found = ({letter: given[letter + axis] for letter in spatial if letter + axis in given} for axis in "dhw")
    d, h, w = ({} if keys.items() <= _NEUTRAL.items() else keys for keys in found)
    if d and bool(h) != bool(w):
        raise ValueError("with keys for d, give keys for both h and w, or for neither")
    axes = [d, h or d, w or d] if d else [h, w or h] if h else [w] if w else []
    return {key: default for key, default in plain.items() if default is not None} | given, axes


@dataclass(frozen=True)
class Axis:
    """A window sliding along one spatial axis. `dilation` is 1 when dense, as in the public API."""

    size: int
    out: int
    kernel: int
    stride: int
    dilation: int
    padding: tuple[int, int]

    def taps(self) -> int:
        """How many taps fall inside the source, at all output positions together."""
        starts = np.arange(self.out) * self.stride - self.padding[0]
        first, end = (np.clip(-((starts - edge) // self.dilation), 0, self.kernel) for edge in (0, self.size))
        return int((end - first).sum())


def windows(axes: list[dict[str, int]], transposed: bool = False) -> list[Axis]:
    """Deduces each axis's missing output size or padding. A deconvolution gets the convolution that it transposes."""
    if not axes or any("i" not in keys or "k" not in keys for keys in axes):
        raise ValueError("each spatial axis needs its input and kernel sizes, as in ih7kh3")
    return [_window(_exchanged(keys) if transposed else keys) for keys in axes]


def _exchanged(keys: dict[str, int]) -> dict[str, int]:
    extent = (keys["k"] - 1) * (keys.get("d", 0) + 1) + 1
    out = keys.get("o", (keys["i"] - 1) * keys.get("s", 1) + extent - 2 * keys.get("p", 0))
    if out <= 0:
        raise ValueError(f"the output size must be positive, but is {out}")
    return keys | {"i": out, "o": keys["i"]}


def _window(keys: dict[str, int]) -> Axis:
    size, kernel, stride, dilation = keys["i"], keys["k"], keys.get("s", 1), keys.get("d", 0) + 1
    if not kernel or not stride:
        raise ValueError("kernel sizes and strides must be positive")
    extent = (kernel - 1) * dilation + 1
    out = keys.get("o", int((size - extent + 2 * keys.get("p", 0)) / stride) + 1)
    if out <= 0:
        raise ValueError(f"the output size must be positive, but is {out}")
    total = (out - 1) * stride - size + extent
    before = keys.get("p", int(total / 2) if "o" in keys else 0)
    return Axis(size, out, kernel, stride, dilation, (before, total - before))

"""The options of `--graph`."""

import re
from typing import NamedTuple

from tilewright.bench import attributes, values
from tilewright.bench.problem import Driver, Option
from tilewright.bench.values import Parser, Shape, T
from tilewright.graph.kinds import KINDS
from tilewright.graph.tensor import PROPERTIES

_dtype = values.choice(f"{values.TYPES} s64 boolean")


class InputShape(NamedTuple):
    shape: Shape | None  # None keeps the file's
    strides: Shape | None = None
    tag: str | None = None


def _by_id(parse: Parser[T]) -> Parser[dict[int, T]]:
    def parse_all(text: str) -> dict[int, T]:
        found: dict[int, T] = {}
        for entry in filter(None, re.split(r"(?<![0-9][eE])\+|\+(?=[0-9]+:)", text)):  # 1e+5 is one number
            id, colon, value = entry.partition(":")
            if not colon:
                raise ValueError(f"expected ID:VALUE, got {entry!r}")
            if values.natural(id) in found:
                raise ValueError(f"id {id} comes twice")
            found[int(id)] = parse(value)
        return found

    return parse_all


def _input_shape(text: str) -> InputShape:
    shape, star, layout = text.partition("*")
    sizes = () if shape == "-" else values.sizes(shape) if shape or not star else None
    if layout.isalpha():
        return InputShape(sizes, tag=values.tag(layout))
    return InputShape(sizes, values.sizes(layout) if star else None)


def _attributes(text: str) -> dict[str, str]:
    """The values stay text, until the op's kind tells their types."""
    pairs = [entry.partition(":") for entry in text.split("*")]
    if not all(name and value for name, _, value in pairs):
        raise ValueError(f"expected NAME:VALUE, joined by '*', got {text!r}")
    return {name: value for name, _, value in pairs}


def _types(text: str) -> dict[int, str] | str | None:
    return _by_id(_dtype)(text) if ":" in text else values.optional_dtype(text or "undef")


_OPTIONS = {
    "mb": Option(values.natural, "0"),
    "in-shapes": Option(_by_id(_input_shape), update="unless empty"),
    "op-attrs": Option(_by_id(_attributes), update="unless empty"),
    "dt": Option(_types),
    "op-kind": Option(_by_id(values.choice(" ".join(KINDS)))),
    "tensor-property": Option(_by_id(values.choice(" ".join(PROPERTIES)))),
    "attr-fpmath": Option(lambda text: text and attributes.fpmath(text), update="append"),
    "expected-n-partitions": Option(values.natural, "1"),
}
GRAPH = Driver("graph", _OPTIONS, parse=str, case=None)

"""The attributes of ops, with oneDNN's types."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from tilewright.core.dims import is_integer
from tilewright.core.errors import invalid
from tilewright.core.memory import as_float

REQUIRED: Any = ...
TYPES = {
    "bool": "true or false",
    "s64": "a 64-bit integer",
    "f32": "a number",
    "string": "a string",
    "s64[]": "a list of 64-bit integers",
    "f32[]": "a list of numbers",
}


class Attribute(NamedTuple):
    """With a default of None, it may be absent."""

    type: str
    default: Any = REQUIRED
    choices: tuple[str, ...] = ()

    def read(self, value: Any, where: str) -> Any:
        """In its normal form, in which a list is a tuple."""
        given = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        is_list, element = isinstance(given, tuple | list), self.type.removesuffix("[]")
        items = given if is_list else [given]
        if is_list != (element != self.type) or not all(_is_a(element, item) for item in items):
            raise invalid(where, TYPES[self.type], value)
        if self.choices and given not in self.choices:
            raise invalid(where, f"one of {', '.join(self.choices)}", value)
        convert: Any = {"bool": bool, "s64": int, "f32": lambda item: as_float(item, where), "string": str}[element]
        return tuple(map(convert, items)) if is_list else convert(given)


def one_of(default: str, *others: str) -> Attribute:
    return Attribute("string", default, (default, *others))


def attribute_for(value: Any) -> Attribute:
    """For an op of an unknown kind, whose values alone tell their types."""
    given = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(given, tuple | list):
        return Attribute("s64[]" if all(map(is_integer, given)) else "f32[]")
    return Attribute({bool: "bool", int: "s64", float: "f32"}.get(type(given), "string"))


def _is_a(element: str, item: Any) -> bool:
    if element == "bool":
        return isinstance(item, int) and item in (0, 1)
    if element == "s64":
        return is_integer(item) and -(1 << 63) <= item < 1 << 63
    return isinstance(item, numbers.Real if element == "f32" else str)

"""Parsers for the values of options. Each raises a ValueError that says what it expected."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from tilewright.core.desc import MAX_RANK

T = TypeVar("T")
Parser = Callable[[str], T]
Shape = tuple[int, ...]


def lookup(meanings: Mapping[str, T], prefix: str = "") -> Parser[T]:
    """A word in any letter case, with or without its `prefix`."""
    lowered = {name.lower(): meaning for name, meaning in meanings.items()}

    def parse(text: str) -> T:
        if (name := text.lower().removeprefix(prefix)) not in lowered:
            raise ValueError(f"expected one of {', '.join(meanings)}; got {text!r}")
        return lowered[name]

    return parse


def choice(names: str, prefix: str = "") -> Parser[str]:
    return lookup({name: name for name in names.split()}, prefix)


def several(parse: Parser[T], count: int, *, shared: bool = True) -> Parser[tuple[T, ...]]:
    """One value per tensor, separated by colons; where `shared`, a single one serves them all."""

    def parse_all(text: str) -> tuple[T, ...]:
        parts = text.split(":")
        if shared and len(parts) == 1:
            parts *= count
        if len(parts) != count:
            raise ValueError(f"expected {'1 or ' * shared}{count} values separated by ':', got {text!r}")
        return tuple(map(parse, parts))

    return parse_all


def any_number(parse: Parser[T]) -> Parser[tuple[T, ...]]:
    return lambda text: tuple(map(parse, text.split(":")))


def fields(text: str, *layout: tuple[Parser[Any], Any], separator: str = ":") -> list[Any]:
    """Positional fields, each given as (parser, default). A default of `...` makes the field required."""
    parts = text.split(separator)
    if len(parts) > len(layout):
        raise ValueError(f"expected at most {len(layout)} fields in {text!r}")
    parts += [""] * (len(layout) - len(parts))
    return [parse(part) if part or default is ... else default for part, (parse, default) in zip(parts, layout)]


def integer(text: str) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,40}", text) or abs(int(text)) >= 1 << 64:
        raise ValueError(f"expected an integer of at most 64 bits, got {text!r}")
    return int(text)


def natural(text: str) -> int:
    if (value := integer(text)) < 0:
        raise ValueError(f"expected a number that is not negative, got {text!r}")
    return value


def positive(text: str) -> int:
    if (value := integer(text)) <= 0:
        raise ValueError(f"expected a positive number, got {text!r}")
    return value


def real(text: str) -> float:
    """Rounded to f32, as oneDNN holds it, so that the kernel and the reference see one value."""
    try:
        with np.errstate(over="ignore"):
            return float(np.float32(text))
    except ValueError:
        raise ValueError(f"expected a number, got {text!r}") from None


def sizes(text: str) -> Shape:
    if not re.fullmatch(r"[0-9]+(x[0-9]+)*", text):
        raise ValueError(f"expected sizes such as 2x16x7x7, got {text!r}")
    if text.count("x") >= MAX_RANK:
        raise ValueError(f"expected at most {MAX_RANK} axes, got {text!r}")
    return tuple(map(integer, text.split("x")))


def strides(text: str) -> Shape | None:
    return sizes(text) if text else None


def tag(text: str) -> str:
    if not re.fullmatch(r"[a-zA-Z]+([0-9]+[a-z])*", text):
        raise ValueError(f"expected a format tag such as any, abx, nhwc or aBx16b, got {text!r}")
    return text


def regex(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"expected a regular expression: {error}") from None


def words(text: str) -> tuple[str, ...]:
    return tuple(filter(None, text.split(",")))


TYPES = "f64 f32 bf16 f16 f8_e5m2 f8_e4m3 f4_e2m1 e8m0 s32 s8 u8 s4 u4"
DROPPED_TYPE = "f4_e3m0"  # oneDNN has deprecated it. Its problems are skipped, so that a file's others still run.
_TYPES = {name: name for name in (*TYPES.split(), DROPPED_TYPE, "undef")}
dtype = lookup(_TYPES)
optional_dtype = lookup({**_TYPES, "undef": None})
boolean = lookup({"true": True, "false": False, "1": True, "0": False})
direction = choice("FWD_B FWD_D FWD_I BWD_D BWD_W BWD_WB BWD_DW")

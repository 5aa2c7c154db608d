"""What the script, the drivers and the runner exchange."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from tilewright.bench.attributes import Mask
from tilewright.bench.check import Tolerance
from tilewright.bench.data import Tensor
from tilewright.bench.values import Parser, Shape

MAX_ALTERNATIVES = 1024


class SkipProblem(Exception):
    """A product of options that means nothing, and is skipped."""


class FailProblem(Exception):
    """A problem has failed before any value is compared."""


class Setting(NamedTuple):
    text: str
    value: Any


@dataclass(frozen=True)
class Option:
    parse: Parser[Any]
    default_text: str = ""
    product: bool = True  # commas separate alternatives
    needs: str | None = None  # an option without which this one is not iterated
    displaces: str | None = None  # an option that a new value of this one sets back to its default
    update: Literal["replace", "unless empty", "append"] = "replace"  # what a new value does to the old

    @cached_property
    def default(self) -> Setting:
        return Setting(self.default_text, self.parse(self.default_text))

    def read(self, text: str, old: list[Setting]) -> list[Setting]:
        if not text and self.update == "unless empty":
            return old
        items = text.split(",") if self.product else [text]
        kept = old if self.update == "append" and old != [self.default] else []
        if len(kept) + len(items) > MAX_ALTERNATIVES:
            raise ValueError(f"expected a list of at most {MAX_ALTERNATIVES} values")
        return kept + [Setting(item, self.parse(item)) if item else self.default for item in items]


@dataclass(frozen=True)
class Case:
    """A problem in the library's terms, before attributes.

    `call` takes the inputs in order, and the keywords that all operations share. The inputs have benchdnn's names.
    """

    call: Callable[..., Any]
    inputs: Mapping[str, Tensor]
    dst: Tensor
    tolerance: Tolerance
    operations: int = 0  # floating-point operations in one run
    masks: Mapping[str, Mapping[Mask, int]] = field(default_factory=dict)  # per input or "post", special policies
    scales_result: bool = False  # oneDNN applies the source's scale after the operation
    row_groups: Shape = ()  # the sizes of a grouped matmul's groups of rows
    extras: Mapping[str, tuple[Tensor, Tolerance]] = field(default_factory=dict)  # `call` returns them after `dst`


@dataclass(frozen=True)
class Driver:
    name: str
    options: Mapping[str, Option]
    parse: Parser[Any]  # of a problem, without its name
    case: Callable[["Problem"], Case] | None  # None where the problems are files, and take no attributes


@dataclass(frozen=True)
class Problem:
    driver: Driver
    options: Mapping[str, Any]  # global ones too
    shape: Any
    name: str
    line: str  # the arguments that reproduce it
    texts: Mapping[str, str]  # the options as they were written

    @property
    def is_checked(self) -> bool:
        return self["mode"] not in ("R", "F", "B") and "M" not in self["mode-modifier"]

    def __getitem__(self, option: str) -> Any:
        return self.options[option]

"""Turns the token stream into problems: options change the state, and a problem runs for their product."""

import bisect
import difflib
import itertools
import math
import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tilewright.bench import tokens
from tilewright.bench.drivers import DRIVERS
from tilewright.bench.options import FILTERS, GLOBAL, IGNORED, OLD_NAMES, SHARED, THREADS, UNMEASURED, old_types
from tilewright.bench.problem import Driver, Option, Problem, Setting
from tilewright.bench.tokens import Token, UsageError

State = Mapping[str, list[Setting]]
MAX_PROBLEMS, MAX_SEARCHED = 10**10, 10**7  # --match must spell out each problem, and --sample need not
_DRIVER_NAMES = ", ".join(f"--{name}" for name in DRIVERS)


@dataclass(frozen=True)
class _Entry:
    """A problem token, and the state that it met."""

    driver: Driver
    state: State
    text: str
    shape: Any
    name: str

    @cached_property
    def _axes(self) -> list[list[dict[str, Setting]]]:
        """The lists of the product. An option that needs another shares that one's list."""
        options = _options(self.driver)
        axes = {name: [{name: setting} for setting in self.state[name]] for name in options}
        for name, option in options.items():
            if needed := option.needs:
                own, absent = axes.pop(name), options[needed].default.value
                axes[needed] = [
                    first | second
                    for first in axes[needed]
                    for second in ([{name: option.default}] if first[needed].value == absent else own)
                ]
        return list(axes.values())

    @cached_property
    def kept(self) -> Sequence[int]:
        """The places in the product that `--match` leaves."""
        places, match = range(math.prod(map(len, self._axes))), self.state["match"][0].value
        if not match.pattern or self.driver.name == "rnn":  # as in benchdnn
            return places
        return [place for place in places if match.search(self.problem(place).line)]

    def problem(self, place: int) -> Problem:
        chosen = {name: self.state[name][0] for name in (*GLOBAL, *FILTERS)}
        for axis in reversed(self._axes):
            place, index = divmod(place, len(axis))
            chosen |= axis[index]
        shown = {"engine": GLOBAL["engine"], **_options(self.driver)}
        changed = (name for name, option in shown.items() if chosen[name].value != option.default.value)
        line = " ".join([f"--{self.driver.name}", *(f"--{name}={chosen[name].text}" for name in changed), self.text])
        values = {name: setting.value for name, setting in chosen.items()}
        texts = {name: setting.text for name, setting in chosen.items()}
        return Problem(self.driver, values, self.shape, self.name, line, texts)


class Script:
    """A whole command line, read before anything runs, so that a mistake on its last line shows at once."""

    def __init__(self, arguments: Iterable[str]) -> None:
        self._driver: Driver | None = None
        self._state: State = _defaults(GLOBAL)
        self._entries: list[_Entry] = []
        self._problems = self._searched = 0
        self.unmeasured: set[str] = set()  # the options that would change benchdnn's times, and not ours
        late: Token | None = None  # typed after the last problem, and so for none
        for token in self._whole_lists([*tokens.stream(arguments, DRIVERS)]):  # the limits on files are met first
            state, count = self._state, len(self._entries)
            try:
                self._read(token.text)
            except ValueError as error:
                raise UsageError(token, error) from None
            if len(self._entries) > count:
                late = None
            elif count and token.place == Token.place and token.text != "--reset":
                late = token if {**self._state, "sample": state["sample"]} != state else late
        if not self._driver:
            raise UsageError(Token("--DRIVER"), f"missing: expected one of {_DRIVER_NAMES}")
        if late:
            raise UsageError(late, "no problem follows: an option applies only to the problems after it")

    def __iter__(self) -> Iterator[tuple[int, Problem]]:
        """The problems to run. Each keeps its index, whichever others `--start` and `--sample` leave out."""
        starts = [0, *itertools.accumulate(len(entry.kept) for entry in self._entries)]
        indices: Sequence[int] = range(starts[-1])
        if 0 < (size := self._state["sample"][0].value) < starts[-1]:
            indices = sorted(random.Random(0).sample(indices, size))
        for index in indices:
            entry = self._entries[number := bisect.bisect(starts, index) - 1]
            if index >= entry.state["start"][0].value:
                yield index, entry.problem(entry.kept[index - starts[number]])

    def _local_options(self) -> dict[str, Option]:
        return _options(self._driver) | FILTERS if self._driver else {}

    def _whole_lists(self, stream: list[Token]) -> Iterator[Token]:
        """Joins a list that was typed with spaces around its commas."""
        held = stream[:1]
        for token in stream[1:]:
            if self._continues(held[0], token):
                held[0] = held[0].joined(token.text)
            else:
                yield held[0]
                held[0] = token
        yield from held

    def _continues(self, option: Token, word: Token) -> bool:
        """To benchdnn a last comma adds the default, and the next word is a problem. So it stays, where it is one."""
        if not re.match("--[^=]*=", option.text) or re.match("--|-v", word.text):
            return False
        if not option.text.endswith(","):
            return word.text.startswith(",")
        if not _is_accepted(self._problem, word.text):
            return True
        if _is_accepted(self._changed, option.text + word.text):
            ways = "remove the space for a value; for a problem, put the list's empty item first"
            raise UsageError(word, f"this may be a value of {option.text} or a problem: {ways}")
        return False

    def _read(self, text: str) -> None:
        if text.startswith("--case=") or not text.startswith("-"):
            self._add_problem(text)
        elif text[2:] in DRIVERS and text.startswith("--"):
            if self._driver not in (None, DRIVERS[text[2:]]):
                raise ValueError("a run has one driver")
            self._driver = DRIVERS[text[2:]]
            self._state = {**_defaults(self._local_options()), **self._state}
        elif text == "--reset":
            self._state = {**self._state, **_defaults(self._local_options())}
        else:
            self._state = self._changed(text)
            self.unmeasured |= UNMEASURED & {text[2:].partition("=")[0]}

    def _changed(self, text: str) -> State:
        name, equals, value = re.sub("^-v", "--verbose=", text).removeprefix("--").partition("=")
        name, options = OLD_NAMES.get(name, name), GLOBAL | self._local_options()
        if name == "cfg" and name not in options and "dt" in options:
            name, value = "dt", ",".join(map(old_types, value.split(",")))
        if name in IGNORED:
            return self._state
        if name not in options:
            if not self._driver:
                raise ValueError(f"expected a global option or a driver: {_DRIVER_NAMES}")
            hint = "".join(f"; did you mean --{close}?" for close in difflib.get_close_matches(name, options, 1))
            raise ValueError(f"not an option of --{self._driver.name}{hint}")
        if not equals:
            raise ValueError(f"expected --{name}=VALUE")
        displaced = {other: [options[other].default]} if (other := options[name].displaces) else {}
        return {**self._state, **displaced, name: options[name].read(value, self._state[name])}

    def _problem(self, text: str) -> _Entry:
        if not self._driver:
            raise ValueError(f"expected a driver before the first problem: {_DRIVER_NAMES}")
        if text.startswith("--case=") != (self._driver.case is None):
            raise ValueError("--case=FILE.json is the problem of --graph, and of no other driver")
        if self._driver.case is None:
            shape, name = text.removeprefix("--case="), ""
        else:
            body, _, name = text.partition("n")
            shape = self._driver.parse(body.removesuffix("_"))
        return _Entry(self._driver, self._state, text, shape, name.strip('"'))

    def _add_problem(self, text: str) -> None:
        self._entries.append(self._problem(text))
        count = math.prod(map(len, self._state.values()))
        self._problems += count
        self._searched += count * bool(self._state["match"][0].value.pattern)
        if self._problems > MAX_PROBLEMS or self._searched > MAX_SEARCHED:
            raise ValueError(f"expected lists that make at most {MAX_PROBLEMS} problems, {MAX_SEARCHED} under --match")


def _is_accepted(read: Callable[[str], object], text: str) -> bool:
    try:
        read(text)
    except ValueError:
        return False
    return True


def _options(driver: Driver) -> dict[str, Option]:
    return {**driver.options, **(SHARED if driver.case else THREADS)}


def _defaults(options: Mapping[str, Option]) -> State:
    return {name: [option.default] for name, option in options.items()}

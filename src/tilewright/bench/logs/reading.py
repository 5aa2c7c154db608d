"""Finds the entries of a verbose log among a program's other output, and adds up their times."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

from tilewright.ops.text import as_text

MAX_LINE = 1 << 20  # characters. A longer line is read in pieces, so that no file can fill the memory.
_MARKER = re.compile(r"(?:onednn|dnnl|mkldnn)_verbose,")
_HEAD = re.compile(r"(v[0-9]+,)?(?:[0-9]+(?:[.,][0-9]+)?,)?(?:(primitive|graph|ukernel|common),)?([\w:]*),?")
_PROBLEM = re.compile(r"[a-z]{0,2}[0-9]")  # how one starts, and nothing auxiliary does
# C prints a decimal comma where the locale has one.
_TIME = re.compile(r"(?P<whole>[0-9]{1,15})(?:[.,](?P<fraction>[0-9]+))?(?:[eE][-+][0-9]{2})?")
_UNFINISHED = re.compile(r"[.,:x]?[0-9]|e[-+]|[.e]\s*$")
_CREATION = re.compile(r"create|(create|compile):\w*(cache_\w+|from_cache_blob)")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class Entry(NamedTuple):
    """The fields of a line. A graph's partition has its ops as its problem."""

    engine: str
    kind: str
    implementation: str
    propagation: str
    tensors: str
    attributes: str
    auxiliary: str
    problem: str


@dataclass
class Total:
    calls: int = 0
    milliseconds: float = 0

    def add(self, other: "Total") -> None:
        self.calls += other.calls
        self.milliseconds += other.milliseconds


@dataclass
class Log:
    """oneDNN also logs the primitives that a partition runs, so the two are never added up."""

    executions: dict[Entry, Total] = field(default_factory=dict)
    creations: dict[Entry, Total] = field(default_factory=dict)
    partitions: dict[Entry, Total] = field(default_factory=dict)
    compilations: dict[Entry, Total] = field(default_factory=dict)
    damaged: int = 0
    first_damaged: int = 0  # its line's number


def read(file: BinaryIO) -> Log:
    log, fewest = Log(), math.inf  # of the digits in a time
    for number, text in _marked(file):
        head = _HEAD.match(text)
        assert head
        version, api, event = head.groups()
        fields = text[head.end() :].split(",")
        if api in ("common", "ukernel") or (event != "exec" and not _CREATION.fullmatch(event) and fields[0].strip()):
            continue
        entry, rest = _partition(fields) if api == "graph" else _primitive(fields, is_old=not (version or api))
        if (time := _TIME.match(rest)) and not _is_cut(time, fewest):
            tables = (log.partitions, log.compilations) if api == "graph" else (log.executions, log.creations)
            tables[event != "exec"].setdefault(entry, Total()).add(Total(1, float(time[0].replace(",", "."))))
            fewest = min(fewest, _digits(time))
        else:
            log.damaged, log.first_damaged = log.damaged + 1, log.first_damaged or number
    return log


def _marked(file: BinaryIO) -> Iterator[tuple[int, str]]:
    """What follows each marker, and its line's number."""
    text, number = as_text(file), 1
    while line := text.readline(MAX_LINE):
        if "_verbose," in line:
            yield from ((number, part) for part in _MARKER.split(_COLOUR.sub("", line))[1:])
        number += line.endswith("\n")


def _primitive(fields: list[str], is_old: bool) -> tuple[Entry, str]:
    """The entry, and the text from its time on."""
    if is_old and not re.match("[cg]pu", fields[0]):  # MKL-DNN 0.x
        fields = ["cpu", *fields[:4], "", *fields[4:]]
    elif len(fields) > 6 and _PROBLEM.match(fields[6]):  # 1.0 has no attributes, and an early gemm_api no auxiliary
        fields.insert(6 if fields[1] == "gemm_api" else 5, "")
    return Entry(*map(str.strip, [*fields, *[""] * 8][:8])), ",".join(fields[8:])


def _partition(fields: list[str]) -> tuple[Entry, str]:
    engine, id, kind, ops, _, tensors, fpmath, implementation, *rest = fields + [""] * (9 - len(fields))
    timed = rest if rest[0][:1].isdecimal() else rest[1:]  # the implementation's field came late
    return Entry(*map(str.strip, (engine, kind, implementation, "", tensors, fpmath, id, ops))), ",".join(timed)


def _is_cut(time: re.Match[str], fewest: float) -> bool:
    if after := time.string[time.end() :]:  # the line's end, or another program's output, but no more of a number
        return bool(_UNFINISHED.match(after) or (after.strip() == "," and not time["fraction"]))
    # An editor may drop the last line's end. A whole time then has no last zero, and seldom so few digits.
    has_last_zero = time.end("fraction") == time.end() and time[0].endswith("0")
    return has_last_zero or (fewest < math.inf and _digits(time) < min(fewest, 4))


def _digits(time: re.Match[str]) -> int:
    return len((time["whole"] + (time["fraction"] or "")).lstrip("0"))

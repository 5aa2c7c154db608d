"""Finds the entries of a verbose log among a program's other output, and adds up their times."""

import codecs
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

MAX_LINE = 1 << 20  # characters. A longer line is read in pieces, so that no file can fill the memory.
_MARKER = re.compile(r"(?:onednn|dnnl|mkldnn)_verbose,")
_HEAD = re.compile(r"(v[0-9]+,)?(?:[0-9]+(?:\.[0-9]*)?,)?(?:(primitive|graph|ukernel|common),)?([\w:]*),?")
_TIME = re.compile(r"[0-9]{1,15}(\.[0-9]*)?(e[-+]?[0-9]{1,2})?")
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
    log = Log()
    for number, line in _lines(file):
        for text in _MARKER.split(_COLOUR.sub("", line))[1:] if "_verbose," in line else ():
            head = _HEAD.match(text)
            assert head
            version, api, event = head.groups()
            fields = text[head.end() :].split(",")
            if api in ("common", "ukernel") or (
                event != "exec" and not _CREATION.fullmatch(event) and fields[0].strip()
            ):
                continue
            if found := _entry(fields, api == "graph", is_old=not (version or api)):
                tables = (log.partitions, log.compilations) if api == "graph" else (log.executions, log.creations)
                tables[event != "exec"].setdefault(found[0], Total()).add(Total(1, found[1]))
            else:
                log.damaged, log.first_damaged = log.damaged + 1, log.first_damaged or number
    return log


def _entry(fields: list[str], is_graph: bool, is_old: bool) -> tuple[Entry, float] | None:
    """Whatever follows the time is another program's."""
    if is_graph:  # the implementation's field came late
        engine, id, kind, ops, _, tensors, fpmath, implementation, *rest = fields + [""] * (10 - len(fields))
        timed = rest[0] if _TIME.match(rest[0]) else rest[1]
        fields = [engine, kind, implementation, "", tensors, fpmath, id, ops, timed]
    elif is_old and len(fields) == 7 and not re.match("[cg]pu", fields[0]):  # MKL-DNN 0.x
        fields = ["cpu", *fields[:4], "", *fields[4:]]
    elif is_old and len(fields) == 8 and re.match("(num|alg|flags|axis):", fields[5]):  # 1.0, without attributes
        fields.insert(5, "")
    if len(fields) < 9 or not (time := _TIME.match(fields[8])):
        return None
    return Entry(*map(str.strip, fields[:8])), float(time[0])


def _lines(file: BinaryIO) -> Iterator[tuple[int, str]]:
    """PowerShell redirects output as UTF-16."""
    buffered = io.BufferedReader(file)  # type: ignore[type-var]
    is_wide = buffered.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text, number = io.TextIOWrapper(buffered, "utf-16" if is_wide else "utf-8", errors="replace"), 1
    while line := text.readline(MAX_LINE):
        yield number, line
        number += line.endswith("\n")

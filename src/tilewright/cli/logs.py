"""`tilewright report`: where a log's time went."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from tilewright.bench.logs.commands import NoCommand, command
from tilewright.bench.logs.reading import Entry, Log, Total, read
from tilewright.bench.values import T
from tilewright.compiler.report import table
from tilewright.core.errors import InvalidArgument, printable

_WIDEST = 120  # of one field's text


def show_log(path: Path, top: int | None, commands_only: bool, echo: Callable[[str], object]) -> None:
    try:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
            log = read(file)
    except OSError as error:
        raise InvalidArgument(f"report: cannot read {path}: {error.strerror}") from None
    entries = log.executions or log.creations
    if not entries and not log.partitions and not log.compilations:
        damage = f", only {_count(log.damaged, 'damaged one')}" * bool(log.damaged)
        raise InvalidArgument(f"report: {path} has no line that ONEDNN_VERBOSE=1 makes a program print{damage}")
    if commands_only:
        lines = [*dict.fromkeys(_command(entry) for entry, _ in _ranked(entries)[:top])]
    else:
        lines = [*_summary(log), *_entries(entries, top), *_partitions(log.partitions, top)]
    for line in lines:
        echo(line)


def _summary(log: Log) -> Iterator[str]:
    for entries, what in (
        (log.executions, "execution"),
        (log.creations, "creation"),
        (log.partitions, "partition execution"),
        (log.compilations, "partition compilation"),
    ):
        if entries:
            total = _sum(entries)
            yield f"{_count(total.calls, what)}, {len(entries)} distinct: {total.milliseconds:.3f} ms"
    if log.damaged:
        yield f"Left out: {_count(log.damaged, 'line')} cut short or damaged, from line {log.first_damaged}"


def _entries(entries: Mapping[Entry, Total], top: int | None) -> Iterator[str]:
    if not entries:
        return
    whole, kinds = _sum(entries), defaultdict[str, Total](Total)
    for entry, total in entries.items():
        kinds[entry.kind].add(total)
    rows = [[str(n), _shown(kind), *_figures(total, whole)] for n, (kind, total) in enumerate(_ranked(kinds), 1)]
    yield from ("", table(["", "Primitive", "ms", "Share", "Calls"], rows, numeric_from=2))
    for entry, total in _ranked(entries)[:top]:
        yield from ("", _heading(total, whole, entry.kind, entry.implementation), _command(entry))


def _partitions(entries: Mapping[Entry, Total], top: int | None) -> Iterator[str]:
    whole = _sum(entries)
    for entry, total in _ranked(entries)[:top]:
        yield from ("", _heading(total, whole, "partition", entry.auxiliary, entry.kind, entry.problem))
    if entries:
        yield from ("", "ONEDNN_GRAPH_DUMP=subgraph saves each partition, for bench --graph --case=FILE.")


def _heading(total: Total, whole: Total, *words: str) -> str:
    time, share, _ = _figures(total, whole)
    return f"# {time} ms, {share}, {_count(total.calls, 'call')}: {' '.join(map(_shown, words))}"


def _command(entry: Entry) -> str:
    try:
        return " ".join(["tilewright", "bench", *command(entry)])
    except NoCommand as reason:
        return f"# No bench line for {_shown(entry.kind)} {_shown(entry.problem)}: {_shown(str(reason))}"


def _ranked(entries: Mapping[T, Total]) -> list[tuple[T, Total]]:
    return sorted(entries.items(), key=lambda pair: -pair[1].milliseconds)


def _sum(entries: Mapping[Entry, Total]) -> Total:
    return Total(sum(each.calls for each in entries.values()), sum(each.milliseconds for each in entries.values()))


def _figures(total: Total, whole: Total) -> list[str]:
    return [f"{total.milliseconds:.3f}", f"{total.milliseconds / (whole.milliseconds or 1):.1%}", str(total.calls)]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _shown(text: str) -> str:
    return printable(text[:_WIDEST]) + "..." * (len(text) > _WIDEST)

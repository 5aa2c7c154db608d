"""Results as text: lines for the terminal, and tables for the docs."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness.results import Figure, Race, Result, classes, mean_ratio, worst

Row = dict[str, str]

OPENING, CLOSING = "<!-- figures -->", "<!-- /figures -->"
LONG_CLASS, WORST_SHOWN = 100, 20
RACE_COLUMNS = {
    "Problem": "<28",
    "Ours": ">9",
    "Theirs": ">9",
    "GFLOP/s": ">7",
    "Of limit": ">8",
    "Ratio": ">5",
    "Their implementation": "",
}


def duration(seconds: float) -> str:
    factor, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "µs")
    return f"{seconds * factor:#.3g}".rstrip(".") + f" {unit}"


def race_row(race: Race) -> Row:
    theirs, ratio = ("", "") if race.is_cliff else (duration(race.theirs), f"{race.ratio:.2f}")
    speed = f"{race.flops / race.ours / 1e9:.1f}" if race.flops else "", f"{race.share:.0%}"
    cells = race.problem, duration(race.ours), theirs, *speed, ratio, race.implementation
    return dict(zip(RACE_COLUMNS, cells))


def figure_row(figure: Figure) -> Row:
    value = duration(figure.value) if figure.unit == "s" else f"{figure.value:.3g} {figure.unit}"
    return {"Cost": figure.name, "Measured": value}


def summary(results: Sequence[Result]) -> list[Row]:
    return [
        {
            "Class": group.title,
            "Threads": str(group.threads),
            "Against": group.against,
            "Problems": str(len(races)),
            "Mean ratio": f"{mean_ratio(races):.2f}",
            "Worst ratio": f"{worst(races).ratio:.2f}",
            "Worst problem": worst(races).problem,
            "Mean of limit": f"{statistics.geometric_mean(race.share for race in races):.0%}",
        }
        for group, races in classes(results).items()
    ]


def slowest(results: Sequence[Result]) -> list[Row]:
    """Of each class that is too long to read through, the problems that fare worst."""
    long = (races for races in classes(results).values() if len(races) > LONG_CLASS)
    return [race_row(race) for races in long for race in sorted(races, key=lambda race: race.ratio)[:WORST_SHOWN]]


def progress(result: Result, previous: Result | None) -> str:
    """A result's line in the terminal, under a heading if it starts a group."""
    if isinstance(result, Figure):
        return ("" if isinstance(previous, Figure) else "\n") + "{Cost:<58}{Measured:>9}".format(**figure_row(result))
    heading, line = (
        "  ".join(map(format, row, RACE_COLUMNS.values())) for row in (RACE_COLUMNS, race_row(result).values())
    )
    continues = isinstance(previous, Race) and previous.group == result.group
    return line if continues else f"\n{result.group}\n{heading}\n{line}"


def table(rows: Sequence[Row]) -> str:
    """Markdown, padded so that it reads in a terminal too."""
    if not rows:
        return ""
    widths = [max(len(heading), *(len(row[heading]) for row in rows)) for heading in rows[0]]
    lines = [rows[0].keys(), ["-" * width for width in widths], *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def markdown(results: Sequence[Result], setting: str, chart: str, record: str) -> str:
    """The summary, the chart, and, on the most threads, the problems of each class that its mean does not describe."""
    races = [result for result in results if isinstance(result, Race)]
    threads = max((race.group.threads for race in races), default=0)
    shown = dict.fromkeys(r.group for r in races if r.group.threads == threads and (r.group.itemized or r.is_cliff))
    parts = [
        setting,
        "A ratio is the other side's time divided by ours, so above 1 we are faster. Means are geometric. The limit is "
        "the measured multiply-add peak, or the measured bandwidth at the problem's size where that binds first. A "
        "problem that oneDNN refuses, or runs in a reference loop, has no ratio and enters no mean. "
        f"Every measurement is in [{record}]({record}).",
        table(summary(results)),
        classes(results) and f"![The ratio of every problem, by class]({chart})",
        table([figure_row(result) for result in results if isinstance(result, Figure)]),
        slowest(results) and f"<details><summary>Worst first</summary>\n\n{table(slowest(results))}\n\n</details>",
        *(
            f"<details><summary>{group}</summary>\n\n{table([race_row(r) for r in races if r.group == group])}"
            "\n\n</details>"
            for group in shown
        ),
    ]
    return "\n\n".join(part for part in parts if part)


def write(page: Path, text: str) -> None:
    """Put `text` between the page's markers, or with them at its end if it has none."""
    before, _, rest = (page.read_text("utf-8") if page.exists() else "").partition(OPENING)
    _, closing, after = rest.partition(CLOSING)
    if rest and not closing:
        raise ValueError(f"{page} has {OPENING} with no {CLOSING} after it")
    page.write_text(f"{before}{OPENING}\n\n{text}\n\n{CLOSING}" + (after or "\n"), "utf-8")

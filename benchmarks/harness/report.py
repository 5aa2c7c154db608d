"""Results as text: lines for the terminal, and tables for the docs."""

import math
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness.results import Figure, Race, Result, classes, mean_ratio, worst

Row = dict[str, str]

LONG_CLASS, WORST_SHOWN = 100, 20
BALANCE = re.compile(r"Balance on (\d+ threads), (.+): (\w+)")
DEPLOYED = re.compile(r"Deployed (\S+): (.+)")
GROWTH = re.compile(r"At 10 times the size, (.+): (.+)")
HEADLINE = re.compile(
    r"(conv .*, batch 1|matmul \w+, packed weights)(, in avx2)?|conv, \w+|memory-bound, forward|attention f32"
    r"|u4 weights, up to 8 rows|random problems|Whole models.*"
)
HEADLINE_COLUMNS = "Class", "Against", "Problems", "Mean ratio", "Worst ratio", "Lost"
RACE_COLUMNS = {
    "Problem": "<28",
    "Ours": ">9",
    "Theirs": ">9",
    "GFLOP/s": ">7",
    "Roofline": ">8",
    "Ratio": ">5",
    "Their implementation": "",
}


def duration(seconds: float) -> str:
    units = (1, "s"), (1e3, "ms"), (1e6, "µs"), (1e9, "ns")
    factor, unit = next((pair for pair in units if seconds * pair[0] >= 0.9995), units[-1])
    return f"{seconds * factor:#.3g}".rstrip(".") + f" {unit}"


def _percent(share: float) -> str:
    return "" if math.isnan(share) else f"{share:.0%}"


def race_row(race: Race) -> Row:
    theirs, ratio = ("", "") if race.is_cliff else (duration(race.theirs), f"{race.ratio:.2f}")
    speed = f"{race.flops / race.ours / 1e9:.1f}" if race.flops else "", _percent(race.share)
    cells = race.problem, duration(race.ours), theirs, *speed, ratio, race.implementation
    return dict(zip(RACE_COLUMNS, cells))


def figure_row(figure: Figure) -> Row:
    if math.isnan(figure.value):
        value = "refused"
    elif figure.unit == "check":
        value = "yes" if figure.value else "no"
    elif figure.unit == "s":
        value = duration(figure.value)
    else:
        value = f"{figure.value:{'.0f' if figure.value >= 999.5 else '.3g'}} {figure.unit}".rstrip()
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
            "Lost": str(sum(race.ratio < 1 for race in races)),
            "Worst problem": worst(races).problem,
            "Of roofline": _percent(statistics.geometric_mean(race.share for race in races)),
        }
        for group, races in classes(results).items()
    ]


def balance(figures: Sequence[Figure]) -> list[Row]:
    """A row for each class, from those figures that `suites/balance.py` has named."""
    rows: dict[str, Row] = {}
    for figure in figures:
        if match := BALANCE.fullmatch(figure.name):
            threads, title, measure = match.groups()
            rows.setdefault(title, {"Class": title})[f"{threads}, {measure}"] = figure_row(figure)["Measured"]
    return list(rows.values())


def deployed(figures: Sequence[Figure]) -> list[Row]:
    """A column for each model, from those figures that `suites/deployed.py` has named."""
    cells = _cells(DEPLOYED, figures)
    models, measures = (dict.fromkeys(key[part] for key in cells) for part in (0, 1))
    return [{"Cost": each, **{model: cells.get((model, each), "") for model in models}} for each in measures]


def growth(figures: Sequence[Figure]) -> list[Row]:
    """A row for each problem, from those figures that `suites/programs.py` has named."""
    cells = _cells(GROWTH, figures)
    problems, measures = (dict.fromkeys(key[part] for key in cells) for part in (0, 1))
    return [{"Problem": p, **{each.capitalize(): cells.get((p, each), "") for each in measures}} for p in problems]


def _cells(pattern: re.Pattern[str], figures: Sequence[Figure]) -> dict[tuple[str, ...], str]:
    return {match.groups(): figure_row(f)["Measured"] for f in figures if (match := pattern.fullmatch(f.name))}


def slowest(results: Sequence[Result]) -> list[Row]:
    """Of each class that is too long to read through, the problems that fare worst."""
    long = (races for races in classes(results).values() if len(races) > LONG_CLASS)
    return [race_row(race) for races in long for race in sorted(races, key=lambda race: race.ratio)[:WORST_SHOWN]]


def progress(result: Result, previous: Result | None) -> str:
    """A result's line in the terminal, under a heading if it starts a group."""
    if isinstance(result, Figure):
        return ("" if isinstance(previous, Figure) else "\n") + "{Cost:<68} {Measured:>10}".format(**figure_row(result))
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


def markdown(results: Sequence[Result], setting: str, chart: str) -> str:
    """The chart, a row for each class, and the figures that have no opponent. Single problems stay in the data file."""
    figures = [result for result in results if isinstance(result, Figure)]
    rows = summary(results)
    own = [row for row in rows if row["Against"].startswith("our ")]
    others = (f for f in figures if not any(kind.fullmatch(f.name) for kind in (BALANCE, DEPLOYED, GROWTH)))
    sections = {
        "Against oneDNN": [row for row in rows if row["Against"] == "oneDNN"],
        "Against other libraries": [row for row in rows if row["Against"] != "oneDNN" and row not in own],
        "Against other ways to run tilewright": own,
        "Balance between threads": balance(figures),
        "At ten times the size": growth(figures),
        "Starting and exporting a model": deployed(figures),
        "Memory and other costs": [*map(figure_row, others)],
    }
    picture = [f"![The ratio of every problem, by class]({chart})"] if rows else []
    tables = [f"### {heading}\n\n{table(found)}" for heading, found in sections.items() if found]
    return "\n\n".join([setting, *picture, *tables])


def headlines(results: Sequence[Result]) -> str:
    """The README's table: the main classes, on the most threads."""
    against_peers = (row for row in summary(results) if not row["Against"].startswith("our "))
    rows = {row["Class"]: row for row in against_peers if HEADLINE.fullmatch(row["Class"])}
    return table([{column: row[column] for column in HEADLINE_COLUMNS} for row in rows.values()])


def write(page: Path, text: str, marker: str = "figures") -> None:
    """Put `text` between the page's markers, or with them at its end if it has none."""
    opening, closing = f"<!-- {marker} -->", f"<!-- /{marker} -->"
    before, _, rest = (page.read_text("utf-8") if page.exists() else "").partition(opening)
    _, end, after = rest.partition(closing)
    if rest and not end:
        raise ValueError(f"{page} has {opening} with no {closing} after it")
    page.write_text(f"{before}{opening}\n\n{text}\n\n{closing}" + (after or "\n"), "utf-8")

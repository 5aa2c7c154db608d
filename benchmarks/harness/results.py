"""What the suites measure, and how it is summed up."""

import json
import math
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

NOTHING_SELECTED = "The selection holds no problem."


@dataclass(frozen=True)
class Group:
    """Races that may be averaged together."""

    title: str
    threads: int
    against: str

    def __str__(self) -> str:
        return f"{self.title}, {self.threads} thread{'s' * (self.threads > 1)}, against {self.against}"


@dataclass(frozen=True)
class Race:
    """Times are in seconds; `limit` is the roofline: the least that the measured peak and bandwidth allow."""

    group: Group
    problem: str
    ours: float
    theirs: float  # NaN for a cliff
    implementation: str
    flops: int
    limit: float

    @property
    def ratio(self) -> float:
        """Above 1, we are faster."""
        return self.theirs / self.ours

    @property
    def share(self) -> float:
        """Our speed, as a share of the roofline's."""
        return self.limit / self.ours

    @property
    def is_cliff(self) -> bool:
        """Whether oneDNN refuses the problem or falls back on a reference loop, which it is no feat to beat."""
        return math.isnan(self.theirs)


@dataclass(frozen=True)
class Figure:
    """A measurement with no opponent."""

    name: str
    value: float
    unit: str = "s"


Result = Race | Figure


def classes(results: Iterable[Result]) -> dict[Group, list[Race]]:
    """The races that enter a mean, by group."""
    groups: dict[Group, list[Race]] = {}
    for result in results:
        if isinstance(result, Race) and not result.is_cliff:
            groups.setdefault(result.group, []).append(result)
    return groups


def mean_ratio(races: Iterable[Race]) -> float:
    return statistics.geometric_mean(race.ratio for race in races)


def worst(races: Iterable[Race]) -> Race:
    return min(races, key=lambda race: race.ratio)


def merged(old: Iterable[Result], new: Iterable[Result]) -> list[Result]:
    """`old`, with what was measured again replaced and the rest of `new` after it."""
    return list({(r.group, r.problem) if isinstance(r, Race) else r.name: r for r in (*old, *new)}.values())


def save(path: Path, setting: str, results: Iterable[Result]) -> None:
    """JSON lines: the setting, and then a result on each."""

    def short(value: object) -> object:
        return value if not isinstance(value, float) else None if math.isnan(value) else float(f"{value:.4g}")

    lines = ({name: short(value) for name, value in asdict(result).items()} for result in results)
    path.write_text("".join(json.dumps(line) + "\n" for line in (setting, *lines)), "utf-8")


def load(path: Path) -> tuple[str, list[Result]]:
    """The setting and the results that `save` wrote. Both are empty if there is no file."""
    setting, *lines = map(json.loads, path.read_text("utf-8").splitlines()) if path.exists() else [""]
    return setting, [
        Race(**r | {"group": Group(**r["group"])}) if "group" in r else Figure(**r)
        for r in ({name: math.nan if value is None else value for name, value in line.items()} for line in lines)
    ]


def comparable(path: Path, setting: str) -> list[Result]:
    """The stored results, unless they were measured in another setting and so would not belong on one page."""
    stored, results = load(path)
    return results if stored == setting else []

"""What the suites measure, and how it is summed up."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass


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
    """Times are in seconds; `limit` is the least that the machine's measured peak and bandwidth allow."""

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

"""The chart in the docs: every race as a dot, a row for each class."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib import ticker
from matplotlib.figure import Figure

from benchmarks.harness.results import Result, classes, mean_ratio

FASTER, SLOWER = "#0072b2", "#d55e00"


def draw(results: Sequence[Result], setting: str, path: Path) -> None:
    groups = classes(results)
    figure = Figure(figsize=(10, 1.7 + 0.3 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for row, races in enumerate(groups.values()):
        ratios = [race.ratio for race in races]
        colours = [FASTER if ratio >= 1 else SLOWER for ratio in ratios]
        axes.scatter(ratios, [row] * len(races), s=28, c=colours, alpha=0.6, linewidths=0)
        axes.scatter(mean_ratio(races), row, s=200, c="black", marker="|")
    axes.axvline(1, color="grey", linewidth=1, zorder=0.9)
    axes.set_xscale("log")  # twice as fast and half as fast lie equally far from 1
    low, high = axes.get_xlim()
    axes.set(xlim=(min(low, 0.65), max(high, 1.55)), ylim=(len(groups) - 0.4, -0.6))
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 1.1, 1.25, 1.5, 2, 3, 5, 7, 8, 9)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.set_xlabel("Their time / ours: right of 1, we are faster.\nA dot is a problem; a bar is the geometric mean.")
    axes.set_yticks(range(len(groups)), map(str, groups))
    axes.tick_params(length=0)
    axes.grid(color="#eeeeee")
    axes.set_axisbelow(True)
    axes.spines[:].set_visible(False)
    figure.suptitle(textwrap.fill(setting.replace("`", ""), 120), fontsize=9)
    # Text as text, and no random ids or date, so that the file changes only where a figure does.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tilewright"}):
        figure.savefig(path, metadata={"Date": None})

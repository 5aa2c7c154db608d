"""The tables of the published models, from those figures that `suites/shipped.py` has named."""

import math
import re
import statistics
from collections.abc import Sequence

from benchmarks.harness.peers import LIBRARIES, ONNX_RUNTIME, OPENVINO, OURS
from benchmarks.harness.report import Row, figure_row, table
from benchmarks.harness.results import Figure

MEASURES = {"Error": "", "Cold start": "s", "Warm start": "s", "Steady": "s", "New input": "s", "Peak memory": "MB"}
CHECKS = "Matches", "Compiles only on load", "Exports"
RATIOS = {
    "New input, against ONNX Runtime": ("New input", [ONNX_RUNTIME]),
    "Against the faster peer": ("New input", [ONNX_RUNTIME, OPENVINO]),
    "Memory, against ONNX Runtime": ("Peak memory", [ONNX_RUNTIME]),
}


def figure_name(model: str, library: str, measure: str) -> str:
    return f"{model}, {library}: {measure}"


def markdown(figures: Sequence[Figure], setting: str) -> str:
    found = {re.fullmatch(r"(.+), (.+): (.+)", figure.name).groups(): figure for figure in figures}
    models = [*dict.fromkeys(model for model, *_ in found)]

    def cells(model: str, library: str, measures: Sequence[str]) -> Row:
        return {measure: figure_row(found[model, library, measure])["Measured"] for measure in measures}

    def ratio(model: str, measure: str, peers: Sequence[str]) -> float:
        theirs = _numbers([found[model, peer, measure].value for peer in peers])
        return min(theirs) / found[model, OURS, measure].value

    def ratios(name: str, values: Sequence[float]) -> Row:
        return {"Model": name} | {title: "" if math.isnan(x) else f"{x:.2f}" for title, x in zip(RATIOS, values)}

    values = {model: [ratio(model, *each) for each in RATIOS.values()] for model in models}
    summary = [ratios(model, values[model]) | cells(model, OURS, CHECKS) for model in models]
    for name, combine in ("**Mean**", statistics.geometric_mean), ("**Worst**", min):
        summary.append(ratios(name, [combine(_numbers(x)) for x in zip(*values.values())]) | dict.fromkeys(CHECKS, ""))
    details = [
        {"Model": model * (library == OURS), "Library": library} | cells(model, library, [*MEASURES])
        for model in models
        for library in LIBRARIES
    ]
    return "\n\n".join([setting, table(summary), table(details)])


def _numbers(values: Sequence[float]) -> list[float]:
    """NaN stands for a library that refuses a model, and is left out unless there is nothing else."""
    return [x for x in values if not math.isnan(x)] or [math.nan]

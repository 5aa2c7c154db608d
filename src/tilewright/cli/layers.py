"""`tilewright bench` without arguments: ResNet-50's layers, checked and timed, as a table."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

import tilewright as tw
from tilewright.bench.resnet import LAYERS, Layer
from tilewright.bench.runner import Status, run
from tilewright.bench.script import Script
from tilewright.cpu.limits import peak_flops

_OPTIONS = "--conv", "--mode=P", "--max-ms-per-prb=150", "--dir=FWD_B", "--attr-post-ops=relu", "--mb=1"


def show_layers(console: Console, layers: Sequence[Layer] = LAYERS) -> int:
    """Returns the exit code: 1 unless every layer matched the reference."""
    problems = [problem for _, problem in Script([*_OPTIONS, *(layer.descriptor for layer in layers)])]
    # The bar is drawn between layers only: a thread that redraws it would disturb the timing.
    steps = track(
        problems,
        "Checking and timing",
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    )
    results = [run(problem) for problem in steps]
    peak = peak_flops()

    def speed(seconds: float, operations: float) -> list[str]:
        return [f"{seconds * 1e3:.3f}", f"{operations / seconds / 1e9:.0f}", f"{operations / seconds / peak:.0%}"]

    numbers = (Column(name, justify="right") for name in ("Channels", "Input", "Kernel", "ms", "GFLOP/s", "Of peak"))
    table = Table("Layer", *numbers, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    seconds, operations, failures = 0.0, 0, []
    for layer, problem, result in zip(layers, problems, results):
        kernel = f"{layer.kernel}x{layer.kernel}" + f"/{layer.stride}" * (layer.stride > 1)
        cells = layer.name, f"{layer.in_channels} > {layer.out_channels}", f"{layer.size}x{layer.size}", kernel
        if result.status is Status.PASSED and result.timing:
            table.add_row(*cells, *speed(result.timing.best, result.timing.operations))
            seconds += layer.occurrences * result.timing.best
            operations += layer.occurrences * result.timing.operations
        else:
            table.add_row(*cells, result.status.name, style="red")
            failures.append(f"{result.status.name} ({result.reason}): tilewright bench {problem.line}")
    if not failures:
        table.add_section()
        count = sum(layer.occurrences for layer in layers)
        table.add_row(f"All {count} in the net", "", "", "", *speed(seconds, operations), style="bold")

    console.print("ResNet-50's convolutions with bias and ReLU: f32, batch 1", style="bold")
    console.print(table)
    console.print(f"Measured peak: {peak / 1e9:.0f} GFLOP/s. Threads: {tw.get_num_threads()}.")
    console.print("\n".join(failures) or f"All {len(layers)} layers match the reference exactly.", soft_wrap=True)
    return int(bool(failures))

"""The `tilewright` command: `bench`, `run`, `export`, `report` and `info`.

It is the top layer, and may import any other.
"""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

import tilewright as tw
from tilewright.bench.report import report as run_script
from tilewright.bench.script import Script
from tilewright.cli.layers import show_layers
from tilewright.cli.logs import show_log
from tilewright.cli.running import run_model
from tilewright.core.errors import printable
from tilewright.cpu.facts import describe

app = typer.Typer(
    help="Deep-learning kernels, generated from Python at run time.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)


@app.command(context_settings={"ignore_unknown_options": True})
def bench(
    arguments: Annotated[list[str] | None, typer.Argument(help="A benchdnn command line.", show_default=False)] = None,
) -> None:
    """Check and time ResNet-50's layers, or the problems of a benchdnn command line.

    tilewright bench --matmul --mode=P 384x768:768x768

    tilewright bench --conv --batch=FILE --sample=100

    tilewright bench --graph --dt=bf16 --case=FILE.json
    """
    if not arguments:
        raise typer.Exit(show_layers(_console()))
    script = Script(arguments)
    for name in sorted(script.unmeasured):
        typer.echo(f"note: --{name} has no effect in tilewright", err=True)
    raise typer.Exit(run_script(script, typer.echo))


@app.command()
def run(
    model: Annotated[Path, typer.Argument(help="An ONNX model, or a graph in oneDNN's JSON.", show_default=False)],
    inputs: Annotated[
        list[str] | None, typer.Option("--input", metavar="NAME=FILE.npy", help="An input. The others are random.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="For the random inputs.")] = 0,
    save: Annotated[Path | None, typer.Option(metavar="FILE.npz", help="Where to write the outputs.")] = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE.json", help="Where to write a trace for Perfetto.")
    ] = None,
) -> None:
    """Run a model, and show the time that each kernel takes."""
    run_model(model, inputs or [], seed, save, trace, typer.echo)


@app.command()
def export(
    model: Annotated[Path, typer.Argument(help="An ONNX model.", show_default=False)],
    folder: Annotated[Path, typer.Argument(help="For the library, its header and its weights.", show_default=False)],
    name: Annotated[str, typer.Option(help="The library's, which its functions start with.")] = "model",
    isa: Annotated[str | None, typer.Option(help="The instruction set. The default is this processor's.")] = None,
) -> None:
    """Write a C library that runs a model without Python."""
    if not (program := tw.onnx.load(model).program):
        raise tw.Unsupported(f"export: no one program runs {model}, since a rank or an axis depends on its inputs")
    program.export(folder, name, isa=isa)
    typer.echo(printable(f"Wrote {name}.h, the library and its weights to {folder}"))


@app.command()
def report(
    log: Annotated[Path, typer.Argument(help="A file with a verbose log in it, or - for stdin.", show_default=False)],
    top: Annotated[int | None, typer.Option(min=0, metavar="N", help="Only the N entries that took longest.")] = None,
    commands: Annotated[bool, typer.Option("--commands", help="Only the bench lines, as a shell script.")] = False,
) -> None:
    """Show where the time went in a verbose log, ours or oneDNN's, with a bench line for each entry.

    ONEDNN_VERBOSE=1 python model.py | tilewright report -
    """
    show_log(log, top, commands, typer.echo)


@app.command()
def info() -> None:
    """Show the processor, the chosen instruction set, the threads, the caches and the GPUs."""
    from tilewright.gpu.device import listed

    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in (describe() | {"GPUs": "\n".join(listed()) or "none"}).items():
        table.add_row(label, text)
    _console().print(table)


def main() -> None:
    try:
        app()
    except (tw.Error, MemoryError) as error:
        typer.echo(f"error: {error}", err=True)
        raise SystemExit(2) from None

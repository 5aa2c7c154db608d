"""The `tilewright` command, as a user runs it."""

import io
import re
import subprocess
import sys

import pytest
from rich.console import Console

import tilewright as tw
from tilewright.bench.resnet import LAYERS, Layer
from tilewright.bench.script import Script
from tilewright.cli.layers import show_layers
from tilewright.cpu.facts import describe
from tilewright.cpu.target import isa

SMALL_LAYERS = [Layer("first", 3, 8, 8, 3, 2, 1), Layer("second", 8, 8, 4, 1, 1, 2)]


def test_info(tilewright):
    code, out, _ = tilewright("info")
    assert code == 0
    assert all(label in out for label in describe())
    assert re.search(rf"Instruction set +{isa.current().name}\b", out)


def test_info_names_the_valid_instruction_sets(tilewright, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_MAX_CPU_ISA", "AVX3")
    monkeypatch.setattr(isa, "_best", isa._best.__wrapped__)
    code, out, err = tilewright("info")
    assert (code, out) == (2, "")
    assert re.fullmatch(r"error: TILEWRIGHT_MAX_CPU_ISA: expected one of ALL, .*, got 'AVX3'\n", err)


def test_bench_takes_benchdnn_arguments_and_prints_names_as_they_are(tilewright):
    code, out, _ = tilewright("bench", "-v1", "--eltwise", "--alg=abs", "4x4_n[/red]:smile:")
    assert code == 0
    assert out.startswith("run: --eltwise --alg=abs 4x4_n[/red]:smile:\n0:PASSED")


def test_a_failure_exits_with_1(tilewright):
    assert tilewright("bench", "--matmul", "2x3:4x5")[0] == 1


def test_a_mistake_exits_with_2_before_anything_runs(tilewright):
    assert tilewright("bench", "--eltwise", "4x4", "--[bold]=1") == (
        2,
        "",
        "error: command line: '--[bold]=1': not an option of --eltwise\n",
    )


def test_importing_the_library_loads_no_command_line_package():
    script = "import sys, tilewright; sys.exit(bool({'rich', 'typer'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_layers_are_resnet_50s():
    assert len({layer[1:-1] for layer in LAYERS}) == len(LAYERS) == 23
    assert sum(layer.occurrences for layer in LAYERS) == 53
    products = (n.occurrences * n.in_channels * n.out_channels * (n.kernel * n.out_size) ** 2 for n in LAYERS)
    assert sum(products) == pytest.approx(4.09e9, rel=0.002)
    for layer, (_, problem) in zip(LAYERS, Script(["--conv", *(layer.descriptor for layer in LAYERS)])):
        assert [axis.out for axis in problem.shape[1]] == [layer.out_size] * 2


def test_the_table_has_a_row_for_each_layer():
    console = Console(file=io.StringIO(), width=80)
    assert show_layers(console, SMALL_LAYERS) == 0
    text = console.file.getvalue()
    assert re.search(r"first +3 > 8 +8x8 +3x3/2 +\d+\.\d+ +\d+ +\d+%", text)
    assert "All 3 in the net" in text


def test_the_table_reports_a_layer_that_does_not_pass(monkeypatch):
    def refuse(*_, **__):
        raise tw.Unsupported("not today")

    monkeypatch.setattr(tw, "conv", refuse)
    console = Console(file=io.StringIO(), width=80)
    assert show_layers(console, SMALL_LAYERS) == 1
    assert re.search(r"UNIMPLEMENTED \(not today\): tilewright bench --conv .*_nfirst", console.file.getvalue())

"""The benchmarks' method and reporting, and that each suite runs. No test here judges a speed."""

import platform
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.harness import model_report, peers, report, results, timing
from benchmarks.harness.results import Figure, Group, Race
from benchmarks.problems.tensors import Tensor
from tests.support import required

CONV, MATMUL = Group("conv", 1, "oneDNN"), Group("matmul", 1, "oneDNN")
RESULTS = [
    Race(CONV, "won", 1e-3, 8e-3, "brg_conv_fwd:avx2", 10**7, 5e-4),
    Race(CONV, "lost", 2e-3, 1e-3, "brg_conv_fwd:avx2", 10**7, 5e-4),
    Race(CONV, "cliff", 1e-3, np.nan, "ref_int8:any", 10**7, 5e-4),
    Race(MATMUL, "tied", 1e-3, 1e-3, "gemm:jit", 10**7, 5e-4),
    Figure("import", 0.25),
]

# In a process of its own, because oneDNN must load before NumPy.
ONEDNN_AGAINST_NUMPY = """
from benchmarks.harness import peers
peers.set_up()
import numpy as np
from benchmarks.backends import onednn
from benchmarks.harness import timing
from benchmarks.problems.products import Matmul
from benchmarks.problems.tensors import Tensor

src, weights = Tensor((8, 256), **{src}), Tensor((256, 64), **{weights})
problem = Matmul(name="", src=src, weights=weights, dst=Tensor((8, 64)))
operands = problem.operands()
if weights.dtype == "s8":
    operands.weights.values[...] //= 2  # without VNNI, oneDNN's sums of larger ones saturate
exact = timing.Side("NumPy", lambda: None, lambda: operands.src.real() @ operands.weights.real())
timing.check([*onednn.sides(problem, operands), exact], problem.tolerance)
"""


def side(result, call=lambda: None, **fields) -> timing.Side:
    return timing.Side("side", call, lambda: np.array(result), **fields)


def python(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, *arguments], cwd=peers.ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("wrong", [[1.0, 2.1], [1.0, np.nan], [[1.0, 2.0]]])
def test_a_wrong_result_is_never_timed(wrong):
    with pytest.raises(timing.WrongResult):
        timing.race([side(wrong), side([1.0, 2.0])], tolerance=1e-4, rounds=1)


def test_sides_alternate_and_lose_only_their_own_overhead(monkeypatch):
    turns, times = [], iter([5, 3, 4, 6])
    monkeypatch.setattr(timing, "settle", lambda: turns.append("pause"))
    monkeypatch.setattr(timing, "burst", lambda call, sample: call() or next(times))
    sides = [side(1.0, lambda: turns.append("ours")), side(1.0, lambda: turns.append("theirs"), overhead=1)]
    assert timing.race(sides, tolerance=0, rounds=2) == [4, 2]
    assert turns == ["ours", "theirs"] + ["pause", "ours", "pause", "theirs"] * 2


def test_a_pool_that_never_sleeps_is_reported(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    monkeypatch.setattr(time, "process_time", iter(range(1000)).__next__)
    with pytest.raises(RuntimeError, match="spinning"):
        timing.settle()


@pytest.mark.parametrize("dtype", ["f32", "bf16", "s8", "u4"])
def test_operands_are_aligned_and_filled(dtype):
    values = Tensor((2, 3, 5, 7), dtype, channels_last=True).random(np.random.default_rng(0)).values
    assert values.ctypes.data % 64 == 0
    assert values.transpose(0, 2, 3, 1).flags.c_contiguous
    assert len(np.unique(values.astype(np.float32))) > 10


def test_means_keep_classes_apart_and_leave_cliffs_out():
    rows = [(row["Class"], row["Mean ratio"], row["Worst ratio"]) for row in report.summary(RESULTS)]
    assert rows == [("conv", "2.00", "0.50"), ("matmul", "1.00", "1.00")]


def test_the_page_shows_classes_and_keeps_its_prose(tmp_path):
    page = tmp_path / "performance.md"
    page.write_text("Before\n<!-- figures -->\nstale\n<!-- /figures -->\nAfter\n")
    for _ in range(2):
        report.write(page, report.markdown(RESULTS, "Some machine.", "chart.svg"))
    text = page.read_text("utf-8")
    assert text.startswith("Before\n<!-- figures -->\n") and text.endswith("\n<!-- /figures -->\nAfter\n")
    assert "stale" not in text
    for expected in "Some machine.", "(chart.svg)", "| conv ", "| matmul ", "| 250 ms ":
        assert text.count(expected) == 1
    assert "| won " not in text


def test_the_page_shows_the_stored_results():
    page = peers.ROOT / "docs" / "performance.md"
    setting, stored = results.load(page.with_suffix(".jsonl"))
    assert report.markdown(stored, setting, "performance.svg") in page.read_text("utf-8")
    assert report.headlines(stored) in (peers.ROOT / "README.md").read_text("utf-8")
    setting, stored = results.load(page.with_suffix(".models.jsonl"))
    assert not stored or model_report.markdown(stored, setting) in page.read_text("utf-8")


def test_a_peer_that_refuses_a_model_is_left_out_of_its_ratios(tmp_path):
    times = {"one": (1.0, 4.0, 2.0), "two": (2.0, 1.0, np.nan)}
    figures = [
        Figure(model_report.figure_name(model, library, measure), value, unit)
        for model, values in times.items()
        for library, value in zip(peers.LIBRARIES, values)
        for measure, unit in (model_report.MEASURES | dict.fromkeys(model_report.CHECKS, "check")).items()
    ]
    results.save(tmp_path / "data", "setting", figures)
    setting, stored = results.load(tmp_path / "data")
    text = " ".join(model_report.markdown(stored, setting).split())
    assert "| two | 0.50 | 0.50 | 0.50 | yes |" in text and "| OpenVINO | refused |" in text
    assert "| **Mean** | 1.41 | 1.00 | 1.41 |" in text and "| **Worst** | 0.50 | 0.50 | 0.50 |" in text


def test_a_stored_problem_is_printed_without_a_run():
    process = python("-m", "benchmarks", "--stored", "--match=lstm 50x1x")
    assert process.returncode == 0, process.stderr
    assert "against oneDNN" in process.stdout and "lstm 50x1x512" in process.stdout
    assert "gru" not in process.stdout and "Wrote" not in process.stdout


def test_a_partial_run_replaces_only_its_own_results(tmp_path):
    record, again = tmp_path / "record.jsonl", [replace(RESULTS[1], ours=5e-4), Figure("import", 0.5)]
    assert results.comparable(record, "Some machine.") == []
    results.save(record, "Some machine.", RESULTS)
    assert results.comparable(record, "Another machine.") == []
    won, lost, cliff, tied, figure = results.merged(results.comparable(record, "Some machine."), again)
    assert [won, lost, tied, figure] == [RESULTS[0], again[0], RESULTS[3], again[1]]
    assert cliff.is_cliff


def test_a_rotating_side_takes_its_copies_in_turn():
    turns = []
    rotating = side(1.0, lambda: turns.append(0)).rotating([lambda: turns.append(1), lambda: turns.append(2)])
    for _ in range(5):
        rotating.call()
    assert turns == [0, 1, 2, 0, 1]


@pytest.mark.parametrize(
    "arguments", [["--dtype", "s3"], ["convolution"], ["--threads", "0"], ["--isa", "avx2"], ["conv", "--stored"]]
)
def test_a_bad_selection_is_explained(arguments):
    process = python("-m", "benchmarks", *arguments)
    assert process.returncode == 2
    assert repr(arguments[-1]) in process.stderr


@pytest.mark.further
def test_the_chart_names_the_machine_and_the_classes(tmp_path):
    required("benchmarks.harness.chart").draw(RESULTS, "Some machine.", tmp_path / "chart.svg")
    assert all(str(text) in (tmp_path / "chart.svg").read_text() for text in ("Some machine.", CONV, MATMUL))


@pytest.mark.further
@pytest.mark.usefixtures("installable_peers")
@pytest.mark.parametrize(
    "src, weights",
    [
        ({}, {}),
        ({"dtype": "u8", "scale": (1, 1), "zero_point": (1, 1)}, {"dtype": "s8", "scale": (1, 64)}),
        ({}, {"dtype": "u4", "scale": (2, 64), "zero_point": (2, 64), "zero_point_dtype": "u8"}),
    ],
    ids=["f32", "int8", "u4"],
)
def test_the_onednn_binding_matches_numpy(src, weights):
    process = python("-c", ONEDNN_AGAINST_NUMPY.format(src=src, weights=weights))
    assert process.returncode == 0, process.stderr


@pytest.mark.further
@pytest.mark.usefixtures("installable_peers")
@pytest.mark.parametrize(
    "suite, match, expected",
    [
        ("conv", "res5a.3x3", "against oneDNN"),
        ("sequence", "", "53 convolutions in sequence"),
        ("small", "32x", "small, 2 threads"),
        ("hunt", "#20001 ", "random problems"),
        ("matmul", "96x", "plain weights"),
        ("other", "deconv.2x2", "conv, other"),
        ("other", "depthwise.1024", "conv, other"),
        ("backward", "res2a.reduce", "conv, backward"),
        ("memory", "layer_norm 384", "memory-bound, backward"),
        ("attention", "1:4096", "against torch or oneDNN"),
        ("programs", "top 300", "At 10 times the size, top 300 of 24,000: compiling"),
        ("programs", "box_iou 2,000 x 300 f32 race", "NumPy functions, 2 threads, against NumPy"),
        ("cliffs", "reduce", "cliff: reduce axis 0"),
        ("compressed", "1x4096x4096 f32:u4", "u4 weights"),
        ("compressed", "1x4096x4096 f32:f4", "f4_e2m1 weights"),
        ("widened", "256x4096x4096 f16", "against our f32"),
        ("widened", "128x", "against our int8 to f32"),
        ("f64", "96x", "against NumPy"),
        ("sparse", "4096x4096x64", "against SciPy"),
        ("held", "u4", "each u4 weight"),
        ("nchw", "res5a.3x3", "against our channels-last"),
        ("resnet", "", "against ONNX Runtime"),
        ("published", "VAD", "Silero VAD, tilewright: Exports"),
        ("scaling", "3x3", "against our one thread"),
        ("balance", "batch 1 res5", "Balance on 64 threads, conv, batch 1: worst"),
        ("calls", "", "tw.matmul(a, b)"),
        ("start", "import", "import tilewright"),
    ],
)
def test_each_suite_runs(suite, match, expected):
    process = python("-m", "benchmarks", suite, f"--match={match}", "--threads=2", "--batch=1", "--rounds=1")
    assert process.returncode == 0, process.stderr
    assert expected in process.stdout
    assert "Wrote" not in process.stdout


@pytest.mark.further
@pytest.mark.skipif(not (peers.ROOT / ".git").exists(), reason="it needs the git history")
def test_the_working_tree_is_compared_with_a_commit():
    process = python("-m", "benchmarks.compare", "HEAD", "--match=27x128x27")
    assert "small, " in process.stdout and "against HEAD" in process.stdout, process.stderr
    assert process.returncode == ("Slower than HEAD" in process.stderr)
    assert "no source for 'nowhere'" in python("-m", "benchmarks.compare", "nowhere").stderr


@pytest.mark.further
@pytest.mark.usefixtures("installable_peers")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the instruction set is x86-64's")
def test_int8_without_vnni_is_raced_on_both_kinds_of_weights():
    process = python("-m", "benchmarks", "avx2", "--match=res5a.3x3", "--threads=1", "--batch=1", "--rounds=1")
    assert process.returncode == 0, process.stderr
    assert "conv int8, batch 1, in avx2" in process.stdout and "batch 1, uniform, in avx2" in process.stdout


@pytest.mark.further
@pytest.mark.usefixtures("installable_peers")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the instruction set is x86-64's")
def test_both_libraries_are_held_to_one_instruction_set():
    options = "--isa=sse41", "--match=res5a.3x3", "--dtype=f32", "--threads=1", "--batch=1", "--rounds=1"
    process = python("-m", "benchmarks", "conv", *options)
    assert process.returncode == 0, process.stderr
    assert "conv f32, the others, batch 1, in sse41" in process.stdout
    assert "jit:sse41" in process.stdout

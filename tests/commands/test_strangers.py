"""Graphs, batch files and logs from people whom the user does not trust."""

import json
import math
import os
import random
import re
import struct
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests import fuzz
from tests.support import DATA, assert_same, integers, required
from tests.support.strangers import NAME, assert_plain, scratch_folder  # noqa: F401
from tilewright.bench import tokens
from tilewright.bench.script import Script
from tilewright.bench.shapes import Axis
from tilewright.core import dims
from tilewright.graph import Graph, LogicalTensor, Op, load


def clamp(**keywords):
    return Graph([Op("Clamp", [LogicalTensor(0, "f32", (3,))], [LogicalTensor(1, "f32")], id=0, **keywords)])


def test_an_errors_text_is_one_plain_line():
    assert str(tw.Unsupported("é\x1b[2J\n\u2028")) == r"é\x1b[2J\n\u2028"


def test_a_graphs_names_are_printed_plainly_and_name_no_file(tilewright, monkeypatch, tmp_path):
    clamp(name=NAME, min=0, max=1).save("named.json")
    for variable, value in ("VERBOSE", "all"), ("GRAPH_DUMP", "graph,subgraph"), ("JIT_DUMP", "1"):
        monkeypatch.setenv(f"TILEWRIGHT_{variable}", value)
    code, log, _ = tilewright("run", "named.json")
    Path("log").write_text(log, encoding="utf-8")
    assert code == 0
    assert_plain(log)
    assert_plain(tilewright("report", "log")[1])
    assert any(Path().glob("graph-*.json")) and not any(tmp_path.rglob("*canary*"))

    Graph([Op(NAME, [], [], name=NAME, **{NAME: NAME})]).save("foreign.json")
    for command in ["run", "foreign.json"], ["bench", "--graph", "--case=foreign.json"], ["run", f"{NAME}.json"]:
        assert_plain(*tilewright(*command)[1:])


def test_a_graphs_names_change_no_code():
    def code(name):
        return [kernel.asm() for kernel in clamp(name=name, min=0, max=1).compile().kernels]

    assert code(NAME) == code(None)


@pytest.mark.parametrize(
    "line", ["-v1 --mode=S --perf-template=%name% 4_nNAME", "--NAME=1", "--batch=NAME", "--dt=NAME"]
)
def test_a_batch_files_words_are_printed_plainly(tilewright, line):
    Path("batch").write_text(line.replace("NAME", NAME.replace("%", "")), encoding="utf-8")
    assert_plain(*tilewright("bench", "--eltwise", "--batch=batch")[1:])


def test_a_template_keeps_its_tabs(tilewright):
    assert "\n0\teltwise\n" in tilewright("bench", "--eltwise", "--mode=S", "--perf-template=%idx%\t%driver%", "4")[1]


def test_a_saved_graph_is_strict_json_that_keeps_infinities():
    clamp(name="größe\udc80", min=-math.inf, max=float(np.finfo("f4").max)).save("clamp.json")
    text = Path("clamp.json").read_text(encoding="utf-8")
    attributes = json.loads(text, parse_constant=pytest.fail)["graph"][0]["attrs"]
    # oneDNN reads numbers as f32, fails where one overflows, and knows no \u.
    assert struct.pack("f", attributes["min"]["value"]) == np.finfo("f4").min.tobytes() and "größe" in text
    [op] = load("clamp.json").ops
    assert (op.name, op.attributes) == ("größe\udc80", {"min": -math.inf, "max": np.finfo("f4").max})
    Path("earlier.json").write_text(re.sub(r"-3\.4\S+", "-Infinity", text), encoding="utf-8")
    assert load("earlier.json").ops[0].attributes["min"] == -math.inf


def test_nan_is_not_saved():
    with pytest.raises(tw.Unsupported, match=r"op 0 \(Clamp\): min: JSON cannot hold NaN"):
        clamp(min=math.nan, max=1).save("clamp.json")
    assert not os.listdir()


def test_a_stored_graph_keeps_opening():
    path, x, w = DATA / "graph-v3.13.json", integers(5, 3), integers(4, 3)
    assert json.loads(path.read_bytes())["version"] == "3.13.4"
    program = load(path).compile()
    assert_same(program(w, x, 2.0), np.minimum(x @ w.T * 2, 6))
    assert program(w, x, -math.inf).min(where=x @ w.T > 0, initial=0) == -math.inf


def refused(message, *arguments):
    with pytest.raises(tokens.UsageError, match=message):
        Script(["--eltwise", *arguments])


def test_limits_on_batch_files(monkeypatch):
    for number in range(40):
        Path(f"deep{number}").write_text(f"--batch=deep{number + 1}")
        Path(f"wide{number}").write_text(f"--batch=wide{number + 1} " * 2 * (number < 30))
    refused("nested at most 32 deep", "--batch=deep0")
    Path("words").write_text("1 " * (tokens.MAX_WORDS + 1))
    refused("2000000 words in all", "--batch=words")
    Path("joined").write_text("123456789\\\n" * 10_000)
    refused(r"joined:1: '123.{190,200}\.\.\.: expected at most 65536 characters", "--batch=joined")
    os.mkfifo("pipe")
    Path("waits").write_text("--batch=pipe")
    refused("no such file", "--batch=waits")
    monkeypatch.setattr(tokens, "MAX_FILES", 100)
    refused("at most 100 files", "--batch=wide0")
    monkeypatch.setattr(tokens, "MAX_BYTES", 1 << 20)
    refused("1 MB", "--batch=words")


def test_the_command_line_may_name_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, b"7"), os.close(writing)
    assert [problem.shape for _, problem in Script(["--eltwise", f"--batch=/dev/fd/{reading}"])] == [(7,)]
    os.close(reading)


def test_limits_on_problems():
    lists = [f"--{name}={'1,' * 999}1" for name in ("alpha", "beta", "mb", "ctx-exe")]
    refused("at most 10000000000 problems", *lists, "4")
    refused("10000000 under --match", "--match=a", *lists[:3], "4")
    refused("at most 1024 values", f"--mb={',' * 1024}")
    refused("at most 12 axes", "1x" * 12 + "1")
    refused("at most 64 bits", f"{1 << 64}x2")
    for pattern in "a{99999999999}", "(" * 5000:
        refused("expected a regular expression", f"--match={pattern}")
    for descriptor, message in ("a1e1" * 100 + "!", "expected a problem"), (f"ic1oc1ih{'9' * 400}kh1", "64 bits"):
        with pytest.raises(tokens.UsageError, match=message):
            Script(["--conv", descriptor])


def test_taps_are_counted_without_visiting_them():
    rng = random.Random(0)
    for _ in range(200):
        size, out, kernel, stride, dilation = (rng.randint(1, 6) for _ in range(5))
        before = rng.randint(-3, 9)
        places = [n * stride + k * dilation - before for n in range(out) for k in range(kernel)]
        assert Axis(size, out, kernel, stride, dilation, (before, 0)).taps() == sum(0 <= at < size for at in places)


def test_a_product_of_run_time_sizes_cannot_explode():
    total = sum(dims.variable(dims.Symbol(f"n{number}")) for number in range(101))
    with pytest.raises(tw.InvalidArgument, match="at most 10000 terms"):
        total * total


@pytest.mark.parametrize("name", ["graph", "batch", "log", "tag", pytest.param("onnx", marks=pytest.mark.further)])
def test_a_little_fuzzing(name):
    """The fuzzer's own seeds and changes, without its search."""
    parser, rng = fuzz.PARSERS[name], random.Random(0)
    seeds = [*parser.seeds()] if name != "onnx" or required("onnx") else []
    outcomes = {fuzz.attempt(parser, parser.changed(rng.choice(seeds), rng)) for _ in range(100)}
    assert True in outcomes

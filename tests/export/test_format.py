"""tests/data/export-v1 opens in every release, and a damaged copy of it is refused. Neither needs a C compiler.

It is `function`, compiled for `({"x": Desc(("rows", 8), "f32"), "ids": [Desc(("count",), "s32")]}, 1.0)` and exported
for SSE4.1 and glibc 2.17. Never write it again: a new format gets a folder of its own.
"""

import collections
import json
import platform
import re
import shutil

import numpy as np
import pytest

import tilewright as tw
from tests.support import DATA, assert_same, f32, integers, refused, run_python

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the stored library is for x86-64")

STORED = DATA / "export-v1"
WEIGHTS = (np.arange(8 * 5, dtype=np.float32) % 7 - 3).reshape(8, 5)
Result = collections.namedtuple("Result", "scores picked")


def function(batch, scale):
    return Result(tw.relu(batch["x"] @ WEIGHTS) * scale, {"rows": tw.gather(batch["x"], batch["ids"][0])})


def check(folder):
    program = tw.load(folder)
    for rows, scale in (3, 0.5), (700, -2):
        x, ids = integers(rows, 8), np.array([rows - 1, 0], np.int32)
        result = program({"x": x, "ids": [ids]}, scale)
        assert_same(result.scores, np.maximum(x @ WEIGHTS, 0) * scale)
        assert_same(result.picked["rows"], x[ids])
    return program


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED, tmp_path / "a [copy]")


def test_format_1_gives_numpys_values():
    program = check(STORED)
    assert program.inputs[0]["x"] == f32("rows", 8)
    assert program.outputs.scores == f32("rows", 5)


def test_it_opens_and_runs_without_llvm():
    code = f"""
import sys, numpy as np, tilewright as tw
batch = {{"x": np.ones((8, 2), "f4").T, "ids": [np.zeros(1, "i4")]}}
print(tw.load({str(STORED)!r})(batch, 2).scores[1].tolist(), "llvmlite.binding" in sys.modules)
"""
    assert run_python(code) == f"{(2 * np.maximum(WEIGHTS.sum(0), 0)).tolist()} False"


def test_it_only_runs():
    program, batch = tw.load(STORED), {"x": integers(2, 8), "ids": [np.zeros(1, np.int32)]}
    for use in (
        program.explain,
        lambda: program.kernels,
        lambda: program.profile(batch, 1.0),
        lambda: tw.compile(lambda batch: program(batch, 1.0), batch),
    ):
        with pytest.raises(tw.Unsupported, match="holds no operations"):
            use()


def test_a_manifest_may_be_spaced_encoded_and_ordered_another_way(folder):
    path = folder / "tiny.tilewright.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()), indent=2, sort_keys=True), "utf-8-sig", newline="\r\n")
    check(folder)


def test_a_newer_format_is_refused(folder):
    (folder / "tiny.tilewright.json").write_text('{"format": 1000}')
    with pytest.raises(tw.Unsupported, match=r"has format 1000, and this release reads up to 1$"):
        tw.load(folder)


def test_a_damaged_manifest(folder):
    good = (path := folder / "tiny.tilewright.json").read_bytes()
    foreign = b"", b"\xff", b"[]", b"null", b"{}", b'{"format": "1"}', b'{"format": 1}', b"[" * 100_000
    for content in *foreign, good[: len(good) // 2], good.replace(b'"f32"', b'"f64"'), good.replace(b"rows", b"cols"):
        path.write_bytes(content)
        with refused(f"load: {path} is damaged, or is not tilewright's"):
            tw.load(folder)


@pytest.mark.parametrize("name", ["libtiny.so", "tiny.weights"])
def test_a_file_that_is_damaged_or_missing(folder, name):
    good = (path := folder / name).read_bytes()
    for content in b"", good[:-1], good[:200] + bytes([good[200] ^ 1]) + good[201:], bytes(len(good)):
        path.write_bytes(content)
        with pytest.raises(tw.InvalidArgument, match=f"^load: .*{re.escape(str(path))}.* (damaged|cut short)"):
            tw.load(folder)
    path.unlink()
    with refused(f"load: cannot read {path}: No such file"):
        tw.load(folder)
    path.mkdir()
    with pytest.raises(tw.InvalidArgument, match=f"^load: cannot read .*{name}: Is a directory"):
        tw.load(folder)


def test_what_is_no_export(tmp_path):
    (tmp_path / "._tiny.tilewright.json").touch()
    with refused(f"load: {tmp_path} is not an exported folder"):
        tw.load(tmp_path)
    for path in tmp_path / "missing", STORED / "libtiny.so", "a\0b":
        with refused("load: cannot read the folder "):
            tw.load(path)
    with refused("load: folder: expected a path, got int"):
        tw.load(3)
    with refused("load: name: expected one of tiny, got 'model'"):
        tw.load(STORED, "model")

"""examples/export, built and run with the commands that its files give."""

import re
import subprocess
import sys

import pytest

from tests.export.support import run, tool
from tests.support import ROOT, required, unavailable

pytestmark = pytest.mark.further

EXAMPLES = ROOT / "examples" / "export"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    for name in "ziglang", "huggingface_hub", "PIL", "safetensors", "skimage":
        required(name)
    try:
        required("classify").load_resnet()
    except OSError as error:
        unavailable(f"cannot download the model: {error}")
    folder = tmp_path_factory.mktemp("resnet")
    subprocess.run([sys.executable, EXAMPLES / "export_resnet.py", folder], check=True)
    required("PIL.Image").fromarray(required("skimage.data").coffee()).save(folder / "coffee.ppm")
    return folder


def test_c_and_rust_name_the_same_things(folder):
    """One test, so that the network is exported once however the tests are shared among processes."""
    answers = []
    for source, compiler in ("classify.c", "cc"), ("classify.rs", "rustc"):
        tool(compiler)
        build, use = re.findall(r"^//   (.+)", (EXAMPLES / source).read_text().replace("FOLDER", str(folder)), re.M)
        run("sh", "-c", build, cwd=ROOT)
        answers.append([run("sh", "-c", command) for command in (use, use.replace("photograph.ppm", "coffee.ppm"))])
        (folder / "empty.ppm").write_bytes(b"P6\n0 0\n255\n")
        failed = subprocess.run(use.replace("photograph.ppm", "empty.ppm"), shell=True, capture_output=True, text=True)
        assert (failed.returncode, failed.stdout) == (1, "")
        assert "resample" in failed.stderr
    assert answers[0] == answers[1]
    cat, coffee = answers[0]
    assert re.fullmatch(r"\d+\.\d%  .* cat\n", cat)
    assert coffee.endswith("%  espresso\n")


def test_the_manuals_c_program(tmp_path, monkeypatch):
    required("ziglang")
    tool("cc")
    page = (ROOT / "docs" / "guide" / "export.md").read_text("utf-8")
    python, c, shell = (re.search(rf"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("python", "c", "sh"))
    monkeypatch.chdir(tmp_path)
    exec(python, {})
    (tmp_path / "main.c").write_text(c)
    assert run("sh", "-c", shell) == "2 rows, the last of which starts with 7\n"

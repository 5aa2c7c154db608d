"""Each way to install, outside the checkout and with no compiler in reach.

TILEWRIGHT_TEST_PYTHON may name another Python to install for.
"""

import os
import subprocess
import sys

import pytest

from benchmarks.harness.peers import ROOT

pytestmark = pytest.mark.further


def run(*command, **keywords):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel_from_the_source_distribution(folder):
    run(sys.executable, "-m", "build", "--outdir", folder / "dist", ROOT)
    assert len([*folder.glob("dist/*.tar.gz")]) == 1
    return next(folder.glob("dist/*-py3-none-any.whl"))


def repository(_):
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel_from_the_source_distribution, repository])
def test_an_installed_bench_runs(source, tmp_path):
    run(os.environ.get("TILEWRIGHT_TEST_PYTHON", sys.executable), "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv" / "bin"
    run(programs / "pip", "install", "--no-compile", "--only-binary=:all:", "--no-binary=tilewright", source(tmp_path))
    bare = {"PATH": str(programs), "HOME": str(tmp_path)}
    assert "passed:1" in run("tilewright", "bench", "--conv", "mb1ic16ih8oc16kh3ph1", cwd=tmp_path, env=bare)
    assert [*tmp_path.glob("venv/lib/*/site-packages/tilewright/py.typed")]

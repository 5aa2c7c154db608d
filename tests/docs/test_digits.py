"""examples/digits.py, as a user runs it."""

import subprocess
import sys

import pytest

from tests.support import ROOT, required

EXAMPLE = ROOT / "examples" / "digits.py"
# Importing torch fails as it does where there is none. SciPy would trip over a None in sys.modules.
WITHOUT_TORCH = f"""
import runpy, sys

class NoTorch:
    def find_spec(self, name, *_):
        if name == "torch":
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, NoTorch())
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
"""


@pytest.mark.further
def test_reads_unseen_digits_without_torch():
    required("sklearn"), required("tqdm")
    process = subprocess.run([sys.executable, "-c", WITHOUT_TORCH], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "Training: 100%" in process.stderr
    assert float(process.stdout.splitlines()[-1].partition("%")[0]) >= 97

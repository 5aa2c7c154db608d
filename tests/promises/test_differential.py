"""Random problems through the real oneDNN and through tilewright, in a process that loads oneDNN before NumPy."""

import subprocess
import sys

import pytest

from benchmarks.harness.peers import ROOT

pytestmark = [pytest.mark.further, pytest.mark.usefixtures("installable_peers")]

PLANTED = """
from benchmarks.harness import peers
peers.set_up()
import tilewright as tw
from tests.differential import run

shuffle = tw.shuffle  # misread: oneDNN's group size for PyTorch's number of groups
tw.shuffle = lambda src, groups, axis, **keywords: shuffle(src, src.shape[axis] // groups, axis, **keywords)
raise SystemExit(run.main("shuffle", 8))
"""


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize(
    "primitives",
    [
        "binary,eltwise,prelu,reorder,sum,concat,pool,resample,shuffle",
        "batch_norm,group_norm,layer_norm,lrn,reduce,softmax",
        "conv,deconv,depthwise_post_op,inner_product,matmul,matmul_compressed,matmul_mx,matmul_sparse",
        "rnn,rnn_int8",
    ],
)
def test_results_are_onednns(primitives, request):
    process = python("-m", "tests.differential", primitives, str(request.config.getoption("seeds") // 2))
    assert process.returncode == 0, process.stdout + process.stderr


def test_a_misread_meaning_is_caught():
    process = python("-c", PLANTED)
    assert process.returncode == 1 and "Mismatched elements" in process.stdout, process.stdout + process.stderr

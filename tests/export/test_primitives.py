"""Every primitive, forward and backward and with run-time sizes, gives the JIT's bits in a process without Python."""

import platform
import re
import subprocess
import sys

import numpy as np
import pytest

import tilewright as tw
from tests import qemu
from tests.export.resizing import together
from tests.export.support import exported, harness, run, tool, valgrind, write_calls
from tests.support import f32, integers, network, unavailable, using_isa
from tests.support.catalogue import CASES

pytestmark = pytest.mark.further

GROUPS = 8  # of kinds, each one program
KINDS = [*CASES]


def pytest_generate_tests(metafunc):
    if "kinds" in metafunc.fixturenames:
        seeds = metafunc.config.getoption("export_seeds")
        groups = GROUPS if seeds or "valgrind" in metafunc.function.__name__ else 2
        cases = [(KINDS[group::GROUPS], seed) for seed in range(seeds or 1) for group in range(groups)]
        metafunc.parametrize("kinds, draw", cases, ids=[f"{kinds[0]}_and_others-{seed}" for kinds, seed in cases])


def check(folder, function, declared, calls, *, isa=None, runner=(), compiler=()):
    program = tw.compile(function, *declared)
    outputs = write_calls(exported(program, folder, isa=isa), program, calls)
    child, parent = run(*runner, *harness(folder, *compiler)).splitlines()
    compared, workers, pooled = map(int, re.findall(r"\d+", parent))
    assert child == parent
    assert compared == outputs * (len(calls) + 8 + 1)
    assert workers == 2  # which were alive at the fork
    assert pooled >= 2
    print(f"{len(program.kernels)} kernels, {parent}")


def test_every_primitive_under_valgrind(kinds, draw, tmp_path):
    with using_isa("avx2"):
        check(tmp_path, *together(kinds, draw), runner=valgrind())


def test_on_this_processor(kinds, draw, tmp_path):
    check(tmp_path, *together(kinds, draw))


def test_padded_negative_and_zero_strides_and_empty_tensors(tmp_path):
    def function(x, backwards):
        return x @ x.T, (x + 1).T, tw.cumsum(backwards)

    x = integers(70, 90)
    views = x[:0], x[:, 3:80], x[::-1], np.broadcast_to(x[0], (9, 90)), x[:5, :0]
    calls = [[view, x[0, : len(view)][::-1]] for view in views]
    with using_isa("avx2"):
        check(tmp_path, function, [f32("n", "k"), tw.Desc(("n",), "f32", strides=(-1,))], calls, runner=valgrind())


def test_the_harness_sees_one_wrong_bit(tmp_path):
    program = tw.compile(tw.relu, f32("n"))
    write_calls(exported(program, tmp_path), program, [[integers(3)], [integers(9)]])
    stored = (tmp_path / "calls").read_bytes()
    (tmp_path / "calls").write_bytes(stored[:-1] + bytes([stored[-1] ^ 1]))
    done = subprocess.run(harness(tmp_path), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "call 1: output 0 differs\n")


def test_an_export_for_arm_runs_under_qemu(tmp_path, monkeypatch):
    """The network is exact, so this processor's results are Arm's too."""
    if not (sysroot := qemu.ARM / "aarch64-conda-linux-gnu" / "sysroot").exists():
        unavailable("there is no C library for AArch64: `make qemu` installs it")
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", "2.28"))  # as that C library is
    monkeypatch.setenv("ZIG_GLOBAL_CACHE_DIR", str(tmp_path / "cache"))
    runner = tool("qemu-aarch64"), "-cpu", "neoverse-n1", "-L", sysroot
    compiler = sys.executable, "-m", "ziglang", "cc", "-O2", "-rtlib=none", "-target", "aarch64-linux-gnu.2.28"
    compiler += ("-DNO_WORKERS_IN_CHILD",)  # QEMU aborts when the child of a process with threads starts one
    calls = [[integers(2, 3, 20, 24)], [integers(1, 3, 17, 9)]]
    declared = [f32("n", 3, "h", "w")]
    check(tmp_path, network, declared, calls, isa="neon_dot", runner=runner, compiler=compiler)
    if platform.machine() != "aarch64":
        with pytest.raises(tw.Unsupported, match="is for another architecture"):
            tw.load(tmp_path)

"""A sample of the kernel tests as other processors, where the real instructions run."""

import re
import sys

import pytest

from tests import qemu
from tests.support import unavailable

pytestmark = pytest.mark.qemu

PROCESSORS = {
    "sse41": ("x86_64", "Nehalem"),
    "avx2": ("x86_64", "Haswell"),
    "neon": ("aarch64", "cortex-a57"),
    "neon_dot": ("aarch64", "neoverse-n1"),
    "neon_i8mm": ("aarch64", "max,sve=off,sme=off,pauth=off"),
    "sve512": ("aarch64", "a64fx"),
    **{
        f"sve{bits}_i8mm": ("aarch64", f"max,sve-default-vector-length={bits // 8},pauth=off")
        for bits in (128, 256, 512)
    },
}
SCRIPT = """
import sys, pytest
from tilewright.cpu.target import isa
print("Chosen:", isa.current().name)
sys.modules["torch"] = None  # it would take minutes to import, so the few tests that need it skip
sys.exit(pytest.main({!r}))
"""


@pytest.fixture(scope="module")
def options(pytestconfig):
    """Collecting once at full speed leaves bytecode, and shows which files need importing."""
    count, seed = map(pytestconfig.getoption, ("qemu_sample", "sample_seed"))
    chosen = [f"--isa=best:{count}", f"--sample-seed={seed}", "-m", "kernel and not large", "-p", "no:cacheprovider"]
    listed = qemu.run(sys.executable, "-m", "pytest", "--collect-only", "-q", *chosen, "--isa=best").stdout
    return [*chosen, "--durations=5", *sorted({*re.findall(r"^(\S+\.py)::", listed, re.MULTILINE)})]


@pytest.mark.parametrize("name", PROCESSORS)
def test_kernels(name, request, monkeypatch):
    architecture, cpu = PROCESSORS[name]
    if reason := qemu.missing(architecture):
        unavailable(reason)
    if name == "avx2":  # QEMU's vmaskmov reads the lanes that it masks, and faults where no processor does
        monkeypatch.setenv("TESTS_WITHOUT_FENCES", "1")
    done = qemu.run(*qemu.python(architecture, cpu), "-c", SCRIPT.format(request.getfixturevalue("options")))
    print(done.stdout, done.stderr)
    assert (done.returncode, done.stdout.partition("\n")[0]) == (0, f"Chosen: {name}")

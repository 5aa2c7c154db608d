"""Python as another processor, under qemu-user. `make qemu` installs the one for AArch64."""

import compileall
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys

from benchmarks.harness import peers
from benchmarks.harness.peers import ROOT

VERSION = "{}.{}".format(*sys.version_info)
ARM = ROOT / ".peers" / f"aarch64-python{VERSION}"
INSTALLED = ARM / "installed"
PACKAGES = "numpy", "llvmlite", "ml_dtypes", "mpmath", "platformdirs", "pytest", "rich", "scipy", "typer"


def install():
    """The same versions as this Python has."""
    wanted = [f"{name}=={importlib.metadata.version(name)}" for name in PACKAGES]
    if INSTALLED.exists() and INSTALLED.read_text().split() == wanted:
        return
    shutil.rmtree(ARM, ignore_errors=True)
    peers.install(ARM, f"python={VERSION}", "sysroot_linux-aarch64=2.28", "libstdcxx", platform="linux-aarch64")
    platforms = [f"--platform=manylinux{glibc}_aarch64" for glibc in ("_2_28", "_2_27", "2014")]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--only-binary=:all:", *platforms]
    subprocess.run([*pip, f"--target={ARM}/lib/python{VERSION}/site-packages", *wanted], check=True)
    compileall.compile_dir(ARM / "lib" / f"python{VERSION}", maxlevels=3, quiet=2)
    INSTALLED.write_text("\n".join(wanted))


def missing(architecture):
    """Why that architecture cannot be emulated here, if it cannot."""
    if not shutil.which(f"qemu-{architecture}"):
        return f"qemu-{architecture} is not on PATH: install qemu-user"
    if architecture == "aarch64":
        return None if INSTALLED.exists() else "there is no Python for AArch64: `make qemu` installs it"
    return None if os.uname().machine == architecture else f"this Python is not for {architecture}"


def python(architecture, cpu):
    emulator = [f"qemu-{architecture}", "-cpu", cpu]
    if architecture != "aarch64":
        return [*emulator, sys.executable]
    return [*emulator, "-L", ARM / "aarch64-conda-linux-gnu" / "sysroot", ARM / "bin" / f"python{VERSION}"]


def run(*command):
    """Without the settings that are meant for the real processor, or for the test run outside."""
    dropped = re.compile(r"OPENBLAS_.*|NPY_.*|.*_MAX_CPU_ISA|PYTEST_.*|CI|PYTHONDONTWRITEBYTECODE")
    environment = {name: value for name, value in os.environ.items() if not dropped.fullmatch(name)} | {
        "OPENBLAS_NUM_THREADS": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONPATH": str(ROOT / "src"),
    }
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)


if __name__ == "__main__":
    install()

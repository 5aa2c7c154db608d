"""Installs the peers. It must not import NumPy: see `set_up`."""

import ctypes
import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
REQUIREMENTS = ROOT / "benchmarks" / "requirements.txt"
ONEDNN_VERSION = "3.13.4"
ONEDNN_PREFIX = ROOT / ".peers" / f"onednn-{ONEDNN_VERSION}"
ONEDNN_LIBRARY = ONEDNN_PREFIX / "lib" / "libdnnl.so"


def set_up() -> None:
    """Install what is missing and load oneDNN. Call it before NumPy loads a libstdc++ that is too old for oneDNN."""
    if sys.platform != "linux":
        sys.exit("The benchmarks run on Linux only.")
    if not ONEDNN_LIBRARY.exists():
        if not shutil.which("micromamba"):
            sys.exit("The benchmarks install oneDNN from conda-forge with micromamba, which is not on PATH.")
        package = f"onednn={ONEDNN_VERSION}=omp*"
        _install("oneDNN", ["micromamba", "create", "-qy", "-p", str(ONEDNN_PREFIX), "-c", "conda-forge", package])
    if not all(_installed(line) for line in REQUIREMENTS.read_text().splitlines() if not line.startswith("#")):
        _install("the Python packages", [sys.executable, "-m", "pip", "install", "-qr", str(REQUIREMENTS)])
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    ctypes.CDLL(str(ONEDNN_LIBRARY))


def versions() -> str:
    return f"oneDNN {ONEDNN_VERSION} (OpenMP), ONNX Runtime {importlib.metadata.version('onnxruntime')}"


def _installed(package: str) -> bool:
    return any(importlib.metadata.distributions(name=package))


def _install(what: str, command: list[str]) -> None:
    print(f"Installing {what}...", flush=True)
    if subprocess.run(command).returncode:
        sys.exit(f"Could not install {what}: `{' '.join(command)}` failed.")

"""Installs oneDNN; the other peers are the `bench` extra. It must not import NumPy: see `set_up`."""

import ctypes
import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ONEDNN_VERSION = "3.13.4"
ONEDNN_PREFIX = ROOT / ".peers" / f"onednn-{ONEDNN_VERSION}"
ONEDNN_LIBRARY = ONEDNN_PREFIX / "lib" / "libdnnl.so"


def install(prefix: Path, *packages: str, platform: str | None = None) -> None:
    if not shutil.which("micromamba"):
        sys.exit(f"{prefix.name} comes from conda-forge with micromamba, which is not on PATH.")
    print(f"Installing {prefix.name}...", file=sys.stderr)
    options = ["--platform", platform] if platform else []
    subprocess.run(["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *options, *packages], check=True)


def set_up() -> None:
    """Install oneDNN if it is missing, and load it. Call it before NumPy loads a libstdc++ that is too old for it."""
    if sys.platform != "linux":
        sys.exit("The benchmarks run on Linux only.")
    if not ONEDNN_LIBRARY.exists():
        install(ONEDNN_PREFIX, f"onednn={ONEDNN_VERSION}=omp*")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    for name in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":  # they keep NumPy from its best kernels
        os.environ.pop(name, None)
    ctypes.CDLL(str(ONEDNN_LIBRARY))


def versions() -> str:
    packages = {"ONNX Runtime": "onnxruntime", "NumPy": "numpy", "SciPy": "scipy"}
    others = (f"{name} {importlib.metadata.version(package)}" for name, package in packages.items())
    return ", ".join([f"oneDNN {ONEDNN_VERSION} (OpenMP)", *others])

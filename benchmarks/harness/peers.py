"""Installs the peers that are not in the `bench` extra. It must not import NumPy: see `set_up`."""

import ctypes
import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).resolve().parents[2]
LIBRARIES = OURS, ONNX_RUNTIME, OPENVINO = "tilewright", "ONNX Runtime", "OpenVINO"  # that run ONNX files
ONEDNN_VERSION = "3.13.4"
ONEDNN_PREFIX = ROOT / ".peers" / f"onednn-{ONEDNN_VERSION}"
ONEDNN_LIBRARY = ONEDNN_PREFIX / "lib" / "libdnnl.so"
OPENVINO_VERSION = "2026.5.1"
OPENVINO_PREFIX = ROOT / ".peers" / f"openvino-{OPENVINO_VERSION}"
LLAMA_CPP_VERSION = "9222"
LLAMA_CPP_PREFIX = ROOT / ".peers" / f"llama.cpp-{LLAMA_CPP_VERSION}"
LLAMA_CPP_LIBRARY = LLAMA_CPP_PREFIX / "lib" / "libllama.so"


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
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(ROOT / ".peers" / "inductor")  # it takes minutes to fill
    for name in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":  # they keep NumPy from its best kernels
        os.environ.pop(name, None)
    ctypes.CDLL(str(ONEDNN_LIBRARY))


def install_openvino() -> None:
    """Apart and with no dependencies, since one of them is its telemetry."""
    if not OPENVINO_PREFIX.exists():
        print(f"Installing {OPENVINO_PREFIX.name}...", file=sys.stderr)
        options = "--quiet", "--no-deps", "--no-compile", f"--target={OPENVINO_PREFIX}"
        subprocess.run([sys.executable, "-m", "pip", "install", *options, f"openvino=={OPENVINO_VERSION}"], check=True)


def openvino() -> ModuleType:
    install_openvino()
    sys.modules["openvino_telemetry"] = None  # in case something else has installed it
    sys.path.insert(0, str(OPENVINO_PREFIX))
    return importlib.import_module("openvino")


def install_llama_cpp() -> None:
    if not LLAMA_CPP_LIBRARY.exists():
        install(LLAMA_CPP_PREFIX, f"llama.cpp={LLAMA_CPP_VERSION}=cpu*")


def llama_cpp() -> ctypes.CDLL:
    """Like oneDNN, it must load before NumPy."""
    install_llama_cpp()
    return ctypes.CDLL(str(LLAMA_CPP_LIBRARY))


def versions(of_models: bool = False) -> str:
    if of_models:
        return f"{ONNX_RUNTIME} {importlib.metadata.version('onnxruntime')}, {OPENVINO} {OPENVINO_VERSION}"
    names = "torch", "transformers", "NumPy", "SciPy"
    packages = {"ONNX Runtime": "onnxruntime"} | dict(zip(names, names))
    others = (f"{name} {importlib.metadata.version(package)}" for name, package in packages.items())
    apart = f"oneDNN {ONEDNN_VERSION} (OpenMP)", f"OpenVINO {OPENVINO_VERSION}", f"llama.cpp {LLAMA_CPP_VERSION}"
    return ", ".join([*apart, *others])

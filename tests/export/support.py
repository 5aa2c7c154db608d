"""Building and running C programs that use an export."""

import ctypes
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np

import tilewright as tw
from tests.support import required, unavailable
from tilewright.core.arrays import describe
from tilewright.core.desc import MAX_RANK
from tilewright.core.tree import leaves
from tilewright.cpu.runtime.table import dlpack_type
from tilewright.cpu.target.isa import ISAS, runs_here

HERE = Path(__file__).parent
STRICT = "-Wall", "-Wextra", "-Werror"


def tool(name):
    return shutil.which(name) or unavailable(f"{name} is not on PATH")


def valgrind():
    """Its command. Its processor has AVX2 and no more. Without fair turns, a thread that spins holds up the others."""
    if platform.machine() != "x86_64" or not runs_here(ISAS["avx2"]):
        unavailable("this processor lacks AVX2")
    return tool("valgrind"), "--quiet", "--leak-check=full", "--error-exitcode=99", "--fair-sched=yes"


def exported(program, folder, name="model", **options):
    required("ziglang")
    program.export(folder, name, **options)
    return folder


def run(*command, **options):
    """What it prints. It must succeed, and complain of nothing."""
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=1200, **options)
    assert (done.returncode, done.stderr) == (0, ""), f"{done.stdout[-2000:]}\n{done.stderr[:6000]}"
    return done.stdout


def harness(folder, *compiler):
    """The command for harness.c, on the export and the calls in a folder."""
    compiler = compiler or [tool("cc")]
    run(*compiler, *STRICT, "-g", f"-I{folder}", HERE / "harness.c", "-o", folder / "harness", "-pthread", "-ldl")
    return folder / "harness", folder / "libmodel.so", folder / "calls"


def write_calls(folder, program, calls):
    """Stores each call's inputs, and the results that `program` gives in this process. Returns how many a call has."""
    with open(folder / "calls", "wb") as file:
        for arguments in calls:
            results = [*leaves(program(*arguments)).values()]
            for tensor in *program._interface.signature.flat_inputs(arguments), *results:
                _write_tensor(file, tensor.buffer if isinstance(tensor, tw.Memory) else np.asarray(tensor))
    return len(results)


def _write_tensor(file, array):
    low, high = np.lib.array_utils.byte_bounds(array) if array.size else [array.ctypes.data] * 2
    offset, spare = array.ctypes.data - low, [0] * (MAX_RANK - array.ndim)
    strides = [stride // array.itemsize for stride in array.strides]
    dtype = dlpack_type(describe(array, "tensor").dtype)
    file.write(np.array([dtype, array.ndim, high - low, offset, *array.shape, *spare, *strides, *spare], np.int64))
    file.write(ctypes.string_at(low, high - low))

"""What tests of every kind share."""

import contextlib
import importlib
import os
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tilewright.cpu.codegen import jit
from tilewright.cpu.runtime.threads import using_threads
from tilewright.cpu.target.isa import ISAS, emulated, runs_here, using

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data"


def unavailable(reason):
    """Skips the test, except in CI, where everything is installed and a skip would hide a broken set-up."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def required(module):
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        return unavailable(f"{module} is not installed")


def using_isa(name):
    """An ISA that this processor cannot run keeps its widths and tiles, on the instructions that it has."""
    if name not in ISAS:
        required("triton")
        return importlib.import_module("tests.support.gpus").using_gpu(name)
    isa = ISAS[name]
    return using(isa if runs_here(isa) else emulated(isa))


threads = using_threads


def reference(function, *inputs):
    return tw.compile(function, *inputs, engine="reference")(*inputs)


def integers(*shape, seed=0):
    """Small whole numbers in f32. Their sums and products are exact in any order, so no tolerance is needed."""
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(np.float32)


def assert_same(got, expected):
    """Equal in shape, type and value, with NaN equal to NaN."""
    np.testing.assert_array_equal(np.asarray(got), np.asarray(expected), strict=True)


def assert_exact(function, *arrays):
    assert_same(function(*arrays), reference(function, *arrays))


def channels_last(array):
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)


def f32(*shape, layout=None):
    return tw.Desc(shape, "f32", layout)


def numpy_type(name):
    return tw.Desc((), name).dtype.numpy


def every_value(name):
    """The finite ones of a type, in order."""
    dtype = numpy_type(name)
    if name[0] in "su":
        return np.arange(ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max + 1.0)
    with np.errstate(invalid="ignore"):
        values = np.arange(1 << tw.Desc((), name).dtype.bits).astype(f"u{dtype.itemsize}").view(dtype).astype(float)
    return np.unique(values[np.isfinite(values)])


def refused(message):
    """Expects InvalidArgument with a message that starts this way."""
    return pytest.raises(tw.InvalidArgument, match=f"^{re.escape(message)}")


@contextlib.contextmanager
def no_new_code():
    tw.relu(0.0)  # the runner is loaded by the first call in a process
    jit.recent.clear()  # so that code which an earlier test made counts too
    before = jit.statistics.copy()
    yield
    assert jit.statistics == before


def peak_bytes(function):
    """The most that a call allocates, once an earlier one has compiled it. NumPy reports its arrays to tracemalloc."""
    function()
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def network(x):
    """Every kind of kernel, for images of any size. It is exact on `integers`."""
    y = tw.conv(x, integers(20, 3, 3, 3), integers(20), padding=1, post=["relu"])
    y = tw.pool(y, "max", 3, stride=2, padding=1)
    z = tw.conv(tw.conv(y, integers(20, 1, 3, 3), padding="same", groups=20), integers(20, 20, 1, 1)) + y
    pooled = tw.pool(z, "max", z.shape[2:]).reshape(z.shape[0], 20)
    logits = tw.inner_product(pooled, np.sign(integers(10, 20)))
    return tw.softmax(logits * 256, post=[tw.post.binary(0, "gt")]) + logits


def in_new_process(function, *arguments, **environment):
    """Calls a test module's function in a fresh interpreter, which must exit cleanly, and returns what it printed."""
    code = f"from {function.__module__} import {function.__name__} as function; function(*{arguments!r})"
    return run_python(code, **environment)


def run_python(code, **environment):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-W", "error", "-c", code],
        env=os.environ | {"PYTHONPATH": path} | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, ""), f"{done.stdout[-2000:]}\n{done.stderr}"
    return done.stdout.strip()

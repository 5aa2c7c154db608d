"""What tests of every kind share."""

import contextlib
import importlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright.cpu.isa import RECORDS, emulated, runs_here, using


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
    """A record that this processor cannot run keeps its widths and tiles, on the instructions that it has."""
    record = RECORDS[name]
    return using(record if runs_here(record) else emulated(record))


@contextlib.contextmanager
def threads(count):
    before = tw.get_num_threads()
    tw.set_num_threads(count)
    try:
        yield
    finally:
        tw.set_num_threads(before)


def reference(function, *inputs):
    return tw.compile(function, *inputs, engine="reference")(*inputs)


def integers(*shape, seed=0):
    """Small whole numbers in f32. Their sums and products are exact in any order, so no tolerance is needed."""
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(np.float32)


def assert_same(got, expected):
    """Equal in shape, type and value, with NaN equal to NaN."""
    np.testing.assert_array_equal(np.asarray(got), np.asarray(expected), strict=True)


def in_new_process(function, *arguments, **environment):
    """Calls a function of a test module in a fresh interpreter, which must exit cleanly, and returns what it printed."""
    code = f"from {function.__module__} import {function.__name__} as function; function(*{arguments!r})"
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-W", "error", "-c", code],
        env=os.environ | {"PYTHONPATH": path} | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert (done.returncode, done.stderr) == (0, ""), f"{done.stdout[-2000:]}\n{done.stderr}"
    return done.stdout.strip()

"""The key of the kernel cache must change with any source that decides machine code."""

import sys
from pathlib import Path

import tilewright.cpu.executable  # noqa: F401  and with it every generator
from tilewright.cpu.codegen.jit import Code
from tilewright.engine import disk_cache


def kinds(base=Code):
    return {kind for child in base.__subclasses__() for kind in (child, *kinds(child))}


OURS = [kind for kind in kinds() if kind.__module__.startswith("tilewright.")]


def test_every_generator_is_hashed():
    assert {"Brgemm", "Nest", "Runner"} <= {kind.__name__ for kind in OURS}
    assert {Path(sys.modules[kind.__module__].__file__) for kind in OURS} <= {*map(Path, disk_cache.sources())}


def test_no_two_kinds_of_code_share_a_name():
    """The key has a kind's name and not its module."""
    assert len({kind.__qualname__ for kind in OURS}) == len(OURS)

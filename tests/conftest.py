import contextlib
import importlib.util
import os
import shutil
import sys
import tempfile

import pytest

from benchmarks.harness import peers
from tests.support import required, unavailable, using_isa
from tests.support.isas import GPUS, isa_of, sample, shares
from tilewright.cpu.codegen.emitter import CheckedIsa
from tilewright.cpu.target.isa import ISAS, current, runs_here, using

# These need torch even to be collected. Without it, the fixture `torch` still tells of the gap.
collect_ignore = [] if importlib.util.find_spec("torch") else ["frontends/torch"]


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=16, help="random problems per operation and instruction set")
    parser.addoption(
        "--isa",
        default="best:240,avx2:50,all:5",
        help="where kernel tests run: ISAs, best, native or all, each whole or as NAME:COUNT (default: %(default)s)",
    )
    parser.addoption("--sample-seed", default="0", help="draws other tests for each COUNT")
    parser.addoption(
        "--every-type", action="store_true", help="torch's special values in each type, and not a drawn one"
    )
    parser.addoption(
        "--export-seeds", type=int, default=0, help="exported problems of each primitive, with valgrind and without"
    )
    parser.addoption("--qemu-sample", type=int, default=8, help="kernel tests drawn for each processor under QEMU")


def pytest_configure(config):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it when it is first imported
    if hasattr(config, "workerinput"):  # xdist's workers inherit the folder, and share what they compile
        return
    cache = tempfile.TemporaryDirectory(prefix="tilewright-tests-")
    os.environ["TILEWRIGHT_CACHE_DIR"] = cache.name
    config.add_cleanup(cache.cleanup)


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("seeds")))
    if "isa" in metafunc.fixturenames and not pins_isas(metafunc.definition):
        metafunc.parametrize("isa", shares(metafunc.config.getoption("isa")), indirect=True, ids=label)


def pins_isas(test):
    return any(mark.args[0] == "isa" for mark in test.iter_markers("parametrize"))


def label(name):
    return name if name in GPUS or runs_here(ISAS[name]) else f"{name}_emulated"


def pytest_itemcollected(item):
    if isa_of(item) and not pins_isas(item):
        item.add_marker("kernel")


def suits_a_gpu(item, name):
    return not item.get_closest_marker("cpu") and not (name == "interpreter" and item.get_closest_marker("large"))


@pytest.hookimpl(trylast=True)  # samples are of what -k and -m leave
def pytest_collection_modifyitems(config, items):
    dropped = set()
    for name, count in shares(config.getoption("isa")).items():
        own = {item for item in items if isa_of(item) == name and item.get_closest_marker("kernel")}
        fitting = {item for item in own if name not in GPUS or suits_a_gpu(item, name)}
        dropped |= own - sample(fitting, count, config.getoption("sample_seed"))
    config.hook.pytest_deselected(items=[*dropped])
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture
def isa(request):
    """Runs the test on each ISA that --isa gives it to, and gives its name.

    The best one runs the code that users get, which it shares with all other tests. The others check assumptions.
    """
    is_checked = request.node.get_closest_marker("kernel") and request.param in ISAS.keys() - {current().name}
    with using_isa(request.param), using(CheckedIsa(**vars(current()))) if is_checked else contextlib.nullcontext():
        yield request.param


@pytest.fixture
def installable_peers():
    if sys.platform != "linux" or not (peers.ONEDNN_LIBRARY.exists() or shutil.which("micromamba")):
        unavailable("oneDNN needs Linux and micromamba")


@pytest.fixture
def torch():
    return required("torch")


@pytest.fixture
def tilewright(monkeypatch, capsys):
    """Runs the command, and gives its exit code and both streams."""
    from tilewright.cli import main  # it loads the command-line libraries

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["tilewright", *arguments])
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code, *capsys.readouterr()

    return call

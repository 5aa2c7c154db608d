import os
import tempfile

import pytest

from tilewright.cpu.isa import RECORDS, runs_here

pytest.register_assert_rewrite("support", "layouts", "problems")

from support import required, using_isa  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=16, help="random problems per operation and instruction set")


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # xdist's workers inherit the folder, and share what they compile
        return
    cache = tempfile.TemporaryDirectory(prefix="tilewright-tests-")
    os.environ["TILEWRIGHT_CACHE_DIR"] = cache.name
    config.add_cleanup(cache.cleanup)


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("seeds")))


def label(name):
    return name if runs_here(RECORDS[name]) else f"{name}_emulated"


@pytest.fixture(params=RECORDS, ids=label)
def isa(request):
    """Runs the test at each instruction-set record, and gives the record's name."""
    with using_isa(request.param):
        yield request.param


@pytest.fixture(params=["portable", "avx2", "avx512_bf16"], ids=label)
def width(request):
    """Runs the test at one record of each vector width. The AVX-512 records differ only on narrow types."""
    with using_isa(request.param):
        yield request.param


@pytest.fixture
def torch():
    return required("torch")

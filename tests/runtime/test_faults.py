"""A host that refuses something: room in the kernel cache, memory, or the right to execute it.

Limits are set in a child process, since most cannot be lifted. test_process.py has the damaged caches.
"""

import contextlib
import ctypes
import importlib
import itertools
import mmap
import os
import resource
from pathlib import Path

import numpy as np
import platformdirs
import pytest

import tilewright as tw
from tests.support import assert_same, f32, in_new_process, integers, refused
from tilewright.cpu.codegen import jit
from tilewright.cpu.codegen.binder import Binder
from tilewright.engine import disk_cache

NOBODY = 65534
PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1


def origin_of_code(slope=3):
    """Compiles and checks a program as a new process would."""
    tw.relu(integers(3))  # the runner is loaded once, so it must not count
    for code in [code for code in jit.recent if not isinstance(code, Binder)]:  # which all programs share
        del jit.recent[code]
    before, x = jit.statistics.copy(), integers(9)
    assert_same(tw.compile(lambda x: tw.eltwise(x, "linear", slope, 1), x)(x), slope * x + 1)
    return " and ".join(jit.statistics - before)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    tw.relu(integers(3))
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    return tmp_path


def fill_and_then_lock_the_cache(folder):
    os.chdir(folder)  # so that another user needs no way through its parents
    assert origin_of_code() == "compiled"
    entries = sorted(os.listdir())
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, usual[1]))  # writes stop part of the way, as on a full disk
    assert [*map(origin_of_code, (3, 4, 4))] == ["from disk", "compiled", "compiled"]
    resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    os.chmod(".", 0o555)
    if os.geteuid() == 0:  # whom no permission stops
        os.seteuid(NOBODY)
    assert [*map(origin_of_code, (3, 4, 4))] == ["from disk", "compiled", "compiled"]
    assert sorted(os.listdir()) == entries


def test_a_full_or_read_only_cache_is_still_read(tmp_path):
    in_new_process(fill_and_then_lock_the_cache, str(tmp_path), TILEWRIGHT_CACHE_DIR=".")


def write_at_once():
    def content(number):
        return bytes([number]) * 40_000

    children = []
    for _ in range(4):
        if child := os.fork():
            children.append(child)
            continue
        status = 1
        try:
            os.getpid = lambda: 1  # as in containers that share a volume
            origin_of_code()
            for number in itertools.islice(itertools.cycle(range(40)), 80):  # more than there is room for
                disk_cache.write(str(number), content(number))
                assert disk_cache.read(str(number)) in (content(number), None)
            status = 0
        finally:
            os._exit(status)
    print(*(os.waitpid(child, 0)[1] for child in children))


def test_processes_write_and_sweep_one_cache_at_once(tmp_path):
    settings = {"TILEWRIGHT_CACHE_DIR": str(tmp_path), "TILEWRIGHT_KERNEL_CACHE_CAPACITY": "1", "OMP_NUM_THREADS": "1"}
    assert in_new_process(write_at_once, **settings) == "0 0 0 0"
    assert {path.suffix for path in tmp_path.iterdir()} == {".kernel"}


def test_the_cache_stays_within_its_capacity_and_drops_the_oldest(cache, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_KERNEL_CACHE_CAPACITY", "1")
    strangers, abandoned = [cache / "notes.txt", cache / "my.kernel"], cache / f"{'0' * 40}.{'0' * 16}"
    for path in (*strangers, abandoned):
        path.write_bytes(b"0")
        os.utime(path, (0, 0))
    for number in range(150):
        disk_cache.write(str(number), bytes(12_000))
        os.utime(disk_cache._path(str(number)), (number + 1,) * 2)
        assert sum(entry.stat().st_size for entry in os.scandir(cache)) <= 1 << 20
    kept = [number for number in range(150) if disk_cache.read(str(number))]
    assert len(kept) >= 60 and kept == [*range(150 - len(kept), 150)]
    assert all(path.exists() for path in strangers) and not abandoned.exists()


def test_a_capacity_of_zero_writes_nothing(cache, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_KERNEL_CACHE_CAPACITY", "0")
    assert origin_of_code() == "compiled"
    assert not [*cache.iterdir()]


def pipe(path, _):
    path.unlink()
    os.mkfifo(path)


def endless(path, _):
    path.unlink()
    path.symlink_to("/dev/zero")


def enormous(path, _):
    os.truncate(path, 1 << 40)


def of_another_user(path, monkeypatch):
    if os.geteuid() == 0:
        os.chown(path, NOBODY, NOBODY)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: NOBODY)


@pytest.mark.parametrize("spoil", [pipe, endless, enormous, of_another_user])
def test_an_entry_that_is_not_ours_is_passed_over(spoil, cache, monkeypatch):
    assert [origin_of_code(), origin_of_code()] == ["compiled", "from disk"]
    for path in [*cache.iterdir()]:
        spoil(path, monkeypatch)
    assert origin_of_code() == "compiled"


def test_a_user_without_a_home(monkeypatch, tmp_path):
    def unknown(uid):
        raise KeyError(uid)

    for name in ("TILEWRIGHT_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", unknown)
    monkeypatch.chdir(tmp_path)
    with contextlib.suppress(RuntimeError):
        pytest.skip(f"this platformdirs makes one up: {platformdirs.user_cache_dir()}")
    assert origin_of_code() == "compiled"


def forbid_executable_memory():
    x = integers(5)
    program = tw.compile(tw.relu, x)
    program(x)
    if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (REFUSE_EXEC_GAIN, 0, 0, 0))):
        return print("unknown")
    for _ in range(2):
        with pytest.raises(tw.Unsupported, match="forbids executable memory"):
            tw.tanh(x)
    return assert_same(program(x), np.maximum(x, 0))


def test_a_host_that_forbids_executable_memory():
    if in_new_process(forbid_executable_memory):
        pytest.skip("PR_SET_MDWE needs Linux 6.3")


@contextlib.contextmanager
def room_for(nbytes):
    used, usual = int(Path("/proc/self/statm").read_text().split()[0]), resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used * mmap.PAGESIZE + nbytes, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, usual)


def run_out_of_address_space():
    x, small = np.ones((4000, 1), np.float32), integers(3, 1)
    tw.compile(tw.relu, x, engine="reference"), importlib.import_module("tilewright.cpu.tuning")  # Python's own part
    for megabytes in (1, 4, 30):  # in the first call of all, which also makes the runner
        with room_for(megabytes << 20), pytest.raises(tw.OutOfMemory, match="too little memory to generate code"):
            tw.relu(x)
    with room_for(500 << 20):  # for LLVM's library too
        assert_same(tw.relu(x), x)

    def in_scratch(x):
        return (x @ x.T) @ x

    for function in (lambda x: x + x.T, in_scratch):
        program = tw.compile(function, f32("n", 1))
        program(small)
        with room_for(16 << 20):
            for _ in range(2):  # a call that failed leaves no trace
                with pytest.raises(tw.OutOfMemory, match=r"too little memory for (64|71),\d{3},\d{3} more bytes"):
                    program(x)
                assert_same(program(small), function(small))

    program, square = tw.compile(tw.relu, f32(500, 500)), integers(500, 500)
    tw.set_num_threads(8)
    for megabytes in range(2, 60, 6):  # first the threads' own memory is refused, and then their stacks
        with room_for(megabytes << 20), contextlib.suppress(tw.OutOfMemory):
            result = program(square)
    assert_same(result, np.maximum(square, 0))


def run_out_of_mappings():
    tw.relu(integers(3))
    if int(Path("/proc/sys/vm/max_map_count").read_text()) > 100_000:
        return
    held = []
    with contextlib.suppress(OSError, MemoryError):
        while True:
            held.append(mmap.mmap(-1, 1))
    refusals = 0
    for slope in range(16):
        held.pop().close()
        try:
            tw.eltwise(integers(3), "linear", slope, 0)
        except tw.OutOfMemory:
            refusals += 1
    held.clear()
    assert 0 < refusals < 16


@pytest.mark.parametrize("scenario", [run_out_of_address_space, run_out_of_mappings])
def test_a_process_goes_on_after_an_allocation_fails(scenario, tmp_path):
    in_new_process(scenario, OMP_NUM_THREADS="1", TILEWRIGHT_CACHE_DIR=str(tmp_path))


def repeated(*shape):
    return np.broadcast_to(np.float32(1), shape)


@pytest.mark.parametrize(
    "call",
    [
        lambda: tw.relu(repeated(1 << 50)),
        lambda: tw.Memory(f32(1 << 50)),
        lambda: tw.compile(lambda x: x + repeated(1 << 50), f32(1)),
        lambda: tw.conv(repeated(1 << 40, 16, 6, 6), integers(16, 16, 3, 3), algorithm="winograd"),
        lambda: tw.rnn(repeated(1 << 48, 1, 2), "vanilla", *[integers(1, 1, 2, 1, 2)] * 2),
    ],
    ids=["result", "memory", "constant", "many_blocks", "many_steps"],
)
def test_more_than_any_machine_has(call):
    with pytest.raises(tw.OutOfMemory, match=r"^cpu: too little memory for [\d,]+ more bytes"):
        call()


def test_a_result_whose_size_needs_more_than_64_bits():
    with refused("program: result: expected at most 2**56 elements"):
        tw.iota((1 << 31,) * 3)

"""Living in a process: imports, threads, fork, signals, the environment and the disk cache."""

import os
import signal
import threading
import warnings

import numpy as np
import pytest
from support import assert_same, f32, in_new_process, integers, network, reference, required, run_python, threads

import tilewright as tw
from tilewright.cpu import jit
from tilewright.cpu.isa import RECORDS, runs_here


def test_importing_and_running_f32_load_no_extra_and_no_command_line_library():
    code = "import sys, numpy, tilewright as tw; tw.relu(numpy.ones(3, 'f')); print(*sys.modules)"
    loaded = {name.partition(".")[0] for name in run_python(code).split()}
    assert "tilewright" in loaded
    assert not loaded & {"torch", "triton", "onnx", "scipy", "PIL", "ml_dtypes", "typer", "click", "rich"}


@pytest.mark.parametrize(("value", "count"), [("3", 3), (" 5,2", 5), ("", None), ("0", None), ("many", None)])
def test_omp_num_threads(value, count):
    printed = run_python("import tilewright as tw; print(tw.get_num_threads())", OMP_NUM_THREADS=value)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    assert int(printed) == (count or cores)


def test_threadpoolctl_sees_and_limits_the_pool():
    threadpoolctl = required("threadpoolctl")
    with threads(3):
        assert [
            pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "tilewright"
        ] == [3]
        with threadpoolctl.threadpool_limits(1):
            assert tw.get_num_threads() == 1
        assert tw.get_num_threads() == 3


@pytest.mark.parametrize(
    ("environment", "record"),
    [
        ({"ONEDNN_MAX_CPU_ISA": "Sse41"}, "sse41"),
        ({"ONEDNN_MAX_CPU_ISA": "SSE41", "TILEWRIGHT_MAX_CPU_ISA": "avx2"}, "avx2"),
    ],
)
def test_the_environment_caps_the_instruction_set(environment, record):
    code = "import tilewright as tw; print(tw.compile(tw.relu, tw.Desc((3,), 'f32')).kernels[0].isa)"
    if not runs_here(RECORDS[record]):
        pytest.skip(f"this processor lacks {record}")
    assert run_python(code, **{"TILEWRIGHT_MAX_CPU_ISA": ""} | environment) == record


def fork_and_run(beside_a_caller):
    tw.set_num_threads(2)
    program = tw.compile(network, f32("n", 3, "h", "w"))
    x, other = integers(2, 3, 64, 64), integers(3, 3, 40, 50)
    expected, other_expected = reference(network, x), reference(network, other)
    done = threading.Event()

    def keep_calling():
        while not done.is_set():
            assert_same(program(x), expected)

    if beside_a_caller:
        warnings.filterwarnings("ignore", ".*multi-threaded")  # by the thread below
        threading.Thread(target=keep_calling).start()
    try:
        for _ in range(5):
            assert_same(program(x), expected)
            if not (child := os.fork()):
                signal.alarm(30)  # a child that hangs must not outlive the test
                is_right = (program(other) == other_expected).all() and tw.eltwise(x, "abs").min() == 0
                os._exit(0 if is_right else 1)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    finally:
        done.set()


@pytest.mark.parametrize("beside_a_caller", [False, True])
def test_a_forked_child_runs_and_compiles(beside_a_caller):
    assert in_new_process(fork_and_run, beside_a_caller).split() == ["0"] * 5


def interrupt():
    """The signal comes once the first kernel has run, and must stop the program before its last."""

    def long(progress, x):
        progress[0] = 1
        for _ in range(200):
            x = x @ x
        progress[1] = x[0, 0]

    def press_ctrl_c():
        while not progress[0]:
            pass
        signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
    progress, x = np.zeros(2, np.float32), np.eye(1500, dtype=np.float32)
    program = tw.compile(long, progress, x)
    threading.Thread(target=press_ctrl_c, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        program(progress, x)
    assert_same(tw.matmul(x, x), x)
    print(progress.tolist())


def test_ctrl_c_stops_a_program_between_kernels():
    assert in_new_process(interrupt) == "[1.0, 0.0]"


def exit_beside_a_caller():
    x, has_run = integers(300, 300), threading.Event()

    def keep_calling():
        while True:
            tw.matmul(x, x)
            has_run.set()

    threading.Thread(target=keep_calling, daemon=True).start()
    print(has_run.wait())


def test_the_interpreter_exits_cleanly_while_a_kernel_runs():
    assert in_new_process(exit_beside_a_caller, OMP_NUM_THREADS="3") == "True"


def test_a_program_keeps_its_code_when_the_cache_drops_it():
    x = integers(9, 9)
    program = tw.compile(lambda x: tw.eltwise(x, "linear", 3, 7), x)
    jit.load.cache_clear()
    assert_same(program(x), 3 * x + 7)


@pytest.fixture
def compile_with_cache(monkeypatch):
    """Compiles and checks a program as a new process would, and returns where its code came from."""
    tw.relu(integers(3))  # the runner is loaded once, so it must not count

    def run(folder):
        monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(folder))
        jit.load.cache_clear()
        before, x = jit.statistics.copy(), integers(9, 9)
        assert_same(tw.compile(lambda x: x @ x + 1, x)(x), x @ x + 1)
        return set(jit.statistics - before)

    return run


def report_statistics():
    assert_same(tw.matmul(integers(9, 9), integers(9, 9)), integers(9, 9) @ integers(9, 9))
    print(*jit.statistics)


def test_a_second_process_compiles_nothing(tmp_path):
    folder = tmp_path / "new" / "cache"
    for hash_seed, source in [("1", "compiled"), ("2", "from disk")]:
        assert in_new_process(report_statistics, TILEWRIGHT_CACHE_DIR=str(folder), PYTHONHASHSEED=hash_seed) == source
    assert folder.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda content, _: b"",
        lambda content, _: content[: len(content) // 2],
        lambda content, _: content[:200] + bytes([content[200] ^ 1]) + content[201:],
        lambda _, neighbour: neighbour,
    ],
    ids=["empty", "cut_short", "one_bit", "swapped"],
)
def test_a_damaged_cache_is_mended(damage, compile_with_cache, tmp_path):
    assert compile_with_cache(tmp_path) == {"compiled"}
    contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for place, (path, content) in enumerate(contents.items()):
        path.write_bytes(damage(content, list(contents.values())[place - 1]))
    assert compile_with_cache(tmp_path) == {"compiled"}
    assert compile_with_cache(tmp_path) == {"from disk"}


def test_a_cache_that_cannot_be_made_costs_only_time(compile_with_cache, tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    for _ in range(2):
        assert compile_with_cache(tmp_path / "file" / "cache") == {"compiled"}


def test_entries_that_cannot_be_replaced_leave_no_litter(compile_with_cache, tmp_path):
    compile_with_cache(tmp_path)
    entries = set(tmp_path.iterdir())
    for path in entries:
        path.unlink()
        path.mkdir()
    assert compile_with_cache(tmp_path) == {"compiled"}
    assert set(tmp_path.iterdir()) == entries

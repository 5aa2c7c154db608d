"""Living in a process: imports, threads, fork, signals, the environment and the disk cache."""

import itertools
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, f32, in_new_process, integers, network, reference, required, run_python, threads
from tilewright.core.dtypes import BF16
from tilewright.cpu import assembly
from tilewright.cpu.codegen import jit
from tilewright.cpu.runtime.threads import using_team, worker_ids
from tilewright.cpu.target import linux
from tilewright.cpu.target.isa import ISAS, runs_here
from tilewright.kernels import formula


def test_importing_and_running_f32_load_no_extra_and_no_command_line_library():
    code = "import sys, numpy, tilewright as tw; tw.relu(numpy.ones(3, 'f')); print(*sys.modules)"
    loaded = {name.partition(".")[0] for name in run_python(code).split()}
    assert "tilewright" in loaded
    assert not loaded & {"torch", "triton", "onnx", "scipy", "PIL", "ml_dtypes", "typer", "click", "rich"}


@pytest.mark.parametrize(("value", "count"), [("3", 3), (" 5,2", 5), ("", None), ("0", None), ("many", None)])
def test_omp_num_threads(value, count):
    printed = run_python("import tilewright as tw; print(tw.get_num_threads())", OMP_NUM_THREADS=value)
    assert int(printed) == (count or linux.cores())


def test_the_default_number_of_threads_follows_the_affinity_mask():
    code = "import os; os.sched_setaffinity(0, [max(os.sched_getaffinity(0))]); import tilewright as tw"
    assert run_python(f"{code}; print(tw.get_num_threads())", OMP_NUM_THREADS="") == "1"


def version_1(folder, quota):
    return {f"cpu/{folder}/cpu.cfs_quota_us": quota, f"cpu/{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "125000 50000"}, 3),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "9000000 100000"}, 64),
        ("0::/pod/a:b", {"pod/a:b/cpu.max": "800000 100000", "pod/cpu.max": "600000 100000"}, 6),
        ("0::/pod/ours", {"pod/ours/cpu.max": "200000 100000", "pod/other/cpu.max": "100000 100000"}, 2),
        ("4:cpu,cpuacct:/job\n0::/", version_1("job", 500000) | version_1(".", -1), 5),
        ("4:cpu,cpuacct:/docker/seen-only-from-outside", version_1(".", 300000), 3),
        ("3:cpuset:/other\n1:cpu:/", version_1("other", 100000) | version_1(".", -1), 64),
        ("0::/", {}, 64),
        (None, {}, 64),
    ],
)
def test_the_default_number_of_threads_follows_the_quota(groups, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert linux.cores(tmp_path) == cores


def test_an_idle_pool_sleeps():
    def states():
        return {Path(f"/proc/self/task/{worker}/stat").read_text().rpartition(") ")[2][0] for worker in worker_ids()}

    with threads(4):
        tw.matmul(integers(200, 200), integers(200, 200))
    deadline = time.monotonic() + 30
    while states() != {"S"} and time.monotonic() < deadline:
        time.sleep(0.01)
    assert states() == {"S"}


def test_callers_leave_a_borrowed_team_in_any_order():
    with threads(3):
        first, second = using_team(5, 0, 0), using_team(5, 0, 0)
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        assert tw.get_num_threads() == 5
        second.__exit__(None, None, None)
        assert tw.get_num_threads() == 3


@pytest.fixture
def eight_threads():
    """Gives `work(number)` of each. They start together, and take turns at the GIL as often as they can."""
    start, interval = threading.Barrier(8), sys.getswitchinterval()

    def run(work):
        with threads(3), ThreadPoolExecutor(8) as callers:
            return list(callers.map(lambda number: (start.wait(), work(number))[1], range(8)))

    sys.setswitchinterval(1e-6)
    yield run
    sys.setswitchinterval(interval)


def test_eight_threads_share_and_compile_programs(eight_threads):
    w, cache = integers(24, 24), integers(80, 24)
    layers = tw.compile(lambda x: tw.relu(x @ w) @ w + x, f32("rows", 24))
    decoder = tw.compile(lambda cache, x, n: tw.reduce(cache[:n] * x, "sum", 0), cache, cache[0], 1)

    def work(number):
        for step in range(6):
            x = integers(1 + (number * 67 + step * 131) % 400, 24, seed=number)
            assert_same(layers(x), np.maximum(x @ w, 0) @ w + x)
            n = 1 + 8 * number + step
            assert_same(decoder(cache, x[0], n), (cache[:n] * x[0]).sum(0))
            assert_same(tw.matmul(x[:5], w), x[:5] @ w)
            tw.set_verbose(None)  # which makes every program bind again
        x = integers(6, 24, seed=number)
        assert_same(tw.compile(lambda x: tw.relu(x * 3 - 1) + number % 2, x)(x), np.maximum(x * 3 - 1, 0) + number % 2)
        assert_same(tw.vjp(lambda x: x @ w, x)[1](x)[0], x @ w.T)
        assert_same(pickle.loads(pickle.dumps(layers))(x), layers(x))

    eight_threads(work)


def test_threads_that_make_one_formula_at_once_get_one_object(eight_threads):
    formulas = eight_threads(lambda _: [formula.size(-n) for n in range(10**6, 10**6 + 2000)])
    assert all(len(set(map(id, alike))) == 1 for alike in zip(*formulas))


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
    ("environment", "chosen"),
    [
        ({"ONEDNN_MAX_CPU_ISA": "Sse41"}, "sse41"),
        ({"ONEDNN_MAX_CPU_ISA": "SSE41", "TILEWRIGHT_MAX_CPU_ISA": "avx2"}, "avx2"),
    ],
)
def test_the_environment_caps_the_instruction_set(environment, chosen):
    code = "import tilewright as tw; print(tw.compile(tw.relu, tw.Desc((3,), 'f32')).kernels[0].isa)"
    if not runs_here(ISAS[chosen]):
        pytest.skip(f"this processor lacks {chosen}")
    assert run_python(code, **{"TILEWRIGHT_MAX_CPU_ISA": ""} | environment) == chosen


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


def fork_while_another_thread_is_in(function, file):
    """That thread pauses there, with whatever locks it holds. The child then does the same work."""
    del sys.modules["ml_dtypes"]  # as in a process that has not needed it yet
    vars(BF16).pop("numpy", None)
    has_arrived = threading.Event()

    def work():
        program = tw.compile(lambda x: tw.relu(x) + 1, f32("n"))
        results = [program(integers(n)).tolist() == (np.maximum(integers(n), 0) + 1).tolist() for n in (3, 4)]
        del program
        jit.recent.clear()
        return all(results) and BF16.numpy.itemsize == 2

    def pause(frame, *_):
        is_there = frame.f_code.co_name == function and file in frame.f_code.co_filename
        if is_there and not has_arrived.is_set():
            has_arrived.set()
            time.sleep(0.1)

    warnings.filterwarnings("ignore", ".*multi-threaded")
    other = threading.Thread(target=lambda: (sys.setprofile(pause), work()))
    other.start()
    assert has_arrived.wait(60)
    if not (child := os.fork()):
        signal.alarm(30)
        os._exit(0 if work() else 1)
    other.join()
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def fork_at_awkward_moments():
    tw.relu(0.0)
    moments = ("<module>", "ml_dtypes"), ("__init__", "jit.py"), ("bind", "image.py"), ("_serve", "llvm.py")
    print(*(fork_while_another_thread_is_in(*moment) for moment in moments))


def test_a_fork_while_another_thread_imports_compiles_or_binds():
    assert in_new_process(fork_at_awkward_moments, TILEWRIGHT_CACHE_DIR=os.devnull) == "0 0 0 0"


def test_a_fork_while_another_thread_loads_the_compiler():
    code = """if True:
        import os, signal, sys, threading, time, warnings, tilewright as tw
        warnings.filterwarnings("ignore", ".*multi-threaded")
        threading.Thread(target=lambda: FIRST).start()
        while "tilewright.api.backward" not in sys.modules:
            time.sleep(1e-4)
        if not (child := os.fork()):
            signal.alarm(30)
            os._exit(int(tw.relu(-1.0)))
        print(os.waitpid(child, 0)[1])"""
    for first in "tw.relu", "__import__('tilewright.graph')":
        assert run_python(code.replace("FIRST", first)) == "0"


def interrupt_compiling():
    """At each of the places where it could leave a thread waiting."""
    tw.set_num_threads(3)
    x = integers(40, 40)
    for slope, (function, file) in enumerate([("wait", "threading.py"), ("__enter__", "ffi.py")]):

        def press_ctrl_c(frame, event, _, place=(function, file)):
            is_there = (frame.f_code.co_name, Path(frame.f_code.co_filename).name) == place
            if event == "return" and is_there and threading.active_count() > 1:
                raise KeyboardInterrupt

        jit.recent.clear()
        sys.setprofile(press_ctrl_c)
        with pytest.raises(KeyboardInterrupt):
            tw.compile(lambda x, slope=slope: tw.relu(x @ x) * slope, f32("n", "n"))
        assert_same(tw.compile(lambda x: x @ x, f32("n", "n"))(x), x @ x)


def test_ctrl_c_while_several_threads_compile():
    in_new_process(interrupt_compiling, TILEWRIGHT_CACHE_DIR=os.devnull)


def test_a_spawned_process_takes_a_program():
    w, x = integers(24, 24), integers(7, 24)
    program = tw.compile(lambda x: tw.relu(x @ w), f32("rows", 24))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_same(pool.submit(program, x).result(), np.maximum(x @ w, 0))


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


@pytest.mark.parametrize("count", [1, 3])
def test_a_signal_stops_one_long_kernel_and_the_program_still_works(count, monkeypatch):
    monkeypatch.setattr(assembly, "SIGNAL_CYCLES", 10**6)  # so that a long kernel need not take long here
    monkeypatch.setattr(assembly, "STRETCH_CYCLES", 3 * 10**6)
    x, w, out = np.ones((6000, 256), np.float32), np.ones((256, 1024), np.float32), np.zeros((6000, 1024), np.float32)
    program = tw.compile(lambda x: x @ w, f32("rows", 256))
    assert len(program.kernels) == 1

    def ctrl_c_once_it_has_begun(*_):
        if out[0, 0]:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGVTALRM, ctrl_c_once_it_has_begun)
    try:
        with threads(count):
            signal.setitimer(signal.ITIMER_VIRTUAL, 1e-4, 1e-4)  # by processor time, so however busy the machine is
            with pytest.raises(KeyboardInterrupt):
                program(x, out=out)
            assert not out[:, ::16].all()
            assert (program(x, out=out) == 256).all()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def exit_beside_a_caller():
    x, has_run = integers(300, 300), threading.Event()

    def keep_calling():
        while True:
            tw.matmul(x, x)
            has_run.set()

    def keep_compiling():
        for slope in itertools.count():
            tw.eltwise(x, "linear", slope)

    for work in keep_compiling, keep_calling:
        threading.Thread(target=work, daemon=True).start()
    print(has_run.wait())


def test_the_interpreter_exits_cleanly_while_a_kernel_runs_and_another_compiles():
    assert in_new_process(exit_beside_a_caller, OMP_NUM_THREADS="3") == "True"


def test_a_program_keeps_its_code_when_the_cache_drops_it():
    x = integers(9, 9)
    program = tw.compile(lambda x: tw.eltwise(x, "linear", 3, 7), x)
    jit.recent.clear()
    assert_same(program(x), 3 * x + 7)


@pytest.fixture
def compile_with_cache(monkeypatch):
    """Compiles and checks a program as a new process would, and returns where its code came from."""
    tw.relu(integers(3))  # the runner is loaded once, so it must not count

    def run(folder):
        monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(folder))
        jit.recent.clear()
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

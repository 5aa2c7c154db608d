"""The variables that we share with oneDNN and OpenMP."""

import ctypes.util
import os

import numpy as np
import pytest

import tilewright as tw
from tests.support import f32, in_new_process, refused, required, run_python
from tilewright.core import settings
from tilewright.cpu.target import linux
from tilewright.graph import Graph, LogicalTensor, Op

CORES = sorted(os.sched_getaffinity(0))


def relu_in_a_graph():
    x, y = LogicalTensor(0, "f32", (2,), property="constant"), LogicalTensor(1, "f32")
    [partition] = Graph([Op("ReLU", [x], [y])]).partitions()
    print(partition.compile()(tw.relu(np.float32([-1, 2]))).tolist())


def test_no_value_that_onednn_passes_over_stops_a_program():
    values = {
        "MAX_CPU_ISA": "AVX11",
        "CPU_ISA_HINTS": "PREFER_ZMM",
        "DEFAULT_FPMATH_MODE": "FP32",
        "VERBOSE": "1,new_flag,filter=*elt*",
        "VERBOSE_TIMESTAMP": "true",
        "PRIMITIVE_CACHE_CAPACITY": "-1",
        "GRAPH_CONSTANT_TENSOR_CACHE_CAPACITY": "1024",
        "GRAPH_DUMP": "pattern",
        "JIT_DUMP": "off",
        "JIT_PROFILE": "0x0",
    }
    printed = in_new_process(relu_in_a_graph, **{f"ONEDNN_{name}": value for name, value in values.items()})
    assert printed.endswith("[0.0, 2.0]") and "v1,primitive,exec,cpu,eltwise," in printed


@pytest.mark.parametrize(("text", "value"), [("+3", 3), ("3.0", 3), ("3 # entries", 3), ("-3", 7), ("many", 7)])
def test_a_number_is_its_leading_digits_except_under_our_own_prefix(text, value, monkeypatch):
    monkeypatch.setenv("DNNL_PRIMITIVE_CACHE_CAPACITY", text)
    assert settings.number("PRIMITIVE_CACHE_CAPACITY", 7) == value
    monkeypatch.setenv("TILEWRIGHT_PRIMITIVE_CACHE_CAPACITY", text)
    with refused("TILEWRIGHT_PRIMITIVE_CACHE_CAPACITY: expected a whole number"):
        settings.number("PRIMITIVE_CACHE_CAPACITY", 7)


def test_a_program_goes_on_without_the_files_that_cannot_be_written(tmp_path, monkeypatch, capsys):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    values = {"VERBOSE": "1", "VERBOSE_LOGFILE": str(gone / "log"), "GRAPH_DUMP": "graph,subgraph", "JIT_DUMP": "1"}
    for name, value in values.items():
        monkeypatch.setenv(f"ONEDNN_{name}", value)
    relu_in_a_graph()
    tw.compile(lambda x: x * 0.8125 + 3.375, f32(2))(np.float32([1, 2]))  # a kernel that no other test has loaded
    out, err = capsys.readouterr()
    assert "[0.0, 2.0]" in out and ",exec,cpu,eltwise," in out
    named = sorted(line.split(": ")[1] for line in err.splitlines())
    assert named == ["ONEDNN_GRAPH_DUMP", "ONEDNN_JIT_DUMP", "ONEDNN_VERBOSE_LOGFILE"]


STEPS = """
import ctypes, os, threading
os.environ.pop("OMP_NUM_THREADS", None)
def gnu(): ctypes.CDLL("libgomp.so.1")
def torch(): import torch
def pin(): os.sched_setaffinity(0, [max(given)])
def pin_first(): os.sched_setaffinity(0, [min(given)])
def ours():
    global np, tw, square
    import numpy as np, tilewright as tw
    square = tw.compile(lambda x: x * x, tw.Desc(("n",), "f32"))
def work(): square(np.ones(1 << 21, "f"))
def little(): square(np.ones(64, "f"))
def fork():
    if os.fork():
        os._exit(os.wait()[1])
def show():
    count, own, before = tw.get_num_threads(), os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
    tw.set_num_threads(2), work()
    [worker] = set(os.listdir("/proc/self/task")) - before
    assert os.sched_getaffinity(0) == own
    print(count, len(os.sched_getaffinity(int(worker))), flush=True)
def show_in_thread(): (thread := threading.Thread(target=show)).start(), thread.join()
"""


def threads_and_cores(steps, variable):
    """After these steps, in a process that was given two cores: the default number of threads, and a worker's cores."""
    if linux.cores() < 2:
        pytest.skip("needs two cores")
    if "gnu" in steps and not ctypes.util.find_library("gomp"):
        pytest.skip("needs libgomp")
    code = f"{STEPS}os.sched_setaffinity(0, given := {CORES[:2]})\n" + "".join(f"{step}()\n" for step in steps.split())
    name, value = variable.split("=", 1)
    return tuple(map(int, run_python(code, **{name: value}).split()))


@pytest.mark.parametrize(
    ("steps", "variable", "expected"),
    [
        ("gnu ours show", "OMP_PROC_BIND=true", (2, 2)),
        ("gnu ours show", f"GOMP_CPU_AFFINITY={CORES[0]}", (2, 2)),
        ("ours little gnu show_in_thread", "OMP_PLACES=threads", (2, 2)),
        ("ours work gnu fork show", "OMP_PROC_BIND=true", (2, 2)),
        ("pin_first gnu ours show", "OMP_PROC_BIND=true", (1, 1)),
        ("gnu pin ours show", "OMP_PROC_BIND=true", (1, 1)),
        ("gnu ours work fork pin show", "OMP_PROC_BIND=true", (2, 1)),
    ],
)
def test_openmps_binding_takes_no_core_from_us_and_the_users_own_does(steps, variable, expected):
    assert threads_and_cores(steps, variable) == expected


@pytest.mark.further
def test_torch_may_bind_its_threads():
    required("torch")
    assert threads_and_cores("torch ours show", "OMP_PROC_BIND=true") == (2, 2)

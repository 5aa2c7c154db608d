"""ONEDNN_VERBOSE, and oneDNN's other environment variables."""

import ctypes
import io
import json
import os
import pickle
import re
import struct
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.support import (
    ROOT,
    assert_same,
    f32,
    in_new_process,
    integers,
    network,
    reference,
    refused,
    unavailable,
    using_isa,
)
from tilewright.api import submit
from tilewright.bench.logs import fields
from tilewright.bench.logs.reading import read
from tilewright.cpu.codegen import jit
from tilewright.cpu.target import isa
from tilewright.graph import Graph, LogicalTensor, Op, load

X, W = integers(2, 4, 6, 6), integers(6, 2, 3, 3)


@pytest.fixture
def logged(capsys):
    """Gives the fields of the lines that a function prints, without the log's head."""

    def lines(function, flags=1):
        tw.set_verbose(flags)
        function()
        tw.set_verbose(None)
        found = [line.split(",") for line in capsys.readouterr().out.splitlines()]
        assert all(line[:2] == ["onednn_verbose", "v1"] for line in found)
        return [line[2:] for line in found if "info" not in line[2:4]]

    yield lines
    tw.set_verbose(None)


def convolve():
    return tw.conv(X, W, integers(6), stride=(1, 2), padding=1, dilation=(2, 1), groups=2, post=["relu"])


def test_a_direct_call_has_one_line_in_onednns_words(logged):
    convolve()  # a program that has run before is logged too
    [line] = logged(convolve)
    assert line[:4] == ["primitive", "exec", "cpu", "convolution"]
    assert line[5:10] == [
        "forward_inference",
        "src:f32::blocked:abcd::f0 wei:f32::blocked:abcde::f0 bia:f32::blocked:a::f0 dst:f32:a:blocked:abcd::f0",
        "attr-post-ops:eltwise_relu",
        "alg:convolution_direct",
        "g2mb2_ic4oc6_ih6oh4kh3sh1dh1ph1_iw6ow3kw3sw2dw0pw1",
    ]
    assert isa.current().name in line[4] and float(line[10]) > 0
    assert logged(convolve, 0) == []


def test_the_algorithm_is_the_one_that_ran(logged):
    [line] = logged(lambda: tw.conv(integers(1, 2, 4, 4), W, algorithm="winograd"))
    assert line[8] == "alg:convolution_winograd"
    [line] = logged(lambda: tw.conv(X, W, groups=2, algorithm="winograd"), "dispatch")
    assert line[1:3] == ["create:dispatch", "convolution"] and "direct convolution runs" in line[-1]


def test_types_strides_scales_and_vectors(logged):
    a = tw.Quantized(np.ones((5, 80), np.uint8)[:, :64], 0.5, 3)
    b = tw.Quantized(np.ones((7, 64), np.int8).T, np.ones((2, 7), np.float16))
    post = [tw.post.eltwise("clip", 0, 6), tw.post.binary(integers(7), "mul")]
    [line] = logged(lambda: tw.matmul(a, b, integers(7), post=post, dtype="s8", dst_scale=2.0))
    assert line[6:10] == [
        "src:u8::blocked:ab:80x1:f0 wei:s8::blocked:ba::f0 bia:f32::blocked:ab::f0_mask2 dst:s8:a:blocked:ab::f0",
        "attr-scales:src0:0:f32+dst:0:f32+wei:3:f16:32x1 attr-zero-points:src0:0:s32 "
        "attr-post-ops:eltwise_clip:0:6+binary_mul:f32:2",
        "",
        "5x64:64x7",
    ]
    [line] = logged(lambda: tw.matmul(integers(3), integers(2, 3, 4), post=[tw.post.prelu(integers(2, 4))]))
    assert (line[7], line[9]) == ("attr-post-ops:prelu:5", "1x1x3:2x3x4")


@pytest.mark.parametrize("engine", ["cpu", pytest.param("interpreter", marks=pytest.mark.further)])
def test_a_program_has_a_line_for_each_operation_with_what_was_fused(logged, engine):
    def block(x):
        y = tw.relu(x @ integers(6, 6) + x)
        return tw.cumsum(tw.softmax(y * 0 + 1) > 0, dtype="f32") + y.astype("int8")

    x, results = integers(3, 6), []
    with using_isa(isa.current().name if engine == "cpu" else engine):
        program = tw.compile(block, f32("n", 6))
        lines = logged(lambda: results.append(program(x)))
    assert_same(results[0], reference(block, x))
    assert [line[3] for line in lines][:3] == ["matmul", "softmax", "cumsum"]
    assert lines[0][7].startswith("attr-post-ops:binary_add:f32:3:ab+eltwise_relu") and lines[0][9] == "3x6:6x6"
    assert all(type(name) is str for name in pickle.loads(pickle.dumps(program.kernels[0].ops)))


def test_logging_changes_no_result(logged):
    x, square, results = integers(2, 3, 8, 8), integers(5, 5), []
    expected = square @ square
    logged(lambda: results.extend([tw.compile(network, x)(x), tw.matmul(square, square, out=square)]), "all")
    assert_same(results[0], tw.compile(network, x)(x))
    assert_same(square, expected)
    with refused("gather: indices"):
        logged(lambda: tw.gather(square, np.array([5])))


def test_a_conversion_is_a_reorder_and_a_warning(logged):
    program = tw.compile(tw.relu, f32(*X.shape, layout="nhwc"))
    warning, reorder, _ = logged(lambda: program(X))
    assert warning[:2] == ["common", "warn"]
    assert (reorder[3], reorder[6]) == ("reorder", "src:f32::blocked:abcd::f0 dst:f32::blocked:acdb::f0")


def work():
    tw.compile(lambda x: tw.softmax(tw.conv(x, W, groups=2, algorithm="winograd")), f32("n", 4, 6, 6, layout="nhwc"))(
        tw.Memory(f32(1, 4, 6, 6, layout="nhwc"))
    )
    tw.blas.sgemm("N", "N", 2, 2, 2, 1, X, 2, X, 2, 0, W.copy(), 2)
    with pytest.raises(tw.InvalidArgument):
        tw.matmul(X, W)


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("error", ""),
        ("1", "exec convolution exec softmax exec gemm_api"),
        ("PROFILE_EXEC,filter=SOFT|gemm", "exec softmax exec gemm_api"),
        ("filter=primitive, profile_exec, something_new", "exec convolution exec softmax"),
        ("2,filter=conv", "create convolution exec convolution"),
        ("profile_create,filter=softmax", "create softmax"),
        ("all,none", ""),
        ("check", "create matmul"),
    ],
)
def test_flags_and_filters(logged, flags, expected):
    lines = logged(work, flags)
    events = (f"{line[1].partition(':')[0]} {line[2 if 'check' in line[1] else 3]}" for line in lines)
    assert " ".join(events) == expected


def test_creation_hides_run_time_sizes_and_tells_of_the_cache(logged):
    def create():
        return tw.compile(lambda x: tw.eltwise(x, "linear", 0.8125, 77), f32("n", 3))

    (first,), (second,) = (logged(create, "profile_create") for _ in range(2))
    assert (first[1], second[1], second[9]) == ("create:cache_miss", "create:cache_hit", "*x3")
    assert "Operations" in logged(create, "debuginfo=1")[0][2]


def test_bad_settings_are_named(monkeypatch):
    with refused("set_verbose: flags: expected a regular expression as the filter"):
        tw.set_verbose("1,filter=(")
    with refused("set_verbose: flags"):
        tw.set_verbose(1.5)
    monkeypatch.setenv("TILEWRIGHT_PRIMITIVE_CACHE_CAPACITY", "many")
    with refused("TILEWRIGHT_PRIMITIVE_CACHE_CAPACITY: expected a whole number, got 'many'"):
        tw.relu(integers(1, 1, 1, 1, 1, 7))


def relus(count):
    for _ in range(count):
        tw.relu(X)


def test_the_head_timestamps_and_the_rotating_file(tmp_path):
    path, start = tmp_path / "run.log", time.time() * 1e3
    settings = {
        "LOGFILE": str(path),
        "LOGFILE_SIZE": "1000",
        "NUM_LOGFILES": "2",
        "LOG_WITH_CONSOLE": "1",
        "TIMESTAMP": "1",
    }
    environment = {f"ONEDNN_VERBOSE_{name}": value for name, value in settings.items()}
    lines = in_new_process(relus, 30, ONEDNN_VERBOSE="0", TILEWRIGHT_VERBOSE="1", **environment).splitlines()
    template = next(line for line in lines if ",primitive,info,template:" in line).partition(":")[2].split(",")
    last = lines[-1].split(",")[2:]
    assert (
        template[:2] == ["timestamp", "operation"] and len(last) == len(template) + 1
    )  # which has no field for the API
    assert start < float(last[0]) < time.time() * 1e3
    assert sorted(file.name for file in tmp_path.iterdir()) == ["run.log", "run.log.1", "run.log.2"]
    assert path.read_text().endswith(lines[-1] + "\n") and path.stat().st_size <= 1000


def test_a_log_file_keeps_the_console_quiet(logged, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_VERBOSE_LOGFILE", str(tmp_path / "none" / "log"))
    with refused("TILEWRIGHT_VERBOSE_LOGFILE: expected a file that can be written"):
        logged(convolve)
    monkeypatch.setenv("TILEWRIGHT_VERBOSE_LOGFILE", str(tmp_path / "log"))
    assert logged(convolve) == []
    assert ",exec,cpu,convolution," in (tmp_path / "log").read_text()


def layer(**keywords):
    x, w = LogicalTensor(0, "f32", (2, 3)), LogicalTensor(1, "f32", (3, 4), **keywords)
    product, y = LogicalTensor(2, "f32"), LogicalTensor(3, "f32")
    return Graph([Op("MatMul", [x, w], [product], name="fc,1\n"), Op("ReLU", [product], [y])])


@pytest.mark.parametrize("kind", ["variable", "constant"])
def test_a_partition_has_a_line_beside_its_primitives(logged, kind):
    [partition] = layer(property=kind).partitions()
    program = partition.compile()
    primitive, graph = logged(lambda: program(integers(2, 3), integers(3, 4)))
    assert primitive[3] == "matmul"
    assert graph[:4] == ["graph", "exec", "cpu", str(partition.id)] and graph[5] == r"fc_1\n;ReLU"
    assert graph[7:9] == [
        f"in0_f32:0:strided:variable:2x3:3s1 in1_f32:1:strided:{kind}:3x4:4s1 out0_f32:3:strided:variable:2x4:4s1",
        "fpm:strict",
    ]
    assert len(graph) == 12
    assert [line[1][:7] for line in logged(partition.compile, "all,filter=graph")] == ["compile"]


def test_graph_dumps_load_again(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONEDNN_GRAPH_DUMP", "Graph,subgraph")
    [partition] = layer().partitions()
    partition.compile([LogicalTensor(0, "f32", (5, 3)), 1])
    monkeypatch.delenv("ONEDNN_GRAPH_DUMP")
    files = {re.sub("[0-9]+", "N", path.name): path for path in tmp_path.iterdir()}
    assert files.keys() == {"graph-N.json", "graph-N-partitioning.json", "graph-N-N.json"}
    assert [load(files[name]).compile().outputs[0].shape for name in sorted(files)] == [(5, 4), (2, 4), (2, 4)]
    ops = json.loads(files["graph-N-partitioning.json"].read_text())["graph"]
    assert {op["attrs"]["partition_id"]["value"] for op in ops} == {str(partition.id)}


@pytest.mark.parametrize("capacity, is_kept", [("", True), ("cpu:1000000;gpu:0", True), ("0", False), ("GPU:9", False)])
def test_the_capacity_for_constants(monkeypatch, capacity, is_kept):
    monkeypatch.setenv("ONEDNN_GRAPH_CONSTANT_TENSOR_CACHE_CAPACITY", capacity)
    program, x, w = layer(property="constant").compile(), abs(integers(2, 3)), np.ones((3, 4), np.float32)
    first = program(x, w)
    w *= 2
    assert_same(program(x, w), first if is_kept else 2 * first)


@pytest.mark.parametrize("capacity", [0, 2])
def test_the_capacity_for_primitives(monkeypatch, capacity):
    monkeypatch.setattr(submit, "_programs", {})
    monkeypatch.setenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(capacity))
    for size in range(2, 6):
        assert_same(tw.relu(-np.ones(size, np.float32)), np.zeros(size, np.float32))
    assert [program.inputs[0].shape for program in submit._programs.values()] == [(4,), (5,)][:capacity]


def test_prefer_ymm(monkeypatch):
    monkeypatch.setenv("ONEDNN_CPU_ISA_HINTS", "PREFER_YMM")
    assert isa._best.__wrapped__().vector_bits == min(isa._best().vector_bits, 256)


@pytest.mark.skipif(sys.platform != "linux", reason="perf is Linux's")
def test_dumps_and_perfs_files_have_the_code_that_runs(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name, value in {"ONEDNN_JIT_DUMP": "1", "ONEDNN_JIT_PROFILE": "6", "JITDUMPDIR": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    jit.recent.clear()
    tw.compile(tw.relu, X)
    perf_map = Path(f"/tmp/perf-{os.getpid()}.map")
    address, size, name = perf_map.read_text().splitlines()[-1].split()
    perf_map.unlink()
    [dump], [records] = tmp_path.glob(f"dnnl_dump_cpu_{name}.*.bin"), tmp_path.glob(".debug/jit/*/jit-*.dump")
    code, running = dump.read_bytes(), ctypes.string_at(int(address, 16), int(size, 16))
    assert name.startswith("tilewright_") and code == running
    data = records.read_bytes()
    assert data[:4] == b"DTiJ" and struct.unpack_from("<II", data, 40)[0] == 0
    last = name.encode() + b"\0" + code
    assert data.endswith(last) and struct.unpack_from("<II", data, len(data) - len(last) - 56) == (0, len(last) + 56)


@pytest.mark.further
def test_our_fields_are_those_of_onednn_for_the_same_problems():
    """The differential test gives each random problem to both libraries."""
    if sys.platform != "linux":
        unavailable("oneDNN is installed on Linux only")
    names = "binary,eltwise,prelu,sum,concat,pool,resample,shuffle,lrn,reduce,softmax,layer_norm,group_norm,conv,deconv"
    command = [sys.executable, "-m", "tests.differential", f"{names},inner_product,matmul,rnn", "2"]
    root, environment = ROOT, os.environ | {"ONEDNN_VERBOSE": "profile_exec"}
    log = read(io.BytesIO(subprocess.run(command, cwd=root, env=environment, capture_output=True, check=True).stdout))

    def essence(entry):
        """Norms take their source's scale as a post-op here, and a zero point comes with a scale."""
        tensors = [(t.name, t.dtype) for t in fields.tensors(entry.tensors) if t.name not in ("ws", "stats")]
        post_ops = (
            "normalization" not in entry.kind
            and entry.kind != "softmax"
            and re.findall(r"post-ops:\S+", entry.attributes)
        )
        return str(
            (entry.kind, tensors[: 3 if entry.kind == "rnn" else None], post_ops, entry.auxiliary, entry.problem)
        )

    forward = [entry for entry in log.executions if entry.kind != "reorder" and "backward" not in entry.propagation]
    ours, theirs = (
        {essence(e) for e in forward if e.implementation.startswith("tw_") == side} for side in (True, False)
    )
    assert len(theirs) >= 36 and not log.damaged
    assert theirs - ours == set()

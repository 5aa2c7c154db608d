"""The C interface as a C program meets it. calls.c has the scenarios, and itself checks values and what was written."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.export.support import HERE, STRICT, exported, run, tool, valgrind
from tests.frontends.onnx import models
from tests.support import f32, required

pytestmark = pytest.mark.further

WEIGHTS = (np.arange(16 * 256, dtype=np.float32) % 7 - 3).reshape(16, 256)
NAMES = "model", "decoder", "editor"


def model(weights=WEIGHTS):
    return tw.compile(lambda x, ids: (x @ weights, tw.gather(x, ids)), f32("n", 16), tw.Desc(("m",), "s32"))


def decoder(cache, token):
    cache = tw.concat([cache, token], 0)
    return cache, tw.reduce(cache, "sum", axis=0)


def editor(table, position, scale):
    table[position] *= scale
    return table, table[: position + 1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The exports and the program. It is not where they were written."""
    valgrind()
    first = tmp_path_factory.mktemp("exports") / "first"
    programs = model(), tw.compile(decoder, f32("n", 512), f32(1, 512)), tw.compile(editor, f32("n", "k"), 0, 1.0)
    for name, program in zip(NAMES, programs):
        exported(program, first, name, isa="avx2")
    linking = f"-L{first}", *(f"-l{name}" for name in NAMES), "-Wl,-rpath,$ORIGIN"
    run(tool("cc"), *STRICT, "-g", "-O1", f"-I{first}", HERE / "calls.c", "-o", first / "calls", *linking)
    return first.rename(first.with_name("moved ü"))


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


def checked(folder, *scenario):
    return run(*valgrind(), folder / "calls", *scenario).splitlines()


def test_a_wrong_call_writes_nothing_and_leaves_the_context_usable(folder):
    x = "input 0 (x): expected f32 {kDLFloat, 32, 1}, shape (n, 16)"
    product = "output 0 (out[0]): expected f32 {kDLFloat, 32, 1}, shape (n, 256)"
    x_here = f"{x}; in this call the shape (3, 16) and the strides (16, 1)"
    product_here = f"{product}; in this call the shape (3, 256) and the strides (256, 1)"
    sizes = "input 0 (x): expected sizes of zero or more, and at most 2**56 elements"
    span = "input 0 (x): expected strides that span at most 2**56 elements"
    assert checked(folder, "wrong_calls") == [
        "no inputs | 1 | inputs: expected 2, got a null pointer",
        "no outputs | 1 | outputs: expected 2, got a null pointer",
        "no data | 1 | input 1 (ids): expected data, got a null pointer",
        "no shape | 1 | input 0 (x): expected a shape, got a null pointer",
        "no shape of an output | 1 | output 1 (out[1]): expected a shape, got a null pointer",
        "device | 1 | input 0 (x): expected the device kDLCPU, got 2",
        "device of an output | 1 | output 0 (out[0]): expected the device kDLCPU, got 2",
        "type | 1 | input 1 (ids): expected s32 {kDLInt, 32, 1}, shape (m); got the type {0, 64, 1}",
        f"lanes | 1 | {x}; got the type {{2, 32, 4}}",
        f"type of an output | 1 | {product}; got the type {{2, 64, 1}}",
        f"rank | 1 | {x}; got a shape of 1000 axes",
        f"negative rank | 1 | {x}; got a shape of -1 axes",
        f"shape | 1 | {x_here}; got the shape (3, 15) and the strides (15, 1)",
        f"shape of an output | 1 | {product_here}; got the shape (2, 256) and the strides (256, 1)",
        f"strides | 1 | {x_here}; got the shape (3, 16) and the strides (1, 3)",
        f"strides of an output | 1 | {product_here}; got the shape (3, 256) and the strides (0, 1)",
        f"negative size | 1 | {sizes}",
        f"absurd size | 1 | {sizes}",
        f"absurd stride | 1 | {span}",
        f"stride that wraps | 1 | {span}",
        "absurd result | 4 | too little memory for 4611686018427387904 more bytes",
        "vast result | 4 | too little memory for 288230376151711744 more bytes",
        "output on an input | 5 | output 1 (out[1]): expected memory of its own, since it is written",
        "output on an output | 5 | output 0 (out[0]): expected memory of its own, since it is written",
        "index | 1 | gather: indices: expected each from -n to n - 1, for an axis of size n = n, got one outside",
    ]


def test_a_context_that_is_null_or_has_failed_to_open(folder):
    assert checked(folder, "wrong_contexts") == [
        "context: expected one that has been opened, got a null pointer",
        "threads: expected 0 to 1024, got -1",
        "threads: expected 0 to 1024, got 1025",
        "path: expected that of the weights, got a null pointer",
    ]


def test_tensors_with_one_row_or_none(folder):
    assert checked(folder, "few_elements") == ["done"]


def test_the_callers_own_pool_takes_the_place_of_workers(folder):
    assert run(folder / "calls", "own_pool").splitlines() == ["3 tasks, 1 threads", "0 tasks, 3 threads", "3 tasks"]


def test_a_result_is_the_next_runs_input(folder):
    assert checked(folder, "growing_cache") == ["50 rows"]


def test_writing_in_place_with_run_time_scalars(folder):
    *calls, table = checked(folder, "in_place")
    assert calls[:3] == ["2 rows, to 8", "4 rows, to 24", "2 rows, to 32"]
    assert all(re.match(r"1 \| .*(index|too large)", line) for line in calls[3:7]), calls
    assert calls[7] == (
        "1 | input 0 (table): expected f32 {kDLFloat, 32, 1}, shape (n, k), strides (any, 1), written in place, "
        "with a place of its own for each element; got the shape (4, 2) and the strides (1, 1)"
    )
    assert calls[8] == "1 | output 0 (out[0]): expected null data, since it is input 0 (table)"
    assert calls[9:] == ["1 rows, to 22"]
    assert table == "11 22 9 24 32 9 5 6 9 21 24 9"


def test_each_allocation_may_fail(folder):
    lines = run(folder / "calls", "scarce_memory").splitlines()
    assert all(re.fullmatch(r"(open|run) \| too little memory for (\d+ more bytes|a context)", line) for line in lines)
    steps = [line.split()[0] for line in lines]
    assert steps.count("open") >= 2  # the weights, and the threads' memory
    assert steps.count("run") >= 3  # the table, the result and the arena


def test_a_missing_instruction_set(copy):
    exported(model(), copy, isa="avx512")
    assert checked(copy, "opening") == ["2 | this library needs avx512, and the processor lacks avx512f"]


def test_weights_that_are_missing_or_wrong(copy, tmp_path):
    path, calls = copy / "model.weights", (copy / "calls", "opening")
    good, middle = path.read_bytes(), path.stat().st_size // 2
    foreign = (exported(model(WEIGHTS + 1), tmp_path / "other", isa="avx2") / "model.weights").read_bytes()
    assert len(foreign) == len(good)
    for content, fault in [
        (b"", f"cut short: 0 bytes, of {len(good)}"),
        (good[:20], f"cut short: 20 bytes, of {len(good)}"),
        (good[:-1], f"cut short: {len(good) - 1} bytes, of {len(good)}"),
        (good + b"\n", f"too long: {len(good) + 1} bytes, of {len(good)}"),
        (good[:middle] + bytes([good[middle] ^ 1]) + good[middle + 1 :], "damaged: their checksum is wrong"),
        (bytes(len(good)), "damaged or belong to another export"),
        (foreign, "damaged or belong to another export"),
    ]:
        path.write_bytes(content)
        assert run(*calls) == f"3 | the weights, {path}, are {fault}\n"
    path.unlink()
    assert checked(copy, "opening") == [f"3 | cannot read the weights, {path}: No such file or directory"]
    assert run(*calls, copy) == f"3 | cannot read the weights, {copy}: Is a directory\n"
    os.mkfifo(path)
    assert run(*calls) == f"3 | cannot read the weights, {path}: Invalid argument\n"
    (tmp_path / "elsewhere").write_bytes(good)  # with another time of change, so it is summed
    assert run(*calls, tmp_path / "elsewhere") == "0 | \n"


@pytest.mark.parametrize("linked", ["libmodel.so", "model.weights"])
def test_the_weights_are_found_through_a_link(copy, tmp_path, linked):
    (copy / linked).symlink_to((copy / linked).rename(tmp_path / "blob"))
    assert run("./calls", "opening", cwd=copy) == "0 | \n"


def test_the_library_needs_only_the_c_library_and_shows_only_its_interface(folder):
    dynamic = run(tool("readelf"), "--dynamic", "--dyn-syms", "--wide", folder / "libmodel.so")
    assert {*re.findall(r"NEEDED.*\[(.*)\]", dynamic)} - {"libpthread.so.0", "libdl.so.2"} == {"libc.so.6"}
    assert "TEXTREL" not in dynamic
    functions = "open", "open_with_weights", "run", "error", "close", "set_thread_pool", "set_should_stop"
    assert {*re.findall(r"GLOBAL +\w+ +\d+ (\S+)", dynamic)} == {f"model_{name}" for name in functions}


def assert_compiles(folder, *lines):
    """In C and in C++. It is linked too, which C++ can only do if the names are C's."""
    text = "\n".join([*lines, "int main(void) { return !model_error(0) + model_INPUTS - 2; }\n"])
    for compiler, language, standard in ("cc", "c", "c99"), ("c++", "c++", "c++11"):
        options = f"-std={standard}", "-pedantic", *STRICT, f"-I{folder}", "-x", language, "-"
        run(tool(compiler), *options, "-o", folder / "main", f"-L{folder}", "-lmodel", input=text)
        assert run(folder / "main", env={"LD_LIBRARY_PATH": folder}) == ""


def test_the_header_is_c99_and_cpp(copy):
    assert_compiles(copy, *(f'#include "{name}.h"' for name in NAMES * 2))


def test_dlpacks_own_header_may_come_first(copy):
    dlpack = Path(required("torch").__file__).parent / "include" / "ATen" / "dlpack.h"
    sizes = "typedef char same[sizeof(DLTensor) == 48 ? 1 : -1];"
    assert_compiles(copy, f'#include "{dlpack}"', '#include "model.h"', sizes)


def test_hostile_names_stay_inside_comments_and_strings(tmp_path):
    first, second, size, result = "*/ x /*\n#error one\r#error two \\", 'ü\u202e%s%n"$name??/', "n\\\n??/", "y\0\\ "
    inputs = {first: (np.float32, (size,)), second: (np.float32, (size,))}
    nodes = [models.node("Add", f"{first},{second}", result)]
    program = tw.onnx.load(models.model(nodes, inputs, outputs=result)).program
    header = (exported(program, tmp_path) / "model.h").read_text("ascii")
    described = header.partition("#ifndef")[0].splitlines()
    assert len(described) == 13
    assert all(re.fullmatch(r"//[ -~]*", line) and not re.search(r"\\|\?\?|\*/|/\*", line) for line in described)
    assert_compiles(tmp_path, '#include "model.h"')
    assert tw.load(tmp_path)(*[np.ones(2, np.float32)] * 2)[0].tolist() == [2, 2]

"""Branches, loops and results whose size depends on the data, in an exported library."""

import numpy as np
import pytest

import tilewright as tw
from tests.compiler import test_control as control
from tests.export.support import exported, harness, run, valgrind, write_calls
from tests.support import required

pytestmark = pytest.mark.further


def all_of_them(x):
    return control.cut_twice(x), control.branches(x), control.growing_products(x), control.nested(x[:, 0])


def test_they_run_from_python_and_from_c(tmp_path):
    program = tw.compile(all_of_them, control.MATRIX)
    loaded = tw.load(exported(program, tmp_path, isa="avx2"))
    assert loaded.outputs == program.outputs
    assert "shape (#0, #0)" in (tmp_path / "model.h").read_text()
    calls = [(control.values(rows, 4, seed=seed),) for seed, rows in enumerate((7, 7, 0, 1, 30))]
    for call in calls:
        control.agrees(loaded, all_of_them, *call)
    write_calls(tmp_path, loaded, calls)
    run(*valgrind(), *harness(tmp_path))


def test_a_check_on_a_measured_size_has_its_message(tmp_path):
    program = tw.compile(lambda x, a: x[:a].max(), control.VECTOR, control.INTEGER)
    with pytest.raises(tw.InvalidArgument) as expected:
        program(control.values(3), np.array(0))
    with pytest.raises(tw.InvalidArgument) as got:
        tw.load(exported(program, tmp_path))(control.values(3), np.array(0))
    assert str(got.value) == str(expected.value)


def test_ctrl_c_stops_a_loaded_loop(tmp_path):
    required("ziglang")
    assert control.interrupted(str(tmp_path)) == "stopped 8\n"

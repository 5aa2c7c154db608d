"""Serial kernels that are written by hand, on the CPU."""

import numpy as np
import pytest

from tests.support import assert_same, integers, threads, using_isa
from tilewright.core.desc import Desc
from tilewright.core.dtypes import BOOL, F32, S64
from tilewright.core.memory import bytes_of
from tilewright.cpu.codegen.args import LOCAL_BYTES
from tilewright.cpu.serial.emit import Search
from tilewright.cpu.serial.schedule import choose, with_arrays_in_threads
from tilewright.cpu.target.isa import PORTABLE, current
from tilewright.engine.machine import machine_for
from tilewright.kernels.formula import size
from tilewright.kernels.serial import walk
from tilewright.kernels.steps import Steps
from tilewright.kernels.view import View


def written(algorithm, shape):
    """`algorithm(steps, source, target, n)` works on one row."""
    views = [View.new(Desc.dense(shape, F32)) for _ in range(2)]
    s = Steps(shape[:1], shape[1])
    algorithm(s, *(s.row(view.element(), 1) for view in views), shape[1])
    return s.kernel(cycles=1000), [view.buffer for view in views]


def run(algorithm, x):
    kernel, buffers = written(algorithm, x.shape)
    machine, y = machine_for("cpu"), np.zeros_like(x)
    data = dict(zip(buffers, map(bytes_of, (x, y))))
    machine.executable(machine.with_prepack(kernel), [], data).bind({}, machine.threads()).run_checked([])
    return y


def masked_turns(s, x, y, n):
    total, found = s.variable(0, F32), s.variable(False, BOOL)
    with s.parallel(n) as i:
        value = s.variable(x[i])
        with s.when(value > 0):
            s.accumulate(total, "sum", value)
            with s.loop(3):
                s.set(value, value * 2)
            with s.when(i > 0):
                s.set(value, value + x[i - 1])
        s.accumulate(found, "max", x[i].eq(4))
        y[size(n - 1) - i] = value
    y[0] = found.select(total, -1)


def compaction(s, x, y, n):
    count = s.variable(0)
    with s.loop(n) as i, s.when(x[i] > 0):
        y[count] = x[i]
        s.set(count, count + 1)


def records(s, x, y, n):
    best = s.variable(-5, F32)
    with s.loop(n) as i, s.when(x[i] > best):
        s.set(best, x[i])
        y[i] = 1


def reversal(s, x, y, n):
    held = s.array(F32, n)
    with s.parallel(n) as i:
        held[i] = x[i]
    with s.parallel(n) as i:
        y[i] = held[size(n - 1) - i]


@pytest.mark.parametrize("name", ["best", "portable"])
@pytest.mark.parametrize("n", [1, 16, 77])
def test_vector_loops_and_their_tails(n, name):
    x = integers(5, n)
    doubled = np.where(x > 0, 8 * x + np.pad(x, [(0, 0), (1, 0)])[:, :-1], x)[:, ::-1].copy()
    doubled[:, 0] = np.where((x == 4).any(1), np.maximum(x, 0).sum(1), -1)
    with using_isa(current().name if name == "best" else PORTABLE.name):
        assert_same(run(masked_turns, x), doubled)
        assert_same(run(compaction, x), np.float32([np.pad(row[row > 0], (0, (row <= 0).sum())) for row in x]))


def test_a_condition_is_tested_ahead_only_if_no_turn_changes_it():
    for algorithm, looks_ahead in (compaction, True), (records, False):
        body = choose(written(algorithm, (2, 99))[0], PORTABLE).kernel.body
        assert any(isinstance(statement, Search) for statement in walk(body)) == looks_ahead


def test_a_loop_without_turns_neither_loads_nor_divides():
    def nothing(s, x, y, n):
        zero = s.variable(x[0].to(S64))
        with s.loop(zero) as i:
            y[i] = x[(zero + 1) // zero << 40]

    assert not run(nothing, np.zeros((2, 3), np.float32)).any()


@pytest.mark.parametrize("n", [LOCAL_BYTES // 4, LOCAL_BYTES // 4 + 1])
def test_a_private_array_takes_scratch_memory_only_if_a_thread_has_no_room(n):
    kernel, (source, target) = written(reversal, (3, n))
    assert (kernel.reads(), kernel.writes()) == ({source}, {target})
    [(buffer, _)] = with_arrays_in_threads(kernel).private
    assert (buffer.nbytes > 0) == (n * 4 > LOCAL_BYTES)
    x = np.arange(3 * n, dtype=np.float32).reshape(3, n)
    with threads(2):
        assert_same(run(reversal, x), x[:, ::-1])

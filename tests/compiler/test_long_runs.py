"""Memory levels off in a process that goes on, and compiling grows in proportion to the graph."""

import gc
import itertools
import mmap
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.support import f32, in_new_process, integers

SLACK = 4 << 20  # bytes. The second half of a run would pass it by keeping 1 KB a shape, or 4 KB a program.


def growth_in_the_second_half(step, count):
    resident = []
    for half in range(count // 2), range(count // 2, count):
        for number in half:
            step(number)
        gc.collect()
        resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE)
    print(resident[1] - resident[0])


def shapes_of_one_program():
    weights, data = integers(8, 8), integers(100 * 100 * 8)
    program = tw.compile(lambda x: tw.softmax(x @ weights), f32("a", "b", 8))
    shapes = [*itertools.product(range(1, 101), repeat=2)]
    growth_in_the_second_half(lambda n: program(data[: np.prod(shapes[n]) * 8].reshape(*shapes[n], 8)), len(shapes))


def shapes_of_direct_calls():
    data, shapes = integers(102, 102), [*itertools.product(range(2, 102), repeat=2)]
    growth_in_the_second_half(lambda n: tw.relu(data[: shapes[n][0], : shapes[n][1]]), len(shapes))


def programs():
    x = integers(6, 64)

    def made_and_dropped(number):
        weights = integers(64, 64, seed=number)
        tw.compile(lambda x: tw.relu(x @ weights), x)(x)

    growth_in_the_second_half(made_and_dropped, 2000)


@pytest.mark.further
@pytest.mark.parametrize("run", [shapes_of_one_program, shapes_of_direct_calls, programs])
def test_memory_levels_off(run):
    assert int(in_new_process(run)) < SLACK


def residual_blocks(count):
    weights = [integers(16, 16, seed=number) for number in range(count)]

    def function(x):
        for matrix in weights:
            y = tw.layer_norm(x) @ matrix
            x = x + tw.softmax(y @ y.T) @ tw.relu(y)
        return x

    return function


def pointwise_chain(count):
    def function(x):
        for _ in range(4 * count):
            x = tw.relu(x) * x + x.T
        return x

    return function


def wide_fan(count):
    return lambda x: tw.concat([tw.reduce(x * x[n % 16], "sum", 0) @ integers(16, 4, seed=n) for n in range(count)], 0)


def training_step(count):
    return lambda x: tw.vjp(residual_blocks(count // 3), x)[1](x)


def updates(count):
    def function(x):
        y = x * 2
        for _ in range(8 * count):
            y += x
        return y

    return function


def writes_in_place(count):
    def function(x):
        y, rows = x * 2, tw.broadcast_to(x[0], (count, 16)) * 2
        for number in range(count):
            tw.matmul(x, integers(16, 16), out=y)
            rows[number] = y[0]
            x -= y
        return rows

    return function


def separate_gradients(count):
    def function(x):
        backwards = []
        for _ in range(count):
            x, backward = tw.vjp(tw.softmax, x)
            backwards.append(backward)
        for backward in reversed(backwards):
            [x] = backward(x)
        return x

    return function


def cost_of_compiling(function):
    """Python's calls stand for the time, so that a busy machine changes nothing."""
    x, calls = integers(16, 16), itertools.count()
    gc.collect()
    tracemalloc.start()
    sys.setprofile(lambda *_: next(calls))
    try:
        tw.compile(function, x)(x)
        return np.array([next(calls), tracemalloc.get_traced_memory()[1]])
    finally:
        sys.setprofile(None)
        tracemalloc.stop()


def check_growth(name):
    graph = globals()[name]
    tw.compile(graph(60), f32(16, 16))(integers(16, 16))  # so that imports, machine code and the arena are there
    small, large = (cost_of_compiling(graph(count)) for count in (6, 60))
    assert (large / small < 11).all(), large / small


@pytest.mark.further
@pytest.mark.parametrize(
    "graph", [residual_blocks, pointwise_chain, wide_fan, training_step, updates, writes_in_place, separate_gradients]
)
def test_a_graph_ten_times_as_large_costs_about_ten_times_as_much(graph):
    in_new_process(check_growth, graph.__name__)  # here, a table that other tests filled could grow and be counted

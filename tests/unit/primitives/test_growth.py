"""Lowering takes work in proportion to the graph. Calls and bytes are counted, since they do not vary as times do."""

import cProfile
import functools
import gc
import tracemalloc

import numpy as np
import pytest

import tilewright as tw
from tests.support import f32
from tests.unit.primitives.plans import graph_of, target
from tilewright.compiler.lower import lower
from tilewright.kernels.view import View
from tilewright.primitives.base.graph import Node, Value
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.elementwise.eltwise import Binary

WEIGHTS = np.ones((1, 1, 4, 1, 4), np.float32)


def in_place(x, count):
    for _ in range(count):
        tw.binary(
            x, x.transpose(0, 2, 1), "add", out=x
        )  # lowered twice, since the first attempt overwrites what it reads
    return x


def rnn_gradient(x, count):
    def network(x):
        for _ in range(count):
            x = tw.rnn(x, "vanilla", WEIGHTS, WEIGHTS)[0]
        return x

    y, backward = tw.vjp(network, x)
    return backward(y)


@pytest.fixture
def no_collector():
    """Whether a formula is built or found depends on whether an equal one has been collected."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("function", [in_place, rnn_gradient])
def test_each_further_op_costs_as_many_calls_as_the_last(function, no_collector):
    calls, plans = {}, []
    for count in (1, 2, 4, 6):  # the first fills the caches
        graph = graph_of(functools.partial(function, count=count), f32(1, 4, 4))
        with cProfile.Profile() as profile:
            plans.append(lower(graph, target()))
        calls[count] = sum(entry.callcount for entry in profile.getstats())
    assert calls[6] - calls[4] <= 1.002 * (calls[4] - calls[2])


def test_an_op_in_place_takes_no_memory_for_the_values_that_it_does_not_touch():
    def peak_bytes(others):
        plan, desc = Lowering(target()), f32(4, 4)
        x, *_ = values = [Value(desc.shape, desc.dtype) for _ in range(1 + others)]
        plan.views |= dict.fromkeys(values, View.new(desc))
        plan.movable.update(values[1:])
        tracemalloc.start()
        try:
            plan.lower(Node(Binary(x, x, "add"), x, in_place=True))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(50_000) < peak_bytes(0) + 200_000  # a copy of the views alone would take 2.6 MB

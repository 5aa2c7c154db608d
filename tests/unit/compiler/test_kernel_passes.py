"""Each pass over kernels by itself: what it does, and what it must leave alone."""

import cProfile
import functools

import numpy as np
import pytest

import tilewright as tw
from tests.support import f32, integers
from tests.unit.compiler.plans import flow_after, kernels_after, overwriting, summed
from tilewright.compiler.passes.kernel import deferred
from tilewright.compiler.passes.kernel.common import share_common
from tilewright.compiler.passes.kernel.epilogue import fuse_epilogues
from tilewright.compiler.passes.kernel.fusing import MAX_NODES, MAX_STREAMS
from tilewright.compiler.passes.kernel.inline import inline, inline_generators, inline_into_passes
from tilewright.compiler.passes.kernel.reuse import reuse_buffers
from tilewright.compiler.passes.kernel.rows import MAX_REDUCTIONS, fuse_rows
from tilewright.kernels.formula import Load, nodes

X, W = f32(32, 32), integers(32, 32)


def test_only_what_reads_nothing_but_constants_is_folded():
    def written(x):
        y = tw.relu(W)
        y += x
        return y * 2

    assert kernels_after([], lambda x: x + tw.tanh(tw.relu(W)), X) == ["add"]
    assert kernels_after([], lambda x: tw.relu(W), X) == ["relu"]  # a result is made anew at each call
    assert kernels_after([], written, X) == ["relu", "add", "mul"]
    assert kernels_after([], lambda x: x + tw.iota(x.shape, 0, dtype="f32"), f32("n")) == ["iota", "add"]


def test_a_kernel_moves_past_no_write_to_what_it_reads_and_no_reader_of_what_it_writes():
    def function(x, y):
        doubled, other = x * 2, y + 1
        x[...] = y
        return doubled - other

    flow = flow_after([], function, X, X)
    assert [flow.can_move(0, 2), flow.can_move(0, 3), flow.can_move(1, 3)] == [True, False, True]
    assert [flow.can_move(3, 1), flow.can_move(3, 0)] == [True, False]


def test_nothing_moves_before_a_check():
    flow = flow_after([], lambda x, at: (x * 2, tw.gather(x, at + 1), x * 3), X, tw.Desc((3,), "s32"))
    [check] = (number for number, kernel in flow.kernels.items() if kernel.fault)
    last = max(flow.kernels)
    assert (flow.can_move(last, check), flow.can_move(last, check - 1)) == (True, False)


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x: tw.tanh(tw.relu(x)) + tw.tanh(tw.relu(x)), 1),
        (lambda x: tw.tanh(x) + tw.tanh(x.T), 2),
        (lambda x: (tw.tanh(x), tw.tanh(x)), 2),  # each result has memory of its own
        (lambda x: overwriting(tw.tanh, lambda y: y + tw.tanh(x))(x), 2),
    ],
)
def test_equal_kernels_on_equal_data_run_once(function, count):
    assert kernels_after([share_common], function, X).count("tanh") == count


@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (lambda x: (x + 1) * x - 2, ["add mul sub"]),
        (lambda x: (y := x + 1) * y + tw.relu(y), ["add mul relu add"]),
        (lambda x: summed((x - 1) ** 2), ["sub square reduce"]),
        (lambda x: tw.tanh(x).T.reshape(4, 8, 32) * 2, ["tanh mul"]),
        (lambda x: ((y := x + 1), y * 2), ["add", "mul"]),
        (lambda x: x * tw.tanh(x[0]), ["tanh", "mul"]),  # it would be worked out again for each row
        (lambda x: tw.tanh(x) @ x, ["tanh", "matmul"]),
        (overwriting(tw.tanh, lambda y: y * 2), ["tanh", "reorder", "mul"]),
    ],
)
def test_a_map_is_inlined_into_its_one_reader(function, kernels):
    assert [sorted(ops.split()) for ops in kernels_after([inline], function, X)] == [sorted(k.split()) for k in kernels]


def test_only_a_short_formula_is_repeated_in_the_passes_of_a_reduction():
    for improve, count in (inline, 2), (inline_into_passes, 1):
        assert len(kernels_after([improve], lambda x, y: tw.layer_norm(tw.relu(x) + y), X, X)) == count
    assert len(kernels_after([inline_into_passes], lambda x: tw.layer_norm(tw.gelu(x)), X)) == 2


def test_a_formula_of_indices_is_inlined_and_not_folded_into_a_table():
    assert kernels_after([inline_generators], lambda x: x + tw.iota(x.shape, 0, dtype="f32"), X) == ["iota add"]


def test_a_fused_kernel_stays_within_its_limits():
    wide = flow_after([inline], lambda *terms: sum(terms[1:], terms[0]), *[X] * (2 * MAX_STREAMS + 1))
    assert max(map(len, wide.loads.values())) == MAX_STREAMS
    long = flow_after([inline], functools.partial(chain, MAX_NODES // 3), X)
    assert MAX_NODES - 4 < max(len(nodes(kernel.formulas())) for kernel in long.kernels.values()) <= MAX_NODES


def chain(count, x):
    y = x
    for number in range(count):
        y = y * x + number
    return y


def reshaping_chain(x):
    for _ in range(8):
        x = tw.tanh(x.T.reshape(32, 32) + tw.iota(x.shape, 1, dtype=x.dtype)) * 0.5
    return summed(x)


def spelled(kernel):
    """Its formulas as text, with each buffer told by when it is first met."""
    buffers, numbers, lines = kernel.buffers(), {}, []
    for node in nodes(kernel.formulas()):
        numbers[node] = len(numbers)
        own = (buffers.index(node.buffer), node.offset, node.terms) if isinstance(node, Load) else node._key[4:]
        lines.append((node.op, node.dtype, own, [numbers[operand] for operand in node.operands]))
    return kernel.sizes, kernel.ops, lines


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
@pytest.mark.parametrize("function", [functools.partial(chain, 30), reshaping_chain])
def test_deferring_substitutions_changes_no_kernel(function, dtype, monkeypatch):
    def kernels(least):
        monkeypatch.setattr(deferred, "MIN_NODES", least)
        flow = flow_after([inline_generators, inline], function, tw.Desc((32, 32), dtype))
        return [*map(spelled, flow.finished().kernels)]

    assert kernels(2) == kernels(MAX_NODES)


def test_inlining_a_chain_takes_work_in_proportion():
    def calls(count):
        flow = flow_after([], functools.partial(chain, count), X)
        with cProfile.Profile() as profile:
            inline(flow)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(60) < 4.4 * calls(15)


@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (lambda x: tw.relu(x @ W + 1), ["matmul add relu"]),
        (lambda x: ((h := x @ W), tw.relu(h)), ["matmul relu"]),
        (lambda x: tw.relu(summed(x)), ["reduce relu"]),
        (lambda x: tw.relu(tw.concat([x @ W, x * 2], 1)), ["matmul concat relu", "mul concat relu"]),
        (lambda x: (h := x @ W) + h.T, ["matmul", "add"]),  # it reads another point's result
        (lambda x: tw.relu((x @ W)[1:]), ["matmul", "relu"]),
        (lambda x: tw.relu(x @ W, out=x), ["matmul", "relu"]),  # it would overwrite what the product still reads
        (lambda x: x @ W + x.T, ["matmul", "add"]),  # its loads would be scattered
    ],
)
def test_a_map_becomes_an_epilogue(function, kernels):
    assert kernels_after([fuse_epilogues], function, X) == kernels


def test_a_fused_kernel_stores_only_what_is_still_read():
    for function, stores in (lambda x: tw.relu(x @ W), 1), (lambda x: ((h := x @ W), tw.relu(h)), 2):
        assert len(flow_after([fuse_epilogues], function, X).finished().kernels[-1].stores) == stores


@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (lambda x: x / summed(x), ["reduce div"]),
        (lambda x: x / summed(x, 0), ["reduce div"]),
        (lambda x: summed(x - summed(x)), ["reduce sub reduce"]),
        (lambda x: summed(x - summed(x), 0), ["reduce sub", "reduce"]),
        (lambda x: x.T / summed(x), ["reduce", "div"]),
    ],
)
def test_what_goes_over_the_same_rows_joins_a_reduction(function, kernels):
    assert kernels_after([fuse_rows], function, X) == kernels


def test_a_kernel_takes_only_so_many_reductions():
    def function(x):
        return functools.reduce(lambda y, _: y - summed(y), range(MAX_REDUCTIONS + 1), x)

    assert [len(kernel.reductions) for kernel in flow_after([fuse_rows], function, X).finished().kernels] == [4, 1]


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x: summed(tw.tanh(x * 2)), 1),
        (lambda x: summed(tw.tanh(x)), 0),  # the operand is the caller's
        (lambda x: tw.tanh(x * 2), 0),  # and here the result is
        (lambda x: summed(tw.tanh(y := x * 2)) + summed(y), 0),
        (lambda x: summed((y := x * 2) + y.T), 0),
        (lambda x: summed((x * 2).astype(np.float64)), 0),
    ],
)
def test_a_result_overwrites_only_an_operand_that_is_dead(function, count):
    kernels = flow_after([reuse_buffers], function, X).kernels.values()
    assert sum(bool(kernel.reads() & kernel.writes()) for kernel in kernels) == count

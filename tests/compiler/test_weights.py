"""A program holds each weight once, shares it with other programs, and can still give it back."""

import gc
import pickle
import tracemalloc

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, channels_last, f32, integers, peak_bytes, reference
from tilewright.compiler import stored
from tilewright.compiler.constants import folding
from tilewright.cpu.runtime.allocation import constants
from tilewright.ops.tracing import constant as traced

IDS, X, IMAGE = np.array([[3, -1, 7]]), integers(3, 512), channels_last(integers(1, 512, 2, 2))
NORM = {"mean": integers(1000), "variance": np.full(1000, 4, np.float32), "eps": 0}
USES = {  # of 1000 x 512 weights
    "as they are": (lambda w, x: x @ w, integers(3, 1000)),
    "transposed by NumPy": (lambda w, x: x @ w.T, X),
    "transposed": (lambda w, x: x @ traced(w).T, X),
    "reshaped": (lambda w, x: x @ traced(w).reshape(512, 1000), X),
    "as filters": (lambda w, x: tw.conv(x, traced(w).reshape(1000, 512, 1, 1)), IMAGE),
    "twice": (lambda w, x: x @ w.T + tw.relu(x[:1]) @ traced(w).T, X),
    "before a batch norm": (lambda w, x: tw.batch_norm(tw.conv(x, w[..., None, None]), **NORM), IMAGE),
    "tied": (lambda w, ids: tw.gather(w, ids) @ w.T, IDS),
    "tied, and traced": (lambda w, ids: tw.relu((t := traced(w))[ids] + 1) @ t.T, IDS),
}


def held(make):
    """What `make` returns, and the bytes of the arrays that it keeps."""
    tracemalloc.start()
    try:
        made = make()
        gc.collect()
        arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
        return made, sum(trace.size for trace in arrays.traces)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", USES)
def test_weights_are_held_once_and_survive_pickling_nesting_and_storing(name):
    (use, x), weights = USES[name], integers(1000, 512, seed=1)
    expected = reference(lambda x: use(weights, x), x)
    tw.compile(lambda x: use(weights + 1, x), x)(x)  # so that the runtime has what it keeps for good
    program, nbytes = held(lambda: tw.compile(lambda x: use(weights, x), x))
    assert 0.9 < nbytes / weights.nbytes < 1.1
    weights[:] = 0
    assert_same(program(x), expected)
    stored.write(key := f"weights {name}", program, [])
    pickles = [pickle.dumps(each) for each in (program, stored.read(key)[0])]
    assert_same(tw.compile(program, x, engine="reference")(x), expected)
    del program
    for each in pickles:
        assert_same(pickle.loads(each)(x), expected)


@pytest.mark.parametrize("shape", [(1001, 510), (21, 20_000)])
@pytest.mark.further
def test_bytes_that_are_flipped_against_saturation_come_back(isa, shape):
    rng = np.random.default_rng(0)
    weights, x = rng.integers(-128, 128, shape, np.int8), rng.integers(0, 256, (3, shape[1]), np.uint8)
    tw.compile(lambda x: tw.matmul(x, ~weights.T), x)(x)
    program, nbytes = held(lambda: tw.compile(lambda x: tw.matmul(x, weights.T), x))
    assert nbytes < 1.8 * weights.nbytes  # with the padding and the flips' tables
    for each in program, tw.compile(program, x, engine="reference"), pickle.loads(pickle.dumps(program)):
        assert_same(each(x), x.astype(np.int32) @ weights.T)


@pytest.mark.further
def test_originals_go_while_their_packed_copies_come(monkeypatch):
    monkeypatch.setattr(folding, "BATCH", 1 << 20)
    layers = [integers(512, 512, seed=seed) for seed in range(16)]

    def function(x):
        return sum(x @ traced(weights).T for weights in layers)

    assert peak_bytes(lambda: (gc.collect(), tw.compile(function, X))) < 1.3 * sum(each.nbytes for each in layers)
    assert_same(tw.compile(function, X)(X), X @ sum(layers).T)


def test_programs_share_equal_weights_whatever_their_rows_and_no_others():
    weights = integers(512, 1000, seed=2)

    def compiled(rows):
        return tw.compile(lambda x: x @ weights, f32(rows, 512))

    first, before = compiled(3), X @ weights
    others, nbytes = held(lambda: [compiled(rows) for rows in (1, 100, "m")])
    assert nbytes < weights.nbytes / 10
    weights[511, 999] += 1
    assert_same(compiled(3)(X), X @ weights)
    assert_same(first(X), before)
    del first
    gc.collect()
    assert_same(others[-1](X), before)


def test_constants_that_differ_only_in_how_they_are_combined_are_not_shared():
    a, b, x = (integers(600, seed=seed) for seed in range(3))
    ways = lambda a, b: a * b + a, lambda a, b: a * b + b, lambda a, b: b * a + b * 2, lambda a, b: a[::-1] * b + a
    programs = [tw.compile(lambda x, way=way: x + way(traced(a), traced(b)), x) for way in ways]
    for program, way in zip(programs, ways):
        assert_same(program(x), x + way(a, b))


def test_a_table_that_is_read_other_than_by_rows_stays_beside_its_packed_twin():
    weights = integers(40, 24)
    for axis, shape in (1, (40, 24)), (0, (960,)), (0, (20, 48)), (1, (2, 20, 24)):

        def function(ids, x, axis=axis, shape=shape):
            return tw.gather((w := traced(weights)).reshape(shape), ids, axis), x @ w.T

        taken, _ = tw.compile(function, IDS, x := integers(3, 24))(IDS, x)
        assert_same(taken, np.take(weights.reshape(shape), IDS, axis))


def test_a_constant_gives_back_its_own_pages_and_only_after_its_last_view():
    parts = constants([100, 1 << 20, 100])
    for part in parts:
        part[:] = 1
    view, block = parts.pop(1)[::2][1:], np.asarray(parts[0].base.obj.base)
    assert view.all()
    ones = np.count_nonzero(block)
    del view
    assert all(part.all() for part in parts) and ones - np.count_nonzero(block) > 0.8 * (1 << 20)

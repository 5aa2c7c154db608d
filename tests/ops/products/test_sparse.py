"""SciPy's CSR and COO arrays in `matmul`. The values are small and whole, so no tolerance is needed."""

import pickle

import numpy as np
import pytest
from scipy import sparse

import tilewright as tw
from tests.support import assert_same, f32, integers, no_new_code, numpy_type, reference, refused, run_python, threads
from tests.support.layouts import against_fence

each_format = pytest.mark.parametrize("form", ["csr", "coo"])
each_side = pytest.mark.parametrize("side", ["src", "weights"])


def scattered(form, shape, count, index_type=np.int32, dtype=np.float32):
    """Unsorted, with duplicates and empty rows."""
    rng = np.random.default_rng([count, *shape])
    rows, columns = (rng.integers(max(n, 1), size=count).astype(index_type) for n in shape)
    values = integers(count).astype(dtype)
    if form == "coo":
        return sparse.coo_array((values, (rows, columns)), shape)
    pointers = np.searchsorted(np.sort(rows), np.arange(shape[0] + 1)).astype(index_type)
    return sparse.csr_array((values, columns, pointers), shape)


def problem(form, side, lines=23, k=31, free=(70,), count=200, **types):
    if side == "src":
        return scattered(form, (lines, k), count, **types), integers(*free[:-1], k, *free[-1:])
    return integers(*free, k), scattered(form, (k, lines), count, **types)


def densely(src, weights):
    src, weights = (np.float32(x.toarray() if sparse.issparse(x) else x) for x in (src, weights))
    return src @ weights


@pytest.mark.usefixtures("isa")
@each_format
@each_side
@pytest.mark.parametrize("free", [(), (1,), (70,), (3, 5), (20, 1)], ids=str)
def test_vectors_matrices_and_batches(form, side, free):
    pair = problem(form, side, free=free, index_type=np.int64 if len(free) == 2 else np.int32)
    assert_same(tw.matmul(*pair), densely(*pair))
    assert_same(reference(tw.matmul, *pair), densely(*pair))


@each_format
@each_side
@pytest.mark.parametrize(
    ("lines", "k", "count"), [(23, 31, 200), (5, 4, 1), (5, 4, 0), (1, 4, 9), (4, 1, 9), (0, 3, 0), (3, 0, 0)]
)
def test_as_a_constant_down_to_no_entries(form, side, lines, k, count):
    pair = problem(form, side, lines, k, count=count)
    dense = pair[side == "src"]
    program = tw.compile(lambda x: tw.matmul(pair[0], x) if side == "src" else x @ pair[1], dense)
    for run in program, pickle.loads(pickle.dumps(program)), lambda _: tw.matmul(*pair):
        assert_same(run(dense), densely(*pair))
    assert_same(tw.compile(lambda: tw.matmul(*pair))(), densely(*pair))


@each_format
@each_side
def test_the_number_of_entries_comes_at_run_time(form, side):
    pair, place = problem(form, side), side == "src"
    inputs = [pair[0], f32(31, "n")] if side == "src" else [f32("n", 31), pair[1]]
    program = pickle.loads(pickle.dumps(tw.compile(lambda a, b: a @ b, *inputs)))
    constant = tw.compile(
        lambda s: s["matrix"] @ pair[1] if place else pair[0] @ s["matrix"], {"matrix": pair[not place]}
    )
    tw.matmul(*pair)
    for count in 0, 1, 16, 3001:
        pair, other = (problem(form, side, free=(n,), count=count) for n in (70, count % 200))
        with no_new_code(), threads(3):
            results = tw.matmul(*pair), constant({"matrix": pair[not place]}), program(*other)
        for result, operands in zip(results, (pair, pair, other)):
            assert_same(result, densely(*operands))


@pytest.mark.usefixtures("isa")
@each_format
@each_side
@pytest.mark.parametrize(
    ("dtype", "convert"),
    [
        (np.float64, np.float64),
        (np.float32, np.float16),
        (np.float32, lambda x: x.astype(numpy_type("bf16"))),
        (np.int8, np.int8),
        (np.float32, lambda x: np.asfortranarray(x)[::-1]),
        (np.float32, lambda x: tw.quantize(x, "u4", group=(16, 1), scale_dtype="e8m0")),
    ],
    ids=["f64", "f16", "bf16", "s8", "transposed", "quantized"],
)
def test_types_and_layouts_with_bias_and_post_ops(form, side, dtype, convert):
    pair = [x if sparse.issparse(x) else convert(x) for x in problem(form, side, dtype=dtype)]

    def layer(src, weights):
        bias, other = integers(weights.shape[1]), integers(src.shape[0], 1)
        return tw.matmul(src, weights, bias, post=["relu", tw.post.binary(other, "mul")], dropout=tw.Dropout(0.5, 1))

    assert_same(layer(*pair), reference(layer, *pair))


@each_format
@each_side
def test_out_may_be_the_dense_operand(form, side):
    pair = problem(form, side, lines=31)
    dense = pair[side == "src"]
    expected = densely(*pair) + dense
    assert_same(tw.matmul(*pair, post=[tw.post.sum()], out=dense), expected)


@each_format
def test_what_is_not_stored_meets_no_nan(form):
    matrix, dense = sparse.coo_array(np.float32([[2, 0], [0, 1]])).asformat(form), np.float32([1, np.nan])
    for pair in (matrix, dense), (dense, matrix):
        assert_same(tw.matmul(*pair), np.float32([2, np.nan]))
        assert_same(reference(tw.matmul, *pair), np.float32([2, np.nan]))


@each_format
@each_side
def test_the_same_bits_for_any_number_of_threads(form, side):
    pair, results = [x / np.float32(7) for x in problem(form, side, 200, 300, (330,), 9000)], set()
    for count in 1, 2, 5:
        with threads(count):
            results.add(tw.matmul(*pair).tobytes())
    assert len(results) == 1


@pytest.mark.usefixtures("isa")
@each_format
@each_side
@pytest.mark.parametrize("fence", ["start", "end"])
def test_nothing_outside_the_operands_is_touched(form, side, fence):
    pair = [x if sparse.issparse(x) else against_fence(x, fence) for x in problem(form, side, free=(19,), count=67)]
    matrix, expected = pair[side != "src"], densely(*pair)
    matrix.data = against_fence(matrix.data, fence)
    if form == "csr":
        matrix.indices, matrix.indptr = against_fence(matrix.indices, fence), against_fence(matrix.indptr, fence)
    else:
        matrix.coords = tuple(against_fence(indices, fence) for indices in matrix.coords)
    assert_same(tw.matmul(*pair, out=against_fence(np.ones_like(expected), fence)), expected)


@pytest.mark.parametrize(("side", "engine"), [("src", "cpu"), ("weights", "cpu"), ("weights", "reference")])
@pytest.mark.parametrize(
    ("form", "part", "place", "value"),
    [
        *[("csr", "indices", -1, value) for value in (-1, 31, 2**31 - 1)],
        *[("csr", "indptr", *change) for change in [(0, 1), (0, -1), (5, 0), (5, 2**31 - 1), (-1, 201)]],
        *[("coo", part, 7, value) for part in ("row", "col") for value in (-1, 31)],
    ],
)
def test_malformed_indices_are_refused_before_anything_is_written(side, engine, form, part, place, value):
    pair = problem(form, side, lines=31)
    out = np.ones_like(densely(*pair))
    getattr(pair[side != "src"], part)[place] = value
    with refused(f"matmul: {side}: expected"):
        tw.compile(tw.matmul, *pair, engine=engine)(*pair, out=out)
    assert (out == 1).all()


def test_wrong_arguments():
    matrix, dense = problem("csr", "src")
    short, fractional = matrix.copy(), matrix.copy()
    short.indices, fractional.indices = matrix.indices[:-1], np.float32(matrix.indices)
    program = tw.compile(tw.matmul, matrix, dense)
    for argument, call in [
        ("matmul: src", lambda: tw.matmul(matrix.tocsc(), dense)),
        ("matmul: src", lambda: tw.matmul(sparse.coo_array(dense[:, 0]), dense)),
        ("matmul: src", lambda: tw.matmul(matrix.astype(np.complex64), dense)),
        ("matmul: src.columns", lambda: tw.matmul(short, dense)),
        ("matmul: src.columns", lambda: tw.compile(lambda x: tw.matmul(short, x), dense)),
        ("matmul: src.columns", lambda: tw.matmul(fractional, dense)),
        ("matmul: weights", lambda: tw.matmul(matrix, dense[1:])),
        ("matmul: weights", lambda: tw.matmul(matrix, sparse.csr_array(dense))),
        ("matmul: bias", lambda: tw.matmul(matrix, dense, matrix)),
        ("matmul: group_ends", lambda: tw.matmul(matrix, dense, group_ends=np.array([23]))),
        ("eltwise: src", lambda: tw.relu(matrix)),
        ("eltwise: src", lambda: tw.compile(tw.relu, matrix)),
        ("program: src", lambda: program(matrix.tocoo(), dense)),
        ("program: src", lambda: program(matrix[1:], dense)),
        ("program: src", lambda: program(matrix.toarray(), dense)),
    ]:
        with refused(f"{argument}: expected"):
            call()


def test_scipy_is_never_imported():
    code = "import sys, tilewright as tw; m = tw.Memory(tw.Desc((2, 2), 'f32')); tw.matmul(m, m)"
    assert run_python(f"{code}; print('scipy' in sys.modules)") == "False"

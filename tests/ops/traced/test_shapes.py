"""NumPy's functions for shapes, creation and products, on traced values and against NumPy itself."""

import pickle

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view as windows

import tilewright as tw
from tests.support import assert_same, f32, integers, refused
from tilewright.core.tree import leaves

MODES = "edge", "reflect", "symmetric", "wrap"


def shapes(n):
    return (n, 4), (n,), (4, 3), (2, n, 4)


def views(x, v, w, t):
    return [
        *(np.reshape(t, (4, -1), order="F"), np.ravel(x.T), np.ravel(t, "F"), np.transpose(t, (1, 2, 0)), t.mT),
        *(np.swapaxes(t, 0, -1), np.moveaxis(t, (0, 1), (-1, 0)), np.expand_dims(x, (0, -1)), x[:, :1].squeeze(1)),
        *(np.squeeze(w[None, :, :1]), np.atleast_2d(v, 3), np.atleast_3d(v, x), np.broadcast_arrays(v[:, None], x)),
        *(np.flip(t, (0, -1)), np.fliplr(x), [np.rot90(x, k) for k in range(4)], np.unstack(x, axis=1)),
        *(np.split(x, 2, 1), np.split(x, [3, 1, -1]), np.array_split(x, 3), np.hsplit(v, [2]), np.vsplit(t, 2)),
        v + np.shape(x)[0] + np.size(x, 1) + np.ndim(t),
    ]


def repeating_views(x, v, w, t):
    diagonals = [np.diagonal(x, k) for k in (-2, 0, 5)], np.diagonal(t, 1, 2, 0), np.diag(x, 1)
    frames = windows(np.pad(v, 2), 3)[::2], windows(np.pad(x, 1), (2, 3)), windows(t, 2, 2)[:, :, ::2]
    return diagonals, frames, np.broadcast_to(x[:1], t.shape) * t, windows(t, 2, 0)[::2, ::-1]


def joins(x, v, w, t):
    return [
        *(np.concatenate([x, w.T]), np.concatenate([x, w], None), np.concatenate([v, [1, 2]]), np.append(v, 1.5)),
        *(np.stack([v, v > 0], -1), np.vstack([x, w[:, 0]]), np.hstack([v, 1]), np.dstack(t), np.column_stack([v, x])),
        *(np.tile(v, (2, 1, 3)), np.tile(w[0], (v.size, 1)), np.repeat(x, 2), x.repeat([1, 0, 2, 3], -1)),
        *(np.roll(x, 1), np.roll(t, (-7, 2), (1, 2)), np.roll(w, v.size, 0), np.roll(v, np.sum(w > 0))),
        *(np.meshgrid(v, w[0]), np.meshgrid(v, w[0], indexing="ij", sparse=True), np.diff(x, 2, 0, prepend=w[0, 0])),
        *(np.block([[x, v[:, None]], [w[:, 0], 1]]), np.insert(x, -1, v, 1), np.insert(v, 0, w[0]), np.delete(t, 2, 2)),
        *(np.gradient(w, 0.5, 2), np.trapezoid(x, v, axis=0)),
    ]


def pads(x, v, w, t):
    constants = np.pad(x, (1, 2), constant_values=2.5), np.pad(x, ((0, 1), (2, 0)), constant_values=((1, 2), (3, 4)))
    return constants, [np.pad(np.append(v, w[0, 0]), (7, 3), mode) for mode in MODES], np.pad(w, (0, v.size), "wrap")


def new_arrays(x, v, w, t):
    n = v.size
    return [
        *(np.zeros_like(x), np.ones_like(x, bool, shape=(n, 2)), np.full_like(x, 2.5), np.full_like(x, w[:, 0])),
        *(np.zeros((2, 3), like=x), np.ones(x.shape, np.int32, like=x), np.full(n, 7, like=x), x.T.copy()),
        *(np.arange(n, like=x), np.arange(n, -1, -2, np.float32, like=x), np.arange(0.0, n, like=x)),
        *(np.eye(3, n, 1, like=x), np.tri(3, k=-1, like=x), np.array([[w[0, 0], 1], [0, w[1, 1]]], like=x)),
        *(np.tril(x), np.triu(t, n - 2), np.tril(v, -1), np.diag(v, -2), np.linspace(w[0], w[1], n)),
    ]


def products(x, v, w, t):
    signal, modes = np.append(v, w[0, 0]), ("full", "same", "valid")
    return [
        *(np.dot(v, x), np.dot(v, v), np.dot(x, 2), np.dot(t, np.stack([w, w])), np.vdot(x, x), np.inner(t, x)),
        *(np.outer(v, w), np.matmul(x, np.arange(4)), np.vecdot(t, x, axis=-2), np.tensordot(t, x), np.kron(v, w)),
        *(np.cross(x[:, :3].T, w[0], axisa=0, axisc=0), t.trace(1, 1, 2), np.linalg.multi_dot([v, x, w, w.T])),
        *(np.cov(w, w[:, 0], rowvar=False), np.cov(w[0], bias=True), np.corrcoef(w)),
        [f(signal, w[:, 0], mode) for f in (np.convolve, np.correlate) for mode in modes],
    ]


def einsums(x, v, w, t):
    return [
        *(np.einsum("ij->", x), np.einsum("iij->ji", np.stack([w[:3]] * 3)), np.einsum("bA,Ac", x, w)),
        *(np.einsum("...j,jk->k...", t, w), np.einsum("bij,ij,jk,i->bk", t, x, w, v, optimize=True)),
        *(np.einsum("bij,bkj->bik", t, t), np.einsum("ij,jk", x[:, :1], w), np.einsum(t, [..., 1], w, [1, 2])),
    ]


GROUPS = [views, repeating_views, joins, pads, new_arrays, products, einsums]


def assert_like_numpy(program, function, dtype):
    for n in (0, 1, 5):
        arrays = [integers(*shape).astype(dtype) for shape in shapes(n)]
        results = leaves(program(*arrays)), leaves(function(*arrays))
        for (path, got), expected in zip(results[0].items(), results[1].values(), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-6, atol=1e-6, strict=True, err_msg=f"{path}, n = {n}")


def compiled(function, dtype, **keywords):
    return tw.compile(function, *(tw.Desc(shape, dtype) for shape in shapes("n")), **keywords)


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
@pytest.mark.parametrize("function", GROUPS)
def test_shapes_types_and_values(function, dtype):
    assert_like_numpy(compiled(function, dtype, engine="reference"), function, dtype)


@pytest.mark.parametrize("function", [repeating_views, pads, einsums])
def test_kernels_from_a_pickle(function):
    assert_like_numpy(pickle.loads(pickle.dumps(compiled(function, np.float32))), function, np.float32)


@pytest.mark.further
@pytest.mark.parametrize("dtype", [np.float64, np.int32])
@pytest.mark.parametrize("function", GROUPS)
def test_kernels(function, dtype):
    assert_like_numpy(compiled(function, dtype), function, dtype)


@pytest.mark.parametrize("function", [repeating_views, pads, einsums])
def test_gradients_match_differences(function):
    def loss(*arrays):
        return sum(np.sin(result).sum() for result in leaves(function(*arrays)).values())

    rng = np.random.default_rng(0)
    program = compiled(lambda *arrays: tw.vjp(loss, *arrays)[1](1.0), np.float64, engine="reference")
    for n in (0, 1, 5):
        arrays, steps = ([rng.standard_normal(shape) for shape in shapes(n)] for _ in range(2))
        ahead, behind = (loss(*(x + h * step for x, step in zip(arrays, steps))) for h in (1e-6, -1e-6))
        assert sum(map(np.vdot, program(*arrays), steps)) == pytest.approx((ahead - behind) / 2e-6, 1e-5, 1e-6)


def test_frames_need_no_copy_and_neither_does_their_gradient():
    def energy(x):
        return (windows(x, 400)[::160] ** 2).sum(1)

    assert len(tw.compile(energy, f32("n")).kernels) == 1
    x, expected = integers(1 << 22), np.zeros(1 << 22, np.float32)  # all its windows would take 6 GB
    np.add.at(expected, windows(np.arange(x.size), 400)[:1600:160], 2 * windows(x, 400)[:1600:160])
    result, backward = tw.vjp(lambda x: windows(x, 400)[:1600:160] ** 2, x)
    assert_same(backward(np.ones_like(result))[0], expected)


def test_padding_a_long_axis():
    def function(x):
        return np.pad(x, ((1, 0), (150, 3)), "symmetric")

    assert_same(tw.compile(function, f32(2, 70))(integers(2, 70)), function(integers(2, 70)))


def test_an_infinite_tap_meets_no_padding():
    x, taps = np.float32([1, 2, 3, 4]), np.float32([np.inf, 1, 2])
    assert_same(tw.compile(np.convolve, x, taps)(x, taps), np.convolve(x, taps))


def test_einsum_takes_the_cheap_products_first():
    program = tw.compile(lambda a, v: np.einsum("ij,jk,k", a, a, v), f32(300, 300), f32(300))
    assert "300 x 300 x 300" not in program.explain()


def writes(x):
    flat, rows, fresh = (x + 1).reshape(-1), np.full_like(x, x[0]), (x.T * 2).reshape(-1)
    flat[0] = fresh[1] = rows.ravel()[2] = x.reshape(-1)[3] = 9
    views = np.flip(x), np.broadcast_to(x, (2, 3, 4)), np.diagonal(x), windows(x, 2, 1), np.squeeze(x[:1])
    copies = x.flatten(), np.tile(x, 1), np.roll(x, 0), np.concatenate([x]), np.repeat(x, 2, 0)
    column = x[:, 0].ravel()
    np.split(x, 2, 1)[0][0] = 7
    for copy in copies:
        copy[-1:] += 20
    return flat, rows, fresh, views, copies, column


@pytest.mark.parametrize("engine", ["cpu", "reference"])
def test_writes_show_in_views_and_not_in_copies(engine):
    ours, theirs = integers(3, 4), integers(3, 4)
    results = tw.compile(writes, ours, engine=engine)(ours), writes(theirs)
    for got, expected in zip(*(leaves(each).values() for each in results), strict=True):
        assert_same(got, expected)
    assert_same(ours, theirs)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: np.broadcast_to(x, (2, 3, 4)),
        lambda x: windows(x, 2, 1),
        np.diagonal,
        lambda x: x.T.reshape(-1),
        lambda x: x[:, :2].reshape(-1),
    ],
)
def test_a_write_whose_effect_is_uncertain_is_refused(view):
    def function(x):
        made = x + 1
        view(made)[0] = 0
        return made

    with pytest.raises(tw.Error, match=r"read-only view|reshape: its result is written"):
        tw.compile(function, f32(3, 4))


@pytest.mark.parametrize(
    "message, function",
    [
        ("squeeze: axis", np.squeeze),
        ("split: indices_or_sections", lambda x: np.split(x, 2)),
        ("sliding_window_view: window_shape", lambda x: windows(x, 2, 0)),
        ("einsum: operands", lambda x: np.einsum("ii", x)),
        ("einsum: subscripts", lambda x: np.einsum("ij->ik", x)),
        ("dot: operands", lambda x: np.dot(x, x)),
        ("stack: arrays[1]", lambda x: np.stack([x, x.T])),
        ("pad: pad_width", lambda x: np.pad(x, -1)),
        ("pad: pad_width", lambda x: np.pad(x, ((1, 2), 3))),
        ("convolve: a", lambda x: np.convolve(x[1:, 0], x[0])),
        ("repeat: repeats", lambda x: np.repeat(x, [1, 2], 0)),
    ],
)
def test_bad_arguments(message, function):
    with refused(message):
        tw.compile(function, f32("n", 4), engine="reference")(integers(1, 4))


@pytest.mark.parametrize(
    "advice, function",
    [
        ("zeros_like", lambda x: np.zeros(x.shape)),
        ("zeros_like", lambda x: np.zeros(x.shape, like=x)),
        ("like=x", lambda x: np.ones(x.shape[0])),
        ("like=x", lambda x: np.arange(x.shape[0])),
        ("like=x", np.asarray),
        ("tw.gather", lambda x: np.ones(4)[x.argmax(1)]),
        ("mode", lambda x: np.pad(x, 1, "mean")),
        ("reflect_type", lambda x: np.pad(x, 1, "reflect", reflect_type="odd")),
    ],
)
def test_what_cannot_be_traced_says_why(advice, function):
    with pytest.raises(tw.Error, match=advice):
        tw.compile(function, f32("n", 4))

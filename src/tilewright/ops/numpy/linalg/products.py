"""NumPy's products of vectors, matrices and signals."""

from typing import Any

import numpy as np

from tilewright.api import movement, operations
from tilewright.core.dims import Dim, is_integer, maximum, minimum
from tilewright.core.dtypes import F64
from tilewright.core.errors import invalid
from tilewright.ops.numpy.joining import concatenate, stack
from tilewright.ops.numpy.linalg.einsum import Term, contracted, einsum
from tilewright.ops.numpy.operands import array, axes_of, cast, common_type, promoted
from tilewright.ops.numpy.registry import implements
from tilewright.ops.numpy.shapes import at_least, diagonal, flip, moveaxis, sliding_window_view, with_matrices
from tilewright.ops.numpy.sizes import checker, integer_of, least, listed
from tilewright.ops.shapes import along, flattened, reshaped


def _arrays(*operands: Any) -> list[Any]:
    """Of one type. Here a Python float counts as an f64."""
    return promoted(*map(array, operands))


@implements(np.matmul, np.linalg.matmul)
def _matmul(x1: Any, x2: Any, *, dtype: Any = None) -> Any:
    a, b = array(x1), array(x2)
    dtype = F64 if dtype is None and common_type(a, b) is F64 else dtype  # where `@` would take f32
    return a @ b if dtype is None else cast(a, dtype) @ cast(b, dtype)


def _tensordot(a: Any, b: Any, of_a: Any, of_b: Any, name: str) -> Any:
    a, b = _arrays(a, b)
    pairs = axes_of(of_b, b.ndim, name), axes_of(of_a, a.ndim, name)
    if len(pairs[0]) != len(pairs[1]):
        raise invalid(f"{name}: axes", "as many of one operand as of the other", (of_a, of_b))
    shared = dict(zip(*pairs))
    first, second = range(a.ndim), [shared.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    wanted = [label for label in (*first, *second) if label not in shared.values()]
    return contracted([Term(a, first), Term(b, second)], wanted, name)


@implements(np.tensordot, np.linalg.tensordot)
def _over_axes(a: Any, b: Any, axes: Any = 2) -> Any:
    pair = (range(-axes, 0), range(axes)) if is_integer(axes) else listed(axes)
    if len(pair) != 2:
        raise invalid("tensordot: axes", "a count, or the axes of each operand", axes)
    return _tensordot(a, b, pair[0], pair[1], "tensordot")


@implements(np.dot)
def _dot(a: Any, b: Any) -> Any:
    a, b = _arrays(a, b)
    return _tensordot(a, b, -1, max(b.ndim - 2, 0), "dot") if a.ndim and b.ndim else a * b


@implements(np.inner)
def _inner(a: Any, b: Any) -> Any:
    a, b = _arrays(a, b)
    return _tensordot(a, b, -1, -1, "inner") if a.ndim and b.ndim else a * b


@implements(np.linalg.multi_dot)
def _multi_dot(arrays: Any) -> Any:
    checker("multi_dot").at_most(2, len(arrays), "arrays", "at least two", len(arrays))
    first, *middle, last = chain = _arrays(*arrays)
    if not {first.ndim, last.ndim} <= {1, 2} or any(x.ndim != 2 for x in middle):
        raise invalid("multi_dot: arrays", "matrices, or a vector at either end", [x.shape for x in chain])
    terms = [Term(first, [0, 1][-first.ndim :]), *(Term(x, [n, n + 1][: x.ndim]) for n, x in enumerate(chain) if n)]
    return contracted(terms, [0] * (first.ndim - 1) + [len(chain)] * (last.ndim - 1), "multi_dot")


@implements(np.vdot)
def _vdot(a: Any, b: Any) -> Any:
    return _tensordot(flattened(array(a)), flattened(array(b)), 0, 0, "vdot")


@implements(np.outer, np.linalg.outer)
def _outer(a: Any, b: Any) -> Any:
    a, b = _arrays(a, b)
    return along(a, 0, 2) * flattened(b)


@implements(np.vecdot, np.linalg.vecdot)
def _vecdot(x1: Any, x2: Any, *, axis: int = -1) -> Any:
    a, b = (moveaxis(array(x), axis, -1) for x in (x1, x2))
    checker("vecdot").equal(a.shape[-1], b.shape[-1], "x2", f"vectors of length {a.shape[-1]}", b.shape)
    return einsum("...i,...i", a, b)


def _matvec(x1: Any, x2: Any) -> Any:
    return _matmul(with_matrices(array(x1), "matvec"), array(x2)[..., :, None])[..., 0]


def _vecmat(x1: Any, x2: Any) -> Any:
    return _matmul(array(x1)[..., None, :], with_matrices(array(x2), "vecmat"))[..., 0, :]


if hasattr(np, "matvec"):  # since NumPy 2.2
    implements(np.matvec)(_matvec)
    implements(np.vecmat)(_vecmat)


@implements(np.kron)
def _kron(a: Any, b: Any) -> Any:
    a, b = _arrays(a, b)
    pairs = [*zip(*((1,) * (max(a.ndim, b.ndim) - x.ndim) + x.shape for x in (a, b)))]
    left = reshaped(a, [size for own, _ in pairs for size in (own, 1)])
    right = reshaped(b, [size for _, own in pairs for size in (1, own)])
    return reshaped(left * right, [m * n for m, n in pairs])


@implements(np.cross)
def _cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None) -> Any:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    a, b = (moveaxis(x, own, -1) for x, own in zip(_arrays(a, b), (axisa, axisb)))

    def minor(i: int, j: int) -> Any:
        return a[..., i] * b[..., j] - a[..., j] * b[..., i]

    if a.shape[-1] == b.shape[-1] == 2:
        return minor(0, 1)
    for argument, x in (("a", a), ("b", b)):
        checker("cross").equal(x.shape[-1], 3, argument, "vectors of length 3, or both of length 2", x.shape)
    return stack([minor(1, 2), minor(2, 0), minor(0, 1)], axisc)


implements(np.linalg.cross)(lambda x1, x2, *, axis=-1: _cross(x1, x2, axis=axis))


@implements(np.trace)
def _trace(a: Any, offset: Any = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return np.sum(diagonal(a, offset, axis1, axis2), -1, dtype)


implements(np.linalg.trace)(lambda x, *, offset=0, dtype=None: _trace(x, offset, -2, -1, dtype))


@implements(np.cov)
def _cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Any:
    parts = [cast(x, F64) for x in (m, y) if x is not None]
    if any(x.ndim > 2 for x in parts):
        raise invalid("cov: operands", "at most two axes", [x.shape for x in parts])
    rows = concatenate([at_least(2, x if rowvar else x.T) for x in parts])
    centred = rows - np.mean(rows, 1, keepdims=True)
    freedom = rows.shape[1] - (int(not bias) if ddof is None else integer_of(ddof, "cov: ddof"))
    return np.squeeze(centred @ centred.T / maximum(freedom, 0))


@implements(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    c = _cov(x, y, rowvar)
    if not c.ndim:
        return c / c
    deviations = np.sqrt(diagonal(c))
    return np.clip(c / deviations[:, None] / deviations, -1, 1)


@implements(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    a, v = _signals(a, v, mode, "convolve")
    return _slid(a, flip(v), mode, 0)


@implements(np.correlate)
def _correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    a, v = _signals(a, v, mode, "correlate")
    return _slid(a, v, mode, minimum(maximum(v.size - a.size, 0), 1))  # NumPy swaps them, and reverses the result


def _signals(a: Any, v: Any, mode: str, name: str) -> list[Any]:
    ask, signals = checker(name), [at_least(1, x) for x in _arrays(a, v)]
    ask.choice("mode", mode, ("full", "same", "valid"))
    for argument, x in zip("av", signals):
        ask.at_most(1, x.size if x.ndim == 1 else 0, argument, "a vector that is not empty", x.shape)
    return signals


def _slid(a: Any, v: Any, mode: str, lean: Dim) -> Any:
    """The correlation. Where mode "same" cuts an odd number from the full one, `lean` is 1 to cut more at the start."""
    overlap = least(a.size, v.size) - 1
    cut = {"full": 0, "same": overlap, "valid": 2 * overlap}[mode]
    first = (cut + lean) // 2 if mode == "same" else cut // 2
    padding = v.size - 1 - first, v.size - 1 - (cut - first)
    if padding == (0, 0):
        return einsum("ij,j", sliding_window_view(a, v.size), v)
    windows = sliding_window_view(movement.pad(a, [padding]), v.size)
    positions = movement.iota(windows.shape, 0) + movement.iota(windows.shape, 1) - padding[0]
    taps = operations.select((positions >= 0) & (positions < a.size), v, 0)  # no infinity may meet the padding
    return einsum("ij,ij->i", windows, taps)

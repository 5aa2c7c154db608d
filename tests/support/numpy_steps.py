"""Steps of a NumPy function, as text. `numpy_functions.Blanks` fills in what stands in braces."""

import re

import numpy as np

from tilewright.ops.numpy import dispatch  # noqa: F401  it has every composite register itself
from tilewright.ops.numpy.registry import COVERED


def _lines(text):
    return text.strip().splitlines()


def _each(names, *forms):
    return [form.replace("NAME", name) for name in names.split() for form in forms]


def name_of(key):
    """Of a key of the registry, after `np.`."""
    if isinstance(key, tuple):
        return f"{key[0].__name__}.{key[1]}"
    module = "numpy" if isinstance(key, np.ufunc) else key.__module__
    return f"{module}.{key.__name__}".removeprefix("numpy.")


# A step whose text has one of these words may round in another way than NumPy does. Others give NumPy's very values.
APPROXIMATE = _each(
    """
    sin cos tan sinh cosh tanh arcsin arccos arctan arctan2 arcsinh arccosh arctanh exp exp2 expm1 log log2 log10 log1p
    logaddexp logaddexp2 cbrt hypot power float_power deg2rad rad2deg radians degrees sinc polyval linspace interp **
    mean nanmean average var nanvar std nanstd prod nanprod cumprod nancumprod cumulative_prod multiply
    norm vector_norm matrix_norm cov corrcoef fft unwrap vander quantile percentile nanquantile nanpercentile
    """,
    "NAME",
)

MEASURING = re.compile(r"nonzero\(|argwhere|where\(\w+\)|unique|compress|extract|\[.*[>=].*\]$")  # by the data

_UFUNCS = sorted((f.__name__, f.nin) for f in COVERED if isinstance(f, np.ufunc) and not f.signature)
_METHODS = sorted(name_of(key) for key in COVERED if isinstance(key, tuple))


def _methods(name):
    return " ".join(method for method in _METHODS if method.endswith(f".{name}"))


POINTWISE = [
    *(f"np.{name}({{x}})" if operands == 1 else f"np.{name}({{x}}, {{y}})" for name, operands in _UFUNCS),
    *_each("+ - * // % ** < <= > >= == != & | ^ << >>", "{x} NAME {y}", "{y} NAME {x}"),
    *_each("round around fix real imag isposinf isneginf sinc", "np.NAME({x})"),
    *_each("isclose allclose", "np.NAME({x}, {y}, 0, 0.3, equal_nan={flag})"),
    *_lines("""
{real} / {y}
{y} / {real}
-{x}
~{x}
abs({x})
2 ** {x}
{x} ** {small}
np.where({x} > {number}, {x}, {y})
np.where({x}, {y}, {number})
np.select([{x} > 1, {x} < {y}], [{x}, {alike}], {small})
np.clip({x}, {y}, 3)
{x}.clip(None, {y})
np.nan_to_num({x}, posinf=9, neginf=-9)
np.array_equal({x}, {alike})
np.isrealobj({x}) + {x}
np.iscomplexobj({x}) + {x}
np.polyval([1, {small}, 2], {x})
np.vander({vector}, {small})
np.unwrap({real}, axis={axis}, period=2.0)
{x}[:, None] - {alike}.astype({x}.dtype)
{x}[..., None] * {vector}
np.subtract.outer({vector}, {x})
np.add({x}, {y}, out=np.ones_like({x}), where={alike} > 0)
{x}.astype({dtype})
np.astype({x}, {dtype})
"""),
]

REDUCTIONS = [
    *_each("sum mean var std max min prod any all", "np.NAME({x}, {axes})", "{x}.NAME({axes}, keepdims={flag})"),
    *_each("argmax argmin", "np.NAME({x}, {axis_or_none})", "{x}.NAME({axis}, keepdims={flag})"),
    *_each("amax amin ptp count_nonzero nansum nanprod nanmax nanmin nanmean nanvar nanstd", "np.NAME({x}, {axes})"),
    *_each(f"nanargmax nanargmin {_methods('reduce')}", "np.NAME({x}, {axis})"),
    *_each("var std", "np.NAME({x}, {axis}, ddof=1)"),
    *_lines("""
{x} - {x}.max({axes}, keepdims=True)
{x}.sum({axis}, dtype=np.float64)
{x}.max({axes}, initial={small}, where={alike} > 0)
np.average({x}, {axis}, weights=({alike} > 0) + 1)
np.linalg.norm({x}, axis={axis_or_none}, keepdims={flag})
np.linalg.vector_norm({x}, axis={axes}, ord={small})
np.linalg.matrix_norm({x})
"""),
]

ORDER = [
    *_each("sort median nanmedian cumsum cumprod nancumsum nancumprod", "np.NAME({x}, {axis_or_none})"),
    *_each(_methods("accumulate"), "np.NAME({x}, {axis})"),
    *_each("cumulative_sum cumulative_prod", "np.NAME({x}, axis={axis}, include_initial={flag})"),
    *_each("quantile percentile nanquantile nanpercentile", "np.NAME({finite} * np.float32(1), 0.25, {axis})"),
    *_each("nonzero flatnonzero argwhere where", "np.NAME({x})"),
    *_lines("""
np.argsort({x}, {axis_or_none}, kind="stable")
np.lexsort(({x}, {alike} > 0), {axis})
np.take(np.partition({x}, {position}, {axis}), {position}, {axis})
np.take(np.take_along_axis({x}, np.argpartition({x}, {position}, {axis}), {axis}), {position}, {axis})
tw.top_k({x}, {small}, {axis}, largest={flag})
{x}.cumsum({axis})
np.searchsorted(np.sort({vector}), {x}, side={side})
np.digitize({x}, [-1, 0, 0, 2], {flag})
np.interp({x}, [-2, 0, 1], [3, -1, 2])
np.isin({x}, {vector}, invert={flag})
np.histogram({x}, 4, (-2, 2))
np.histogram_bin_edges({x}, 4, (-2, 2))
np.unique({x})
np.unique({x}, return_index=True, return_inverse=True, return_counts=True)
np.compress({mask}, {x}, {axis})
np.extract({alike} > 0, {x})
"""),
]

INDEXING = [
    *_each(_methods("at"), "new = {x}.copy(); np.NAME(new, np.s_[{before}{indices}], {x}[{before}{indices}])"),
    *_lines("""
{x}[{slices}]
{x}[{before}{indices}]
{x}[{before}{constant_indices}]
{x}[np.arange({x}.shape[0], like={x}), ..., np.argmax({alike}, -1).reshape({x}.shape[0], -1)[:, 0]]
{x}[np.ix_(np.argsort({x}[:, 0], kind="stable"), [0, -1])]
{x}[{x} > {number}]
{x}[{before}{mask}]
np.take({x}, {indices}, {axis})
np.take_along_axis({x}, np.argsort({alike}, {axis}, kind="stable"), {axis})
np.unravel_index(np.argmax({x}), {x}.shape)
np.ravel_multi_index((({x} > 0) + 1, {alike} > 1), (3, 2))
np.choose({x} > 0, [{alike}, {small}])
np.bincount(({vector} > 0) + 2 * ({vector} > 1), minlength=4)
new = {x}.copy(); new[{slices}] = {small}
new = {x}.copy(); new[1:] = new[:-1]
new = {x}.copy(); view = new[{slices}]; new *= {small}; new = view + view
new = {x}.copy(); old = new + new; new[{slices}] = 1; new += old
new = {x}.copy(); new[{slices}] += {alike}[{slices}]
new = {x}.copy(); new[{before}{indices}] = {small}
new = {x}.copy(); new[{before}{indices}] = {x}[{before}{indices}][::-1]
new = {x}.copy(); new[{before}{indices}] += {small}
new = {x}.copy(); new[{alike} > {number}] = {small}
new = {x}.copy(); new[{before}{mask}] = ({x} + {x})[{before}{mask}]
new = {x}.copy(); np.put(new, {constant_indices}, {small})
new = {x}.copy(); np.put_along_axis(new, np.argmax({alike}, {axis}, keepdims=True), {small}, {axis})
new = {x}.copy(); np.putmask(new, {alike} > 0, {small})
new = {x}.copy(); np.copyto(new, {y}, where={alike} > 0)
new = {x}.copy(); np.fill_diagonal(new, {small})
"""),
]

SHAPES = [
    *_each("concatenate stack", "np.NAME([{x}, {alike}, {x}], {axis})"),
    *_each("vstack hstack dstack column_stack", "np.NAME([{x}, {alike}])"),
    *_each("split array_split", "np.NAME({x}, [1, {small} + 1], {axis})", "np.NAME({x}.repeat(2, {axis}), 2, {axis})"),
    *_each("vsplit hsplit dsplit", "np.NAME({x}, [{small}])"),
    *_each("ravel transpose matrix_transpose linalg.matrix_transpose flipud fliplr linalg.diagonal", "np.NAME({x})"),
    *_each("atleast_1d atleast_2d atleast_3d copy zeros_like ones_like", "np.NAME({x})"),
    *_each("rot90 diagonal tril triu diag diagflat diff full_like", "np.NAME({x}, {small})"),
    *_each("asarray asanyarray array", "np.NAME({x}, {dtype}, like={x})"),
    *_each("zeros ones", "np.NAME((2, {small}), {dtype}, like={x})"),
    *_each("eye identity arange", "np.NAME({x}.shape[{axis}], like={x})"),
    *_lines("""
np.concatenate([{x}, {y}], None)
np.block([[{x}, {alike}], [{alike}, {x}]])
np.insert({x}, {small}, 1, {axis_or_none})
np.delete({x}, {small}, {axis_or_none})
np.gradient({x}, 0.5, axis={axis})
np.ediff1d({x})
np.trapezoid({x}, dx=2, axis={axis})
np.tri(3, {length}, like={x})
np.append({x}, {alike}, {axis_or_none})
np.unstack(np.stack([{x}, {alike}], {axis}), axis={axis})
np.pad({x}, {widths}, {mode})
np.pad({x}, {small}, constant_values=1)
np.repeat({x}, {small}, {axis_or_none})
np.tile({x}, ({small}, 2))
np.roll({x}, {length} - 3, {axis_or_none})
np.flip({x}, {axes})
np.swapaxes({x}, {axis}, -1)
np.moveaxis({x}, {axis}, 0)
np.expand_dims({x}, {axis})
np.squeeze({x}.sum({axis}, keepdims=True), {axis})
np.broadcast_to({x}, ({small}, *{x}.shape))
np.broadcast_arrays({x}, {y})
np.meshgrid({vector}, {x})
np.lib.stride_tricks.sliding_window_view({x}, {small}, {axis})
np.reshape({x}, (1, -1), {order})
np.full(np.shape({x}), np.ndim({x}), np.result_type({x}, {y}), like={x})
np.size({x}) + np.float32(0) * {x}
np.linspace({x}, {y}, {length})
new = np.empty_like({x}); new[...] = {alike} > 0
new = np.empty(3, like={x}); new[...] = {x}.sum()
{x}.T
{x}.reshape(-1)
"""),
]

PRODUCTS = [
    *_each("matmul linalg.matmul dot", "np.NAME({x}, {alike}.T)"),
    *_each("inner vdot vecdot linalg.vecdot kron", "np.NAME({x}, {alike})"),
    *_each("tensordot linalg.tensordot", "np.NAME({x}, {alike}, axes=([{axis}], [{axis}]))"),
    *_each("outer linalg.outer", "np.NAME({x}, {vector})"),
    *_each("cross linalg.cross", "np.NAME({x}[..., None].repeat(3, -1), np.stack([{x}, {alike}, {x} * {x}], -1))"),
    *_each("convolve correlate", "np.NAME({x}, [1, 2, -1], 'full')"),
    *_each("trace linalg.trace", "np.NAME({x}, offset={small})"),
    *_lines("""
{x} @ {alike}.mT.astype({x}.dtype)
np.linalg.multi_dot([{x}, {alike}.T, {x}])
np.cov({x})
np.linalg.matrix_power(({x}.mT @ {x} > 1) + 0, {small})
np.corrcoef({x}, rowvar={flag})
{real} @ {alike}.reshape(-1, {x}.shape[-1]).sum(0, dtype={x}.dtype)
np.matvec({x}, {alike}.sum(-2, {x}.dtype))
np.vecmat({alike}.sum(-1, {x}.dtype), {x})
np.einsum("...i,...i->...", {x}, {alike})
np.einsum("ij,kj->ki", {x}, {alike})
np.einsum("...i,j->j...", {x}, {vector})
"""),
]

FOURIER = [
    *_each("rfft fft ifft", "abs(np.fft.NAME({finite}, axis={axis}))", "np.fft.NAME({finite}, {length}, {axis}).imag"),
    *_each("fftshift ifftshift", "np.fft.NAME({x}, {axis_or_none})"),
    *_each("fft2 ifft2 rfft2 fftn ifftn rfftn", "np.fft.NAME({finite}[None]).real"),
    *_each("irfft2 irfftn", "np.fft.NAME(np.pad({finite}, 1), (4, 4), (0, 1))"),
    "np.fft.irfft(np.pad({finite}, 1), 4)",
    "np.angle(np.fft.rfft({finite}, 2) + 1j)",
    "np.fft.rfft({finite}, axis={axis}).real",
    "np.fft.irfft(np.fft.rfft({finite}, {length}) * 2, {length})",
]

CONTROL = _lines("""
tw.cond(np.any({y} > {number}), lambda t: {turn}, lambda t: t, {x})
tw.cond(np.sum({x} > 0) % 2 == 0, lambda t, u: (u, {turn}), lambda t, u: (u + u, t), {x}, {vector})
tw.while_loop(lambda s: s[0] > 0, lambda s: (s[0] - 1, (lambda t: {turn})(s[1])), (np.sum({vector} > 0) % 4, {x}))
""")

# Of `t`, which has the shape of `x`, in a branch or a loop's body.
TURNS = _lines("""
t + {alike}
np.maximum(t, {alike})
np.flip(t, {axis})
np.sort(t, {axis})
np.cumsum(t, {axis})
np.where(t > 1, {alike}, t)
t + t.sum({axis}, keepdims=True)
t + t[t > 0].sum()
tw.cond(np.any(t > 2), lambda: t, lambda: t + t)
""")

FAMILIES = [POINTWISE, POINTWISE, REDUCTIONS, ORDER, INDEXING, INDEXING, SHAPES, SHAPES, PRODUCTS, FOURIER, CONTROL]

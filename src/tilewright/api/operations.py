"""Matrix products, convolutions, pooling, pointwise operations, softmax, reorder and gather."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, Unpack

import numpy as np

from tilewright.api import transfer
from tilewright.api.keywords import Keywords
from tilewright.api.submit import submit
from tilewright.compiler.tracing.active import active
from tilewright.core.arrays import as_numpy, element_type, is_on_host
from tilewright.core.clamps import unclamped
from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Shape, Symbolic, is_static, symbols
from tilewright.core.dtypes import as_dtype
from tilewright.core.errors import invalid, invalid_kind
from tilewright.core.memory import is_number
from tilewright.core.quantized import Quantized
from tilewright.core.tensors import is_torch
from tilewright.core.tree import leaves, refill
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.post import PostDepthwise
from tilewright.primitives.conv.conv import Conv, Deconv
from tilewright.primitives.elementwise.eltwise import Binary, Eltwise, Prelu, Select
from tilewright.primitives.elementwise.reorder import Reorder
from tilewright.primitives.matmul.dispatch import matrix_product
from tilewright.primitives.matmul.matmul import InnerProduct
from tilewright.primitives.movement.gather import Gather
from tilewright.primitives.reductions.softmax import LogSoftmax, Softmax
from tilewright.primitives.windows.pool import Pool

Spatial: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Literal["same", "same_lower"] | Sequence[int | Sequence[int]]


def matmul(src: Any, weights: Any, bias: Any = None, *, group_ends: Any = None, **keywords: Unpack[Keywords]) -> Any:
    """Multiplies matrices: `src @ weights + bias`, with NumPy's rules for batches and vectors.

    Args:
        src, weights: (..., M, K) and (..., K, N). One of the two may be a SciPy CSR or COO matrix.
        bias: broadcasts to the result, or with `group_ends` to (G, N).
        group_ends: integers that say where each of G groups ends. With `weights` of shape (G, K, N) they cut M, and
            each group of rows has its own matrix. With (K, N) they cut K, and the result is (G, M, N).
        keywords: the shared ones, in `help(tw)`.
    Returns: (..., M, N).
    """
    return submit(matrix_product(src, weights, bias, group_ends), keywords)


def inner_product(src: Any, weights: Any, bias: Any = None, **keywords: Unpack[Keywords]) -> Any:
    """Computes a fully connected layer: `src @ weights.T + bias`, with all axes but the first flattened.

    Args:
        src, weights, bias: (N, IC, *spatial), (OC, IC, *spatial) and (OC,), with up to three spatial axes.
        keywords: the shared ones, in `help(tw)`.
    Returns: (N, OC).
    """
    return submit(InnerProduct(src=src, weights=weights, bias=bias), keywords)


def conv(
    src: Any,
    weights: Any,
    bias: Any = None,
    *,
    stride: Spatial = 1,
    padding: Padding = 0,
    dilation: Spatial = 1,
    groups: int = 1,
    algorithm: str = "auto",
    **keywords: Unpack[Keywords],
) -> Any:
    """Computes a convolution over one to three spatial axes, as PyTorch defines it: the filter is not flipped.

    Args:
        src, weights, bias: (N, IC, *spatial), (OC, IC / groups, *taps) and (OC,).
        stride, dilation: one integer, or one for each spatial axis. A dilation of 1 is dense.
        padding: one integer, or an integer or a pair (before, after) for each axis. "same" and "same_lower" give
            `ceil(size / stride)` results; if that needs an odd amount, the extra zero goes after or before the data.
        groups: divides IC and OC. Each group of output channels reads its own group of input channels.
        algorithm: "direct", "winograd" to use that method wherever it applies, or "auto" where it should be faster.
        keywords: the shared ones, in `help(tw)`.
    Returns: (N, OC, *sizes), each size being `(size + before + after - (taps - 1) * dilation - 1) // stride + 1`.
    """
    window: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation}
    op = Conv(src=src, weights=weights, bias=bias, groups=groups, algorithm=algorithm, **window)
    if isinstance(post := keywords.get("post"), list | tuple):
        for place, step in enumerate(post):
            if isinstance(step, PostDepthwise):
                modes: Any = {name: keywords.get(name) for name in ("fpmath", "accumulation")}
                between = submit(op, modes | {"post": post[:place], "dtype": step.dtype})
                rest: Any = keywords | {"post": post[place + 1 :]}
                return conv(between, step.weights, step.bias, **step.settings(between.shape, place), **rest)
    return submit(op, keywords)


def deconv(
    src: Any,
    weights: Any,
    bias: Any = None,
    *,
    stride: Spatial = 1,
    padding: Padding = 0,
    output_padding: Spatial = 0,
    dilation: Spatial = 1,
    groups: int = 1,
    **keywords: Unpack[Keywords],
) -> Any:
    """Computes a transposed convolution, which is the gradient of `tw.conv` with respect to its source.

    Args:
        src, weights, bias: (N, IC, *spatial), (IC, OC / groups, *taps) and (OC,).
        stride, padding, dilation, groups: as in `tw.conv`. Here padding is cut from the result.
        output_padding: lengthens the result at its end: one integer, or one for each spatial axis.
        keywords: the shared ones, in `help(tw)`.
    Returns: (N, OC, *sizes), each being `(size - 1) * stride + (taps - 1) * dilation + 1 + output_padding - padding`,
        where the padding at both ends counts.
    """
    window: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation}
    op = Deconv(src=src, weights=weights, bias=bias, groups=groups, output_padding=output_padding, **window)
    return submit(op, keywords)


def pool(
    src: Any,
    algorithm: str,
    kernel: Dim | Sequence[Dim],
    *,
    stride: Spatial | None = None,
    padding: Padding = 0,
    dilation: Spatial = 1,
    ceil_mode: bool = False,
    return_stats: bool = False,
    **keywords: Unpack[Keywords],
) -> Any:
    """Takes the maximum or the mean of each window, in each channel.

    Args:
        src: (N, C, *spatial), with one to three spatial axes.
        algorithm: "max", "avg_include_padding" or "avg_exclude_padding".
        kernel: the window's size: one integer, or one for each spatial axis.
        stride, padding, dilation: as in `tw.conv`, except that `stride` defaults to `kernel`.
        ceil_mode: whether the result's sizes round up, as in PyTorch.
        keywords: the shared ones, in `help(tw)`.
    Returns: (N, C, *sizes), with `tw.conv`'s sizes. With `return_stats`, "max" gives `(dst, winners)`: the row-major
        number of the tap that won each window, which `tw.backward.pool` takes as `stats`.
    """
    is_max = isinstance(algorithm, str) and algorithm == "max"
    if Checker("pool", []).flag("return_stats", return_stats) and not is_max:
        raise invalid("pool: return_stats", 'False, since only "max" saves anything', return_stats)
    given = (value for name, value in keywords.items() if name not in ("fpmath", "accumulation", "rounding", "seed"))
    is_plain = all(value is None or (isinstance(value, list | tuple) and not value) for value in given)
    # Under one positive scale the greatest stored value is the greatest value, so a Quantized can stay one.
    keeps_scale = isinstance(src, Quantized) and is_max and is_plain and _is_uniform_over_pixels(src)
    is_negative = _is_negative(src.scale) if keeps_scale else False
    keeps_scale = keeps_scale and not is_negative
    op = Pool(
        src=src.values if keeps_scale and is_negative is not None else src,
        algorithm=algorithm,
        kernel=kernel,
        stride=stride,
        padding=padding,
        dilation=dilation,
        ceil_mode=ceil_mode,
        has_winners=return_stats or active.get() is not None,  # in a program they cost nothing unless they are read
        keeps_values=is_negative is None,
    )
    result = submit(op, keywords)
    result, *stats = result if type(result) is tuple else (result,)
    if keeps_scale:
        result = Quantized(result, src.scale, src.zero_point, group=src.group)
    return (result, *stats) if return_stats else result


def eltwise(
    src: Any, algorithm: str, alpha: float | None = None, beta: float | None = None, **keywords: Unpack[Keywords]
) -> Any:
    """Applies a function to each element of `src`.

    Args:
        algorithm: one of oneDNN's: abs, clip, clip_v2, elu, exp, gelu_erf, gelu_tanh, hardsigmoid, hardswish, linear,
            log, logistic, mish, pow, relu, round, soft_relu, sqrt, square, swish, tanh.
            Or one of C's: exp2, expm1, log2, log10, log1p, erf, floor, ceil, trunc, sin, cos, tan, asin, acos, atan,
            sinh, cosh, asinh, acosh, atanh. Or one of these others: isnan, sign.
        alpha, beta: its parameters, as oneDNN defines them, such as "relu"'s slope below 0 and "clip"'s bounds.
            They default to the function's usual values.
        keywords: the shared ones, in `help(tw)`.
    Returns: an array of `src`'s shape.
    """
    return submit(Eltwise(src, algorithm, alpha, beta), keywords)


def relu(src: Any, **keywords: Unpack[Keywords]) -> Any:
    """Returns `max(src, 0)` for each element. For `keywords`, see `help(tw)`."""
    return submit(Eltwise(src, "relu"), keywords)


def gelu(src: Any, **keywords: Unpack[Keywords]) -> Any:
    """Returns the exact GELU of each element, `src * (1 + erf(src / sqrt(2))) / 2`. For `keywords`, see `help(tw)`."""
    return submit(Eltwise(src, "gelu_erf"), keywords)


def silu(src: Any, **keywords: Unpack[Keywords]) -> Any:
    """Returns `src * sigmoid(src)` for each element. For `keywords`, see `help(tw)`."""
    return submit(Eltwise(src, "swish"), keywords)


def sigmoid(src: Any, **keywords: Unpack[Keywords]) -> Any:
    """Returns `1 / (1 + exp(-src))` for each element. For `keywords`, see `help(tw)`."""
    return submit(Eltwise(src, "logistic"), keywords)


def tanh(src: Any, **keywords: Unpack[Keywords]) -> Any:
    """Returns the hyperbolic tangent of each element of `src`. For `keywords`, see `help(tw)`."""
    return submit(Eltwise(src, "tanh"), keywords)


def binary(a: Any, b: Any, algorithm: str, **keywords: Unpack[Keywords]) -> Any:
    """Applies a function to each pair of elements of `a` and `b`, which broadcast as in NumPy.

    Args:
        algorithm: add, sub, mul, div, max, min, pow; NumPy's floor_div and mod, or C's trunc_div and fmod; a comparison
            that gives 1 or 0: ge, gt, le, lt, eq, ne; or for integers and booleans: and, or, xor, shl, shr.
        keywords: the shared ones, in `help(tw)`. `dtype="bool"` makes a comparison boolean.
    Returns: an array of the broadcast shape.
    """
    return submit(Binary(a, b, algorithm), keywords)


def select(condition: Any, a: Any, b: Any, **keywords: Unpack[Keywords]) -> Any:
    """Returns `a` where `condition` is not zero, else `b`. All three broadcast. For `keywords`, see `help(tw)`."""
    return submit(Select(condition, a, b), keywords)


def prelu(src: Any, weights: Any, **keywords: Unpack[Keywords]) -> Any:
    """Returns `src` where it is positive, else `src * weights`. The two broadcast. For `keywords`, see `help(tw)`."""
    return submit(Prelu(src, weights), keywords)


def softmax(
    src: Any, axis: int = -1, *, inf_as_zero: bool = False, return_stats: bool = False, **keywords: Unpack[Keywords]
) -> Any:
    """Computes `exp(src) / sum(exp(src))` along `axis`.

    Args:
        inf_as_zero: whether a row that is all -inf gives zeros, in place of NaN.
        keywords: the shared ones, in `help(tw)`.
    Returns: an array of `src`'s shape. With `return_stats`, `(dst, log_sum_exp)`; the second keeps `axis` with size 1.
    """
    has_stats = return_stats is not False and Checker("softmax", []).flag("return_stats", return_stats)
    return submit(Softmax(src, axis, inf_as_zero, has_stats=has_stats), keywords)


def log_softmax(src: Any, axis: int = -1, **keywords: Unpack[Keywords]) -> Any:
    """Returns `src - log(sum(exp(src)))`, with the sum along `axis`. For `keywords`, see `help(tw)`."""
    return submit(LogSoftmax(src, axis, log=True), keywords)


def reorder(src: Any, desc: Any = None, *, engine: str | None = None, **keywords: Unpack[Keywords]) -> Any:
    """Copies `src` into another layout or type, or to another device.

    Args:
        desc: a `tw.Desc` with `src`'s shape, and the layout and type to give. For a `Quantized` source it may be a
            `Quantized` of Descs, and each part then goes to its own.
        engine: the device: "cpu", or a GPU such as "cuda:0". The default is that of `out`, or else of `src`.
        keywords: the shared ones, in `help(tw)`.
    Returns: an array, or a `tw.Memory` for a blocked layout or a 4-bit type. Integers round to nearest and saturate.
    """
    if (moved := transfer.moved(src, engine, keywords.get("out"))) is not None:
        if desc is None and not keywords:
            return moved
        src = moved
    if isinstance(desc, Quantized) and isinstance(src, Quantized) and leaves(src).keys() == leaves(desc).keys():
        if keywords or src.group != desc.group:
            raise invalid("reorder: desc", "src's groups and no other keyword, for a Quantized", desc)
        pairs = zip(leaves(src).values(), leaves(desc).values())
        return refill(src, [part if is_number(part) else reorder(part, target) for part, target in pairs])
    if not isinstance(desc, Desc | None):
        raise invalid_kind("reorder: desc", "a Desc, or a Quantized with the same parts as src", desc)
    if desc is not None:
        if keywords.get("dtype") is not None and as_dtype(keywords["dtype"], "reorder: dtype") is not desc.dtype:
            raise invalid("reorder: dtype", f"desc's type, {desc.dtype}", keywords["dtype"])
        desc = _sized_like(desc, tuple(getattr(src, "shape", desc.shape)))
        keywords = {**keywords, "dtype": desc.dtype.logical}
    return submit(Reorder(src, desc), keywords)


def gather(src: Any, indices: Any, axis: int = 0, **keywords: Unpack[Keywords]) -> Any:
    """Takes slices of `src` along `axis`, as `np.take` does: `dst[a, i, b] = src[a, indices[i], b]`.

    Args:
        indices: integers of any shape. A negative one counts from the end, and one out of range is an error.
        keywords: the shared ones, in `help(tw)`.
    Returns: an array with the axes of `indices` in place of `axis`.
    """
    return submit(Gather(src, indices, axis), keywords)


def _is_uniform_over_pixels(src: Quantized) -> bool:
    """Whether all the pixels of a channel share a scale and a zero point."""
    return all(size == 1 for part in (src.scale, src.zero_point) for size in getattr(part, "shape", ())[2:])


def _is_negative(scale: Any) -> bool | None:
    """Whether any element is negative; None if only a kernel can read it."""
    if isinstance(scale, int | float):
        return scale < 0
    if not isinstance(scale, np.ndarray | np.generic) and not (is_torch(scale) and is_on_host(scale)):
        return None
    scale = as_numpy(scale, "pool: src.scale")
    element_type(scale.dtype, "pool: src.scale")
    return bool(np.signbit(scale).any())


def _sized_like(desc: Desc, shape: Shape) -> Desc:
    """`desc` with `shape`'s sizes for its run-time dimensions. It raises if the two shapes cannot agree."""
    if desc.shape != shape and len(shape) == desc.ndim and is_static(*shape):
        axes = zip(desc.shape, shape)
        sizes = {dim.symbol: int(size) for dim, size in axes if isinstance(dim, Symbolic) and dim.symbol}
        if symbols([*desc.shape, *desc.strides]) <= sizes.keys():
            desc = Desc(desc.at(sizes).shape, desc.dtype, "any") if desc.is_any else desc.at(sizes)
    others = [(a, b) for a, b in zip(desc.shape, shape) if a not in (b, unclamped(b))]
    if len(shape) != desc.ndim or any(is_static(b) or not is_static(a) for a, b in others):
        raise invalid("reorder: desc", f"src's shape, {shape}", desc.shape)
    return desc

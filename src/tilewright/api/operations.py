"""The operations."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, Unpack

import numpy as np

from tilewright.api import transfer
from tilewright.api.keywords import Keywords
from tilewright.api.submit import submit
from tilewright.compiler.tracing.trace import active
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
    """`src @ weights + bias`, by NumPy's rules. Either operand may be a SciPy CSR or COO array.

    `group_ends` cuts the rows of `src` into groups, each with its own matrix of 3-D `weights`. With 2-D `weights` it
    cuts the summed axis, and the result has a matrix for each group.
    """
    return submit(matrix_product(src, weights, bias, group_ends), keywords)


def inner_product(src: Any, weights: Any, bias: Any = None, **keywords: Unpack[Keywords]) -> Any:
    """`src` is (N, IC, *spatial), and `weights` (OC, IC, *spatial)."""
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
    """`src` is (N, IC, *spatial), and `weights` (OC, IC / groups, *taps), with one to three spatial axes."""
    window: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation}
    record = Conv(src=src, weights=weights, bias=bias, groups=groups, algorithm=algorithm, **window)
    if isinstance(post := keywords.get("post"), list | tuple):
        for place, step in enumerate(post):
            if isinstance(step, PostDepthwise):
                modes: Any = {name: keywords.get(name) for name in ("fpmath", "accumulation")}
                between = submit(record, modes | {"post": post[:place], "dtype": step.dtype})
                rest: Any = keywords | {"post": post[place + 1 :]}
                return conv(between, step.weights, step.bias, **step.settings(between.shape, place), **rest)
    return submit(record, keywords)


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
    """The transposed convolution. `src` is (N, IC, *spatial), and `weights` (IC, OC / groups, *taps)."""
    window: dict[str, Any] = {
        "stride": stride,
        "padding": padding,
        "output_padding": output_padding,
        "dilation": dilation,
    }
    return submit(Deconv(src=src, weights=weights, bias=bias, groups=groups, **window), keywords)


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
    """`algorithm` is "max", "avg_include_padding" or "avg_exclude_padding". `stride` defaults to `kernel`.

    With `return_stats`, max pooling also returns which tap won each window, for the `stats` of `tw.backward.pool`.
    """
    is_max = isinstance(algorithm, str) and algorithm == "max"
    if Checker("pool", []).flag("return_stats", return_stats) and not is_max:
        raise invalid("pool: return_stats", 'False, since only "max" saves anything', return_stats)
    given = (value for name, value in keywords.items() if name not in ("fpmath", "accumulation", "rounding", "seed"))
    is_plain = all(value is None or (isinstance(value, list | tuple) and not value) for value in given)
    keeps_scale = isinstance(src, Quantized) and is_max and is_plain and _is_even(src)
    is_negative = _is_negative(src.scale) if keeps_scale else False
    keeps_scale = keeps_scale and not is_negative
    record = Pool(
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
    result = submit(record, keywords)
    result, *stats = result if type(result) is tuple else (result,)
    if keeps_scale:
        result = Quantized(result, src.scale, src.zero_point, group=src.group)
    return (result, *stats) if return_stats else result


def eltwise(
    src: Any, algorithm: str, alpha: float | None = None, beta: float | None = None, **keywords: Unpack[Keywords]
) -> Any:
    """`algorithm` is oneDNN's name without its prefix. `alpha` and `beta` default to the function's usual values."""
    return submit(Eltwise(src, algorithm, alpha, beta), keywords)


def relu(src: Any, **keywords: Unpack[Keywords]) -> Any:
    return submit(Eltwise(src, "relu"), keywords)


def gelu(src: Any, **keywords: Unpack[Keywords]) -> Any:
    """The exact form, with erf."""
    return submit(Eltwise(src, "gelu_erf"), keywords)


def silu(src: Any, **keywords: Unpack[Keywords]) -> Any:
    return submit(Eltwise(src, "swish"), keywords)


def sigmoid(src: Any, **keywords: Unpack[Keywords]) -> Any:
    return submit(Eltwise(src, "logistic"), keywords)


def tanh(src: Any, **keywords: Unpack[Keywords]) -> Any:
    return submit(Eltwise(src, "tanh"), keywords)


def binary(a: Any, b: Any, algorithm: str, **keywords: Unpack[Keywords]) -> Any:
    """`algorithm` is "add", "sub", "mul", "div", "max", "min", or a comparison such as "ge", which gives 1 or 0."""
    return submit(Binary(a, b, algorithm), keywords)


def select(condition: Any, a: Any, b: Any, **keywords: Unpack[Keywords]) -> Any:
    """`a` where `condition` is not zero, and `b` elsewhere."""
    return submit(Select(condition, a, b), keywords)


def prelu(src: Any, weights: Any, **keywords: Unpack[Keywords]) -> Any:
    """`src` where it is positive, and `src * weights` elsewhere."""
    return submit(Prelu(src, weights), keywords)


def softmax(
    src: Any, axis: int = -1, *, inf_as_zero: bool = False, return_stats: bool = False, **keywords: Unpack[Keywords]
) -> Any:
    """With `inf_as_zero`, a row that is all -inf gives zeros, and not NaN.

    `return_stats` gives `(dst, stats)`, where `dst` is `exp(src - stats)`, and `stats` keeps `axis` with size 1.
    """
    has_stats = return_stats is not False and Checker("softmax", []).flag("return_stats", return_stats)
    return submit(Softmax(src, axis, inf_as_zero, has_stats=has_stats), keywords)


def log_softmax(src: Any, axis: int = -1, **keywords: Unpack[Keywords]) -> Any:
    return submit(LogSoftmax(src, axis, log=True), keywords)


def reorder(src: Any, desc: Any = None, *, engine: str | None = None, **keywords: Unpack[Keywords]) -> Any:
    """The same values in `desc`'s layout and type, on `engine`. For a Quantized of Descs, each part goes to its own."""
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
    """`np.take`. A negative index counts from the end, and one out of range is an error."""
    return submit(Gather(src, indices, axis), keywords)


def _is_even(src: Quantized) -> bool:
    """Whether all the pixels of a channel share a scale and a zero point."""
    return all(size == 1 for part in (src.scale, src.zero_point) for size in getattr(part, "shape", ())[2:])


def _is_negative(scale: Any) -> bool | None:
    """Whether any of it is; None if only a kernel can read it."""
    if isinstance(scale, int | float):
        return scale < 0
    if not isinstance(scale, np.ndarray | np.generic) and not (is_torch(scale) and is_on_host(scale)):
        return None
    scale = as_numpy(scale, "pool: src.scale")
    element_type(scale.dtype, "pool: src.scale")
    return bool(np.signbit(scale).any())


def _sized_like(desc: Desc, shape: Shape) -> Desc:
    """With `shape`'s sizes for its run-time dimensions."""
    if desc.shape != shape and len(shape) == desc.ndim and is_static(*shape):
        axes = zip(desc.shape, shape)
        sizes = {dim.symbol: int(size) for dim, size in axes if isinstance(dim, Symbolic) and dim.symbol}
        if symbols([*desc.shape, *desc.strides]) <= sizes.keys():
            desc = Desc(desc.at(sizes).shape, desc.dtype, "any") if desc.is_any else desc.at(sizes)
    others = [(a, b) for a, b in zip(desc.shape, shape) if a not in (b, unclamped(b))]
    if len(shape) != desc.ndim or any(is_static(b) or not is_static(a) for a, b in others):
        raise invalid("reorder: desc", f"src's shape, {shape}", desc.shape)
    return desc

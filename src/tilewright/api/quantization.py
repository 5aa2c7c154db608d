"""Making a Quantized, and reading one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.api.submit import submit
from tilewright.core.arrays import read_only
from tilewright.core.dtypes import BOOL, E8M0, F4_E2M1, PUBLIC, DType, as_dtype
from tilewright.core.quantized import Quantized
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.elementwise.calibration import Scale, ZeroPoint
from tilewright.primitives.elementwise.quantize import Dequantize, Quantize

_VALUE_TYPES = [dtype for dtype in PUBLIC if dtype not in (BOOL, E8M0)]
_FITTED_TYPES = [dtype for dtype in _VALUE_TYPES if dtype.bits <= 8]
_SCALE_TYPES = [dtype for dtype in PUBLIC if dtype.is_float and dtype is not F4_E2M1]


def quantize(
    src: Any,
    dtype: object,
    *,
    scale: Any = None,
    zero_point: Any = None,
    group: Sequence[int] | None = None,
    symmetric: bool = True,
    scale_dtype: object = "f32",
    rounding: str | None = None,
    seed: Any = None,
) -> Quantized:
    """Converts to a low-precision type: `src / scale + zero_point`, rounded and saturated.

    Args:
        dtype: the type of the values, such as "s8", "u4" or "f8_e4m3". It has at most 8 bits unless `scale` is given.
        scale, zero_point: as in `tw.Quantized`. Without `scale`, both are computed from the data.
        group: the shape that shares one scale, with -1 for a whole axis. By default the whole array shares one.
        symmetric: whether a computed scale fits the greatest magnitude. False, for integers, fits the range instead.
        scale_dtype: the type of computed scales. "e8m0" gives the MX formats.
        rounding, seed: "stochastic" and an integer, in place of rounding to nearest even.
    Returns: a `tw.Quantized`.
    """
    ask = Checker("quantize", [])
    target = _read_type(ask, "dtype", dtype, _FITTED_TYPES if scale is None else _VALUE_TYPES)
    scale_type, symmetric = _read_type(ask, "scale_dtype", scale_dtype, _SCALE_TYPES), ask.flag("symmetric", symmetric)
    if scale is None:
        if zero_point is not None:
            raise ask.error("scale", "a number or an array, beside zero_point", scale)
        if not symmetric and (target.is_float or scale_type is E8M0):
            raise ask.error("symmetric", "True, for floats and for MX", symmetric)
        scale = submit(Scale(src=src, group=group, target=target, symmetric=symmetric), {"dtype": scale_type})
        if not symmetric:
            zero_point = submit(ZeroPoint(src=src, group=group, scale=scale), {"dtype": target})
        elif target.kind == "unsigned":  # in the values' type, so that a sum of products knows how small it is
            zero_point = read_only(np.array(1 << target.bits - 1, target.numpy))
    values = submit(Quantize(src, scale, zero_point, group), {"dtype": target, "rounding": rounding, "seed": seed})
    return Quantized(values, scale, zero_point, group=None if group is None else tuple(group))


def dequantize(q: Quantized, dtype: object = "f32") -> Any:
    """Returns what the `Quantized` `q` stands for, `(values - zero_point) * scale`, as an array of type `dtype`."""
    return submit(Dequantize(q), {"dtype": dtype})


def _read_type(ask: Checker, argument: str, value: object, choices: list[DType]) -> DType:
    dtype = as_dtype(value, f"quantize: {argument}").logical
    ask.choice(argument, dtype, choices)
    return dtype

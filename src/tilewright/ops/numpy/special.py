"""Those of SciPy's special functions that are ufuncs, and that our operations can compute."""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilewright.api.operations import eltwise
from tilewright.ops.numpy.ufuncs import in_loop_types


def _ndtr(x: Any) -> Any:
    """`1 + erf` would lose the lower tail, which GELU keeps."""
    tail = np.minimum(x, -1)
    return np.where(x < -1, eltwise(tail, "gelu_erf") / tail, (1 + eltwise(x * math.sqrt(0.5), "erf")) / 2)


def _logit(x: Any) -> Any:
    return np.where(abs(x - 0.5) < 0.25, 2 * np.arctanh(2 * np.clip(x, 0.2, 0.8) - 1), np.log(x / (1 - x)))


_FORMULAS: dict[str, Callable[..., Any]] = {
    "erf": lambda x: eltwise(x, "erf"),
    "erfc": lambda x: 2 * _ndtr(x * -math.sqrt(2)),
    "ndtr": _ndtr,
    "expit": lambda x: eltwise(x, "logistic"),
    "log_expit": lambda x: -eltwise(-x, "soft_relu"),
    "logit": _logit,
    "xlogy": lambda x, y: x * np.log(np.where((x == 0) & (y == y), 1, y)),
}


def special_function(ufunc: Any) -> Callable[..., Any] | None:
    """SciPy is never imported here: whoever has one of its functions has done that."""
    module = sys.modules.get("scipy.special")
    found = (formula for name, formula in _FORMULAS.items() if getattr(module, name, None) is ufunc)
    return next((partial(in_loop_types, ufunc, formula) for formula in found), None)

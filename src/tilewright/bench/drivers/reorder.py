from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.bench import values
from tilewright.bench.check import Tolerance
from tilewright.bench.data import Array, Tensor, small
from tilewright.bench.drivers import common
from tilewright.bench.problem import Case, Driver, Option, Problem, Senseless
from tilewright.bench.values import Shape

# What oneDNN keeps behind int8 weights: their sums times these, to undo a source's shift by 128 or its zero point.
_COMPENSATIONS = {"s8s8_comp": -128, "zp_comp": -1}


def _flags(text: str) -> dict[str, int]:
    """Each compensation's mask of the axes that it keeps."""
    layout = (values.choice(" ".join(_COMPENSATIONS)), ...), (values.natural, ...)
    return dict(values.fields(entry, *layout) for entry in text.split("+") if entry and entry.lower() != "none")


def _with_compensations(masks: Mapping[str, int], src: Any, **keywords: Any) -> tuple[Any, ...]:
    result = tw.reorder(src, **keywords)
    stored, sums = result.values if isinstance(result, tw.Quantized) else result, []
    for name, mask in masks.items():
        axes = tuple(axis for axis in range(len(stored.shape)) if not mask >> axis & 1)
        sums.append(tw.reduce(stored, "sum", axes, keepdims=True, dtype="s32") * _COMPENSATIONS[name])
    return result, *sums


def _case(problem: Problem) -> Case:
    if problem["oflag"] and problem["ddt"] != "s8":
        raise Senseless("only s8 weights have a compensation")

    def fill(rng: np.random.Generator, shape: Shape) -> Array:
        """Ties within the narrowest types, and values that saturate the 8-bit ones."""
        near, far = (small(problem["sdt"], reach, 0.25)(rng, shape) for reach in (8, 300))
        return np.where(rng.random(shape) < 0.7, near, far)

    shape, (src_strides, dst_strides) = problem.shape, problem["strides"]
    hidden = {axis: f"dim{axis}" for axis in range(len(shape)) if problem["runtime-dim-mask"] >> axis & 1}
    src = Tensor(shape, problem["sdt"], problem["stag"], fill, src_strides, hidden)
    dst = Tensor(shape, problem["ddt"], problem["dtag"], None, dst_strides, hidden)
    extras = {}
    for name, mask in problem["oflag"].items():
        kept, names = dst.along(mask)
        extras[name] = Tensor(kept, "s32", hidden=names), Tolerance()
    call = partial(_with_compensations, problem["oflag"]) if extras else tw.reorder
    return Case(call, {"src": src}, dst, Tolerance(zeros=0.8), extras=extras)


_OPTIONS = {
    "sdt": common.TYPE,
    "ddt": common.TYPE,
    "stag": common.PLAIN_TAG,
    "dtag": common.PLAIN_TAG,
    "strides": common.strides_option(2),
    "oflag": Option(_flags),
    "runtime-dim-mask": Option(values.natural, "0"),
    "cross-engine": Option(values.choice("none cpu2gpu gpu2cpu"), "none"),
}
DRIVER = Driver("reorder", _OPTIONS, common.one_shape, _case)

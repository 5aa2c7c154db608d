"""reorder, shuffle, concat and zeropad, which compute nothing."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.bench import values
from tilewright.bench.check import Tolerance
from tilewright.bench.data import Array, Tensor, is_integer, small, uniform
from tilewright.bench.drivers import common
from tilewright.bench.problem import Case, Driver, Option, Problem, SkipProblem
from tilewright.bench.shapes import dims
from tilewright.bench.values import Shape

# What oneDNN keeps behind int8 weights: their sums times these, to undo a source's shift by 128 or its zero point.
_COMPENSATIONS = {"s8s8_comp": -128, "zp_comp": -1}


def _compensations(text: str) -> dict[str, int]:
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


def _reorder(problem: Problem) -> Case:
    if problem["oflag"] and problem["ddt"] != "s8":
        raise SkipProblem("only s8 weights have a compensation")

    def fill(rng: np.random.Generator, shape: Shape) -> Array:
        """Ties within the smallest types, and values that saturate the 8-bit ones."""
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


_REORDER_OPTIONS = common.SRC_AND_DST | {
    "dtag": common.PLAIN_TAG,
    "strides": common.strides_option(2),
    "oflag": Option(_compensations),
    "runtime-dim-mask": Option(values.natural, "0"),
    "cross-engine": Option(values.choice("none cpu2gpu gpu2cpu"), "none"),
}
REORDER = Driver("reorder", _REORDER_OPTIONS, common.one_shape, _reorder)


def _shuffle(problem: Problem) -> Case:
    shape, axis, size = problem.shape, problem["axis"], problem["group"]
    common.require_axis(shape, axis)
    if shape[axis] % size:
        raise tw.InvalidArgument(f"shuffle: group: expected a divisor of {shape[axis]}, got {size}")
    data, groups = Tensor(shape, problem["dt"], problem["tag"], small(problem["dt"], 120)), max(shape[axis] // size, 1)
    if not common.is_backward(problem):
        return Case(partial(tw.shuffle, groups=groups, axis=axis), {"src": data}, data, Tolerance())

    def gradients(diff_dst: Any) -> Any:
        if is_integer(data.dtype):  # they have no gradient, so what oneDNN calls one is the inverse shuffle
            return (tw.shuffle(diff_dst, size, axis),)
        return tw.backward.shuffle(diff_dst, common.stand_in(data), groups, axis)

    return Case(common.backward(gradients), {"diff_dst": data}, data, Tolerance())


_SHUFFLE_OPTIONS = common.ONE_TENSOR | {"axis": common.AXIS, "group": Option(values.positive, "1")}
SHUFFLE = Driver("shuffle", _SHUFFLE_OPTIONS, common.one_shape, _shuffle)


def _concat(problem: Problem) -> Case:
    shapes, axis, dtype = problem.shape, problem["axis"], problem["sdt"]
    common.require_axis(shapes[0], axis)
    tags = common.for_each_input(problem, "stag", len(shapes))
    sources = (Tensor(shape, dtype, tag, small(dtype, 60, 0.5)) for shape, tag in zip(shapes, tags))
    joined = *shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :]
    return Case(
        lambda *srcs, **keywords: tw.concat(list(srcs), axis, **keywords),
        {f"msrc{index}": tensor for index, tensor in enumerate(sources)},
        Tensor(joined, problem["ddt"], problem["dtag"]),
        Tolerance(zeros=0.6),  # u8 holds no negative value
    )


CONCAT = Driver("concat", common.MANY_SOURCES | {"axis": common.AXIS}, dims, _concat)


def _zeropad(problem: Problem) -> Case:
    """oneDNN clears a blocked layout's padding in a step of its own. Here that is part of writing the result."""
    src = Tensor(problem.shape, problem["dt"], fill=uniform(1, 6), repeats=True)
    return Case(tw.reorder, {"src": src}, Tensor(problem.shape, problem["dt"], problem["tag"]), Tolerance())


ZEROPAD = Driver("zeropad", {"dt": common.TYPE, "tag": common.PLAIN_TAG}, common.one_shape, _zeropad)

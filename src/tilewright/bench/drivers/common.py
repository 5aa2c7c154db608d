"""What several drivers share."""

from collections.abc import Sequence
from math import prod
from typing import Any

from tilewright.bench import values
from tilewright.bench.data import Tensor, among, small
from tilewright.bench.problem import Option, Problem
from tilewright.bench.shapes import Axis, dims
from tilewright.bench.values import Shape

DIRECTION = Option(values.direction, "FWD_D")
TYPE = Option(values.dtype, "f32")
PLAIN_TAG = Option(values.tag, "abx")
ANY_TAG = Option(values.tag, "any")
BATCH = Option(values.natural, "0")
INPLACE = Option(values.boolean, "false")
PRODUCT_OPTIONS = {
    "dt": Option(values.several(values.dtype, 3), "f32"),
    "bia-dt": Option(values.optional_dtype, "undef"),
    "stag": ANY_TAG,
    "wtag": ANY_TAG,
    "dtag": ANY_TAG,
}


def strides_option(tensors: int) -> Option:
    return Option(values.several(values.strides, tensors, shared=False), ":" * (tensors - 1))


def one_shape(text: str) -> Shape:
    return dims(text, 1)[0]


def batched(problem: Problem, shape: Shape) -> Shape:
    """`shape`, with `--mb` in place of its first size if that is set."""
    return problem["mb"] or shape[0], *shape[1:]


def window_keywords(axes: Sequence[Axis]) -> dict[str, Any]:
    return {name: tuple(getattr(axis, name) for axis in axes) for name in ("stride", "padding", "dilation")}


def product_tensors(problem: Problem, shapes: Sequence[Shape], depth: int) -> list[Tensor]:
    """Source, weights and result of a sum of `depth` products, with so sparse a source that every sum is exact."""
    types = problem["dt"]
    reach = (64, 128) if set(types) <= {"f32", "f64"} else (4, 2)
    density = 2**24 / (reach[0] * reach[1] * max(depth, 1))
    weights = small(types[1], reach[1]) if prod(shapes[1]) > 4 else among(1, 2)  # so few could all be zero
    fills = small(types[0], reach[0], density=density), weights, None
    tags = problem["stag"], problem["wtag"], problem["dtag"]
    strides = problem.options.get("strides", [None] * 3)
    return [Tensor(*parts, repeats=True) for parts in zip(shapes, types, tags, fills, strides)]


def channel_bias(problem: Problem, channels: int) -> dict[str, Tensor]:
    forced = "f64" if problem["dt"][1] == "f64" else "f32"
    dtype = forced if problem["dir"] in ("FWD_B", "BWD_WB") else problem["bia-dt"]
    return {"bias": Tensor((channels,), dtype)} if dtype else {}

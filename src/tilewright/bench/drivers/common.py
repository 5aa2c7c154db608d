"""What several drivers share."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import tilewright as tw
from tilewright.bench import values
from tilewright.bench.data import Tensor, among, is_integer, small
from tilewright.bench.problem import Option, Problem, SkipProblem
from tilewright.bench.shapes import Axis, dims
from tilewright.bench.values import Shape

DIRECTION = Option(values.direction, "FWD_D")
TYPE = Option(values.dtype, "f32")
PLAIN_TAG = Option(values.tag, "abx")
ANY_TAG = Option(values.tag, "any")
BATCH = Option(values.natural, "0")
AXIS = Option(values.natural, "1")
FALSE = Option(values.boolean, "false")
TYPE_PAIR = Option(values.several(values.dtype, 2), "f32")
TAG_PAIR = Option(values.several(values.tag, 2), "abx:any")

# A problem's line has its options in the order of these. A driver that replaces one keeps its place.
ONE_TENSOR = {"dir": DIRECTION, "dt": TYPE, "tag": PLAIN_TAG}
SRC_AND_DST = {"sdt": TYPE, "ddt": TYPE, "stag": PLAIN_TAG, "dtag": ANY_TAG}
MANY_SOURCES = SRC_AND_DST | {"stag": Option(values.any_number(values.tag), "abx"), "dtag": Option(values.tag, "undef")}
PRODUCT_TYPES = {"dt": Option(values.several(values.dtype, 3), "f32"), "bia-dt": Option(values.optional_dtype, "undef")}
PRODUCT_OPTIONS = PRODUCT_TYPES | {"stag": ANY_TAG, "wtag": ANY_TAG, "dtag": ANY_TAG}


def strides_option(tensors: int) -> Option:
    return Option(values.several(values.strides, tensors, shared=False), ":" * (tensors - 1))


def one_shape(text: str) -> Shape:
    return dims(text, 1)[0]


def batched(problem: Problem, shape: Shape) -> Shape:
    """`shape`, with `--mb` in place of its first size if that is set."""
    return problem["mb"] or shape[0], *shape[1:]


def window_keywords(axes: Sequence[Axis]) -> dict[str, Any]:
    return {name: tuple(getattr(axis, name) for axis in axes) for name in ("stride", "padding", "dilation")}


def image_shape(problem: Problem, key: str = "i") -> Shape:
    """Of a problem that is a descriptor, with its spatial sizes under `key`."""
    keys, axes = problem.shape
    return batched(problem, (keys["mb"], keys["ic"], *(axis[key] for axis in axes)))


def require_axis(shape: Shape, axis: int) -> None:
    if axis >= len(shape):
        raise SkipProblem(f"a tensor of rank {len(shape)} has no axis {axis}")


def require_floats(*types: str) -> None:
    if any(map(is_integer, types)):
        raise SkipProblem("integers have no gradient")


def for_each_input(problem: Problem, option: str, count: int) -> tuple[Any, ...]:
    given: tuple[Any, ...] = problem[option]
    if len(given) not in (1, count):
        expected = f"one value, or one for each input ({count})"
        raise tw.InvalidArgument(f"{problem.driver.name}: --{option}: expected {expected}, got {len(given)}")
    return given * (count // len(given))


def is_backward(problem: Problem) -> bool:
    return bool(problem["dir"].startswith("BWD"))


def stand_in(tensor: Tensor) -> tw.Desc:
    """For an operand that a backward pass does not read."""
    tensor = replace(tensor, dtype="f32") if is_integer(tensor.dtype) else tensor
    return tw.Desc(tensor.shape, tensor.dtype, "any") if tensor.stored else tensor.desc()


def differentiable(operand: Any) -> Any:
    """Integers have no gradient here. oneDNN gives them that of the same numbers in f32."""
    return operand if tw.Desc((), operand.dtype).dtype.is_float else tw.reorder(operand, dtype="f32")


def backward(function: Callable[..., Sequence[Any]]) -> Callable[..., Any]:
    """A `Case.call` from a function that returns the gradients, which have their operands' types."""

    def call(*inputs: Any, post: Sequence[Any], out: Any = None, dtype: str | None = None, **modes: Any) -> Any:
        if post or not modes.keys() <= {"fpmath", "accumulation", "dropout"}:
            raise SkipProblem("a backward pass has no post-ops, and its results no scales or rounding modes")
        first, *others = function(*inputs, **modes)
        if out is not None:
            first = tw.reorder(first, out=out)
        elif dtype and is_integer(dtype):
            first = tw.reorder(first, dtype=dtype)
        return (first, *others) if others else first

    return call


def product_tensors(problem: Problem, shapes: Sequence[Shape], k: int) -> list[Tensor]:
    """Source, weights and result of a sum of `k` products, with so sparse a source that every sum is exact."""
    types = problem["dt"]
    reach = (64, 128) if set(types) <= {"f32", "f64"} else (4, 2)
    density = 2**24 / (reach[0] * reach[1] * max(k, 1))
    weights = small(types[1], reach[1])
    if prod(shapes[1]) <= 4:  # so few could all be zero, or equal their zero point
        weights = among(3, 4)
    elif types[2].startswith("u") and prod(shapes[1]) <= 2 * k:  # so few columns could all sum to less than zero
        weights = among(-1, 1, 2)
    fills = small(types[0], reach[0], density=density), weights, None
    tags = problem["stag"], problem["wtag"], problem["dtag"]
    strides = problem.options.get("strides", [None] * 3)
    return [Tensor(*parts, repeats=True) for parts in zip(shapes, types, tags, fills, strides)]

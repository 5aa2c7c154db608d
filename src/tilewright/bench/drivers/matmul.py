"""matmul, with its sparse, grouped and run-time-sized forms."""

from dataclasses import replace
from math import ceil, prod
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.bench import values
from tilewright.bench.attributes import Mask
from tilewright.bench.check import Tolerance
from tilewright.bench.data import Tensor
from tilewright.bench.drivers import common
from tilewright.bench.problem import Case, Driver, Option, Problem, SkipProblem
from tilewright.bench.shapes import broadcast, dims
from tilewright.bench.values import Shape

_TOLERANCE = Tolerance(zeros=0.9)


def _parse(text: str) -> tuple[Shape, ...]:
    shapes = dims(text, 2, 3)
    if len(shapes[0]) < 2:
        raise ValueError("expected matrices, as in 8x16:16x4")
    return shapes


def _result_shape(src: Shape, weights: Shape, *given: Shape) -> Shape:
    """Not part of parsing, since a grouped problem's shapes follow other rules."""
    try:
        shape = *broadcast(src[:-2], weights[:-2]), src[-2], weights[-1]
    except ValueError as error:
        raise tw.InvalidArgument(f"matmul: {error}") from None
    if given not in ((), (shape,)):
        raise tw.InvalidArgument(f"matmul: dst: expected shape {shape}, got {given[0]}")
    return shape


def _hide(tensors: list[Tensor], src_mask: int, weights_mask: int) -> list[Tensor]:
    """Names the run-time dimensions. One that broadcasts keeps its size of 1."""
    src, weights, dst = tensors
    batch = [f"batch{axis}" for axis in range(len(dst.shape) - 2)]
    axes = [*batch, "m", "k"], [*batch, "k", "n"], [*batch, "m", "n"]
    in_src, in_weights = (
        {name for axis, name in enumerate(names) if mask >> axis & 1}
        for names, mask in zip(axes, (src_mask, weights_mask))
    )
    if (in_src ^ in_weights) - {"m", "n"}:
        raise SkipProblem("src and weights disagree on which of their shared dimensions are known")
    sizes = dict(zip(axes[2], dst.shape), k=src.shape[-1])
    hidden = {(name, sizes[name]) for name in in_src | in_weights}
    return [
        replace(tensor, hidden={axis: dim[0] for axis, dim in enumerate(zip(names, tensor.shape)) if dim in hidden})
        for tensor, names in zip((src, weights, dst), axes)
    ]


def _encoding(text: str) -> tuple[str, float]:
    """The format, and the share of the values that it stores."""
    if not text:
        return "", 1
    kind, sparsity = values.fields(text, (values.choice("csr coo packed"), ...), (values.real, 0.9), separator="+")
    if not 0 <= sparsity <= 1:
        raise ValueError(f"expected a sparsity from 0 to 1, got {text!r}")
    return "" if kind == "packed" else kind, 1 - sparsity  # `packed` is a dense array to its user


def _groups(text: str) -> tuple[int, Shape] | None:
    """Which of M, K and N is cut, and the groups' sizes. The last field, a hint of the largest, is dropped."""
    if not text:
        return None
    axis, count, sizes, _ = values.fields(text, (values.natural, ...), (values.positive, ...), (str, ...), (str, ""))
    if axis > 2 or sizes.count("+") + 1 != count:
        raise ValueError(f"expected 0, 1 or 2, the number of groups, and as many sizes, as in 0:2:3+5; got {text!r}")
    return axis, tuple(map(values.natural, sizes.split("+")))


def _ends(sizes: Shape) -> Tensor:
    return Tensor((len(sizes),), "s32", fill=lambda *_: np.cumsum(sizes))


def _column_groups_case(problem: Problem, sizes: Shape) -> Case:
    """Each group of columns has a source of its own: the transpose of groups of rows."""
    src_shape, weights_shape, *_ = problem.shape
    if len(src_shape) != 3 or weights_shape != (src_shape[2], sum(sizes), 1):
        raise tw.InvalidArgument(f"matmul: expected GxMxK:KxN with N = {sum(sizes)}, got {src_shape}, {weights_shape}")
    _, m, k = src_shape
    src, weights, dst = common.product_tensors(problem, (src_shape, weights_shape[:2], (m, sum(sizes))), k)
    inputs = {"src": src, "wei": weights, "ends": _ends(sizes)}
    if problem["bia-dt"]:
        inputs["bias"] = Tensor(dst.along(problem["bia_mask"])[0], problem["bia-dt"])

    def call(src: Any, weights: Any, ends: Any, *bias: Any, post: list[Any], **keywords: Any) -> Any:
        modes = {name: keywords.pop(name) for name in ("fpmath", "accumulation") if name in keywords}
        product = tw.matmul(weights.T, src.transpose(0, 2, 1), group_ends=ends, dtype="f32", **modes).T
        return tw.reorder(product, post=[*(tw.post.binary(each, "add") for each in bias), *post], **keywords)

    return Case(call, inputs, dst, _TOLERANCE, 2 * k * prod(dst.shape), _masks(src=src, wei=weights, dst=dst))


def _grouped_case(problem: Problem) -> Case:
    (axis, sizes), (src_shape, weights_shape, *_) = problem["grouped"], problem.shape
    if any(problem["runtime_dims_masks"]):
        raise SkipProblem("a grouped matmul is not sized at run time")
    if axis == 2:
        return _column_groups_case(problem, sizes)
    if prod(src_shape[2:]) != 1 or sum(sizes) != src_shape[axis]:
        raise tw.InvalidArgument(f"matmul: src: expected a matrix with {sum(sizes)} along axis {axis}, got {src_shape}")
    if axis and prod(weights_shape[2:]) == 1:  # a result's shape has lent it a third axis
        weights_shape = weights_shape[:2]
    (m, k), n = src_shape[:2], weights_shape[-1]
    shapes = (m, k), weights_shape, (len(sizes), m, n)[1 - axis :]
    src, weights, dst = common.product_tensors(problem, shapes, k)
    inputs = {"src": src, "wei": weights, "ends": _ends(sizes)}
    if problem["bia-dt"]:
        inputs["bias"] = Tensor((len(sizes), n), problem["bia-dt"])

    def call(src: Any, weights: Any, ends: Any, bias: Any = None, **keywords: Any) -> Any:
        return tw.matmul(src, weights, bias, group_ends=ends, **keywords)

    masks = _masks(src=src, wei=weights, dst=dst)
    return Case(call, inputs, dst, _TOLERANCE, 2 * m * k * n, masks, row_groups=() if axis else sizes)


def _case(problem: Problem) -> Case:
    if problem["grouped"]:
        return _grouped_case(problem)
    shapes = *problem.shape[:2], _result_shape(*problem.shape)
    if problem["encoding"][2] != _encoding(""):
        raise SkipProblem("only a source or weights can be sparse")
    stored = prod(density for _, density in problem["encoding"])
    k = shapes[0][-1] * stored
    tensors = _hide(common.product_tensors(problem, shapes, ceil(k)), *problem["runtime_dims_masks"])
    src, weights, dst = (replace(t, encoding=kind, density=d) for t, (kind, d) in zip(tensors, problem["encoding"]))
    inputs = {"src": src, "wei": weights}
    if problem["bia-dt"]:
        shape, hidden = dst.along(problem["bia_mask"])
        inputs["bias"] = Tensor(shape, problem["bia-dt"], hidden=hidden)
    tolerance = _TOLERANCE if stored else Tolerance(zeros=1)
    return Case(tw.matmul, inputs, dst, tolerance, round(2 * k * prod(dst.shape)), _masks(**inputs, dst=dst))


def _masks(**tensors: Tensor) -> dict[str, dict[Mask, int]]:
    """The policies that count from the last axis."""
    last = {name: 1 << len(tensor.shape) - 1 for name, tensor in tensors.items()}
    return {name: {"per_oc": bit, "per_dim_1": bit, "per_ocic": bit | bit >> 1} for name, bit in last.items()}


_OPTIONS = common.PRODUCT_OPTIONS | {
    "strides": common.strides_option(3),
    "bia_mask": Option(values.natural, "2", needs="bia-dt"),
    "runtime_dims_masks": Option(values.several(values.natural, 2), "0"),
    "encoding": Option(values.several(_encoding, 3, shared=False), "::", displaces="grouped"),
    "grouped": Option(_groups, displaces="encoding"),
}
MATMUL = Driver("matmul", _OPTIONS, _parse, _case)

from dataclasses import replace
from math import prod

import tilewright as tw
from tilewright.bench import values
from tilewright.bench.attributes import Mask
from tilewright.bench.check import Tolerance
from tilewright.bench.data import Tensor
from tilewright.bench.drivers import common
from tilewright.bench.problem import Case, Driver, Option, Problem, Senseless
from tilewright.bench.shapes import broadcast, dims
from tilewright.bench.values import Shape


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
        raise Senseless("src and weights disagree on which of their shared dimensions are known")
    sizes = dict(zip(axes[2], dst.shape), k=src.shape[-1])
    hidden = {(name, sizes[name]) for name in in_src | in_weights}
    return [
        replace(tensor, hidden={axis: dim[0] for axis, dim in enumerate(zip(names, tensor.shape)) if dim in hidden})
        for tensor, names in zip((src, weights, dst), axes)
    ]


def _case(problem: Problem) -> Case:
    if problem["encoding"].strip(":") or problem["grouped"]:
        raise tw.Unsupported("sparse and grouped matmul")
    shapes = *problem.shape[:2], _result_shape(*problem.shape)
    depth, rank = shapes[0][-1], len(shapes[0])
    src, weights, dst = _hide(common.product_tensors(problem, shapes, depth), *problem["runtime_dims_masks"])
    inputs = {"src": src, "wei": weights}
    if problem["bia-dt"]:
        shape, hidden = dst.along(problem["bia_mask"])
        inputs["bias"] = Tensor(shape, problem["bia-dt"], hidden=hidden)
    masks: dict[Mask, int] = {"per_oc": 1 << rank - 1, "per_dim_1": 1 << rank - 1, "per_ocic": 3 << rank - 2}
    operations = 2 * depth * prod(dst.shape)
    return Case(tw.matmul, inputs, dst, Tolerance(zeros=0.9), operations, dict.fromkeys(["src", "wei", "dst"], masks))


_OPTIONS = {
    **common.PRODUCT_OPTIONS,
    "strides": common.strides_option(3),
    "bia_mask": Option(values.natural, "2", needs="bia-dt"),
    "runtime_dims_masks": Option(values.several(values.natural, 2), "0"),
    "encoding": Option(str),
    "grouped": Option(str),
}
DRIVER = Driver("matmul", _OPTIONS, _parse, _case)

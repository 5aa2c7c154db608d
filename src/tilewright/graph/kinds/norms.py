"""Softmax, the normalisations and the reductions."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.api import backward, movement, norms, operations
from tilewright.core.desc import Desc
from tilewright.core.errors import invalid
from tilewright.graph.attributes import Attribute, one_of
from tilewright.graph.kinds.kind import DATA_FORMAT, OpContext, kind, read_axis, require_shape
from tilewright.graph.kinds.shape_inputs import with_axes
from tilewright.graph.tensor import LogicalTensor
from tilewright.ops.shapes import flattened, reshaped

_TRUE, _LAST, _EPSILON = Attribute("bool", True), Attribute("s64", -1), Attribute("f32", 1e-5)
_BATCH = {"epsilon": Attribute("f32"), "data_format": DATA_FORMAT}
_AFFINE = {"use_affine": _TRUE, "epsilon": _EPSILON}


@kind("SoftMax", 1, (1, 2), axis=Attribute("s64", 1), mode=one_of("none", "inf_as_zero"))
def _softmax(ctx: OpContext, src: Any) -> Any:
    inf_as_zero, has_stats = ctx["mode"] == "inf_as_zero", len(ctx.outputs) > 1
    return operations.softmax(src, ctx["axis"], inf_as_zero=inf_as_zero, return_stats=has_stats, dtype=ctx.dtype)


@kind("LogSoftmax", axis=_LAST)
def _log_softmax(ctx: OpContext, src: Any) -> Any:
    return operations.log_softmax(src, ctx["axis"], dtype=ctx.dtype)


def _softmax_backward(gradient: Callable[..., Any], ctx: OpContext, diff: Any, dst: Any) -> Any:
    return gradient(diff, Desc(dst.shape, ctx.dtype or dst.dtype), ctx["axis"], dst=dst)


kind("SoftMaxBackward", 2, axis=Attribute("s64", 1))(partial(_softmax_backward, backward.softmax))
kind("LogSoftmaxBackward", 2, axis=_LAST)(partial(_softmax_backward, backward.log_softmax))


@kind("BatchNormInference", 5, **_BATCH)
def _batch_norm(ctx: OpContext, src: Any, scale: Any, shift: Any, mean: Any, variance: Any) -> Any:
    given = {"mean": mean, "variance": variance, "eps": ctx["epsilon"]}
    return ctx.from_ncx(norms.batch_norm(ctx.to_ncx(src), scale, shift, dtype=ctx.dtype, **given))


@kind("BatchNormForwardTraining", (3, 5), 5, momentum=Attribute("f32", 0.5), **_BATCH)
def _batch_norm_training(ctx: OpContext, src: Any, mean: Any, variance: Any, *affine: Any) -> Any:
    dst, *stats = norms.batch_norm(ctx.to_ncx(src), *affine, eps=ctx["epsilon"], return_stats=True, dtype=ctx.dtype)
    shares = ctx["momentum"], 1 - ctx["momentum"]
    return ctx.from_ncx(dst), *(movement.sum(pair, shares) for pair in zip((mean, variance), stats)), *stats


def _gradients(rule: Callable[..., Any], ctx: OpContext, src: Any, diff: Any, stats: Any, scale: Any, size: Any) -> Any:
    """Of src, scale and shift, whether or not the op is given the last two."""
    if scale is None and len(ctx.outputs) > 1:
        scale = np.ones(size, np.float32)
    affine = () if scale is None else (scale, Desc(scale.shape, "f32"))
    return rule(diff, src, *affine, eps=ctx["epsilon"], stats=stats)


@kind("BatchNormTrainingBackward", (4, 5), (1, 3), **_BATCH)
def _batch_norm_backward(ctx: OpContext, src: Any, diff: Any, mean: Any, variance: Any, scale: Any = None) -> Any:
    src, diff = ctx.to_ncx(src), ctx.to_ncx(diff)
    diff_src, *others = _gradients(backward.batch_norm, ctx, src, diff, (mean, variance), scale, mean.shape)
    return ctx.from_ncx(diff_src), *others


def _rows(ctx: OpContext, data: Any) -> Any:
    """With the normalised axes as one."""
    return flattened(data, read_axis(ctx, "begin_norm_axis", data.ndim))


def _affine(ctx: OpContext, given: Sequence[Any]) -> list[Any]:
    if ctx["use_affine"] is False:
        ctx.ignore(*given)
        return []
    return [*map(flattened, given)]


def _with_stats(ctx: OpContext) -> dict[str, Any]:
    ctx.ignore("keep_stats")  # the number of outputs tells
    return {"eps": ctx["epsilon"], "return_stats": True, "dtype": ctx.dtype}


@kind("LayerNorm", (1, 3), (1, 3), keep_stats=_TRUE, begin_norm_axis=_LAST, **_AFFINE)
def _layer_norm(ctx: OpContext, src: Any, *affine: Any) -> Any:
    dst, *stats = norms.layer_norm(_rows(ctx, src), *_affine(ctx, affine), **_with_stats(ctx))
    return reshaped(dst, src.shape), *stats


@kind("LayerNormBackward", (4, 6), (1, 3), begin_norm_axis=_LAST, **_AFFINE)
def _layer_norm_backward(ctx: OpContext, src: Any, diff: Any, mean: Any, variance: Any, *affine: Any) -> Any:
    require_shape(diff.shape, src.shape, invalid("diff_dst", f"src's shape, {src.shape}", diff.shape))
    ctx.ignore(*affine[1:])  # no gradient depends on beta
    rows, scale = _rows(ctx, src), next(iter(_affine(ctx, affine)), None)
    diff, stats = _rows(ctx, diff), (mean, variance)
    diff_src, *others = _gradients(backward.layer_norm, ctx, rows, diff, stats, scale, rows.shape[-1:])
    return reshaped(diff_src, src.shape), *(reshaped(part, affine[0].shape) if affine else part for part in others)


@kind("RMSNorm", (1, 2), begin_norm_axis=_LAST, epsilon=_EPSILON)
def _rms_norm(ctx: OpContext, src: Any, *scale: Any) -> Any:
    dst = norms.rms_norm(_rows(ctx, src), *_affine(ctx, scale), eps=ctx["epsilon"], dtype=ctx.dtype)
    return reshaped(dst, src.shape)


@kind("GroupNorm", (1, 3), (1, 3), groups=Attribute("s64"), keep_stats=_TRUE, **_AFFINE, data_format=DATA_FORMAT)
def _group_norm(ctx: OpContext, src: Any, *affine: Any) -> Any:
    dst, *stats = norms.group_norm(ctx.to_ncx(src), ctx["groups"], *_affine(ctx, affine), **_with_stats(ctx))
    return ctx.from_ncx(dst), *stats


def _hides_axes(inputs: Sequence[LogicalTensor], outputs: Sequence[LogicalTensor], given: Mapping[str, Any]) -> Any:
    shape = outputs[0].shape
    if len(inputs) > 1 and not (given["keep_dims"] and shape is not None and None not in shape):
        return "axes that come as an input must show in the output's shape, with keep_dims"
    return None


def _reduce(algorithm: str, p: int, ctx: OpContext, src: Any, axes: Any = None) -> Any:
    shown = [] if axes is None else [axis for axis, size in enumerate(ctx.outputs[0].shape or ()) if size == 1]
    chosen, keepdims = ctx["axes"] or shown, ctx["keep_dims"]
    dst = norms.reduce(src, algorithm, chosen, keepdims=keepdims, p=p, dtype=ctx.dtype) if chosen else src
    return with_axes(dst, axes, src, chosen)


_REDUCTIONS = {"L1": "norm_lp_power_p_sum", "L2": "norm_lp_sum", "Prod": "mul"}
_AXES = {"axes": Attribute("s64[]", ()), "keep_dims": Attribute("bool", False)}
for _name in "L1", "L2", "Max", "Mean", "Min", "Prod", "Sum":
    _algorithm = _REDUCTIONS.get(_name, _name.lower())
    kind(f"Reduce{_name}", (1, 2), 1, _hides_axes, **_AXES)(partial(_reduce, _algorithm, 1 if _name == "L1" else 2))

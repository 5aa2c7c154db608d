"""Softmax, the normalisations and the reductions."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.api import backward, movement, norms, operations
from tilewright.core.desc import Desc
from tilewright.core.dims import product
from tilewright.core.errors import invalid
from tilewright.graph.attributes import Attribute, one_of
from tilewright.graph.kinds.kind import DATA_FORMAT, OpContext, kind, read_axis, require_shape, reshaped
from tilewright.graph.kinds.shape_inputs import with_axes
from tilewright.graph.tensor import LogicalTensor

_TRUE, _LAST, _EPSILON = Attribute("bool", True), Attribute("s64", -1), Attribute("f32", 1e-5)
_BATCH = {"epsilon": Attribute("f32"), "data_format": DATA_FORMAT}
_LAYER = {"begin_norm_axis": _LAST, "use_affine": _TRUE, "epsilon": _EPSILON}


@kind("SoftMax", 1, (1, 2), axis=Attribute("s64", 1), mode=one_of("none", "inf_as_zero"))
def _softmax(call: OpContext, src: Any) -> Any:
    inf_as_zero, has_stats = call["mode"] == "inf_as_zero", len(call.outputs) > 1
    return operations.softmax(src, call["axis"], inf_as_zero=inf_as_zero, return_stats=has_stats, dtype=call.dtype)


@kind("LogSoftmax", axis=_LAST)
def _log_softmax(call: OpContext, src: Any) -> Any:
    return operations.log_softmax(src, call["axis"], dtype=call.dtype)


def _softmax_backward(gradient: Callable[..., Any], call: OpContext, diff: Any, dst: Any) -> Any:
    return gradient(diff, Desc(dst.shape, call.dtype or dst.dtype), call["axis"], dst=dst)


kind("SoftMaxBackward", 2, axis=Attribute("s64", 1))(partial(_softmax_backward, backward.softmax))
kind("LogSoftmaxBackward", 2, axis=_LAST)(partial(_softmax_backward, backward.log_softmax))


@kind("BatchNormInference", 5, **_BATCH)
def _batch_norm(call: OpContext, src: Any, scale: Any, shift: Any, mean: Any, variance: Any) -> Any:
    given = {"mean": mean, "variance": variance, "eps": call["epsilon"]}
    return call.from_ncx(norms.batch_norm(call.to_ncx(src), scale, shift, dtype=call.dtype, **given))


@kind("BatchNormForwardTraining", (3, 5), 5, momentum=Attribute("f32", 0.5), **_BATCH)
def _batch_norm_training(call: OpContext, src: Any, mean: Any, variance: Any, *affine: Any) -> Any:
    dst, *stats = norms.batch_norm(call.to_ncx(src), *affine, eps=call["epsilon"], return_stats=True, dtype=call.dtype)
    shares = call["momentum"], 1 - call["momentum"]
    return call.from_ncx(dst), *(movement.sum(pair, shares) for pair in zip((mean, variance), stats)), *stats


def _gradients(
    gradient: Callable[..., Any], call: OpContext, src: Any, diff: Any, stats: Any, scale: Any, size: Any
) -> Any:
    """Of src, scale and shift, whether or not the op is given the last two."""
    if scale is None and len(call.outputs) > 1:
        scale = np.ones(size, np.float32)
    affine = () if scale is None else (scale, Desc(scale.shape, "f32"))
    return gradient(diff, src, *affine, eps=call["epsilon"], stats=stats)


@kind("BatchNormTrainingBackward", (4, 5), (1, 3), **_BATCH)
def _batch_norm_backward(call: OpContext, src: Any, diff: Any, mean: Any, variance: Any, scale: Any = None) -> Any:
    src, diff = call.to_ncx(src), call.to_ncx(diff)
    diff_src, *others = _gradients(backward.batch_norm, call, src, diff, (mean, variance), scale, mean.shape)
    return call.from_ncx(diff_src), *others


def _rows(call: OpContext, data: Any) -> Any:
    """With the normalised axes as one."""
    first = read_axis(call, "begin_norm_axis", data.ndim)
    return reshaped(data, (*data.shape[:first], product(data.shape[first:])))


def _affine(call: OpContext, given: Sequence[Any]) -> list[Any]:
    if call["use_affine"] is False:
        call.pass_over(*given)
        return []
    return [reshaped(part, (part.size,)) for part in given]


def _with_stats(call: OpContext) -> dict[str, Any]:
    call.pass_over("keep_stats")  # the number of outputs tells
    return {"eps": call["epsilon"], "return_stats": True, "dtype": call.dtype}


@kind("LayerNorm", (1, 3), (1, 3), keep_stats=_TRUE, **_LAYER)
def _layer_norm(call: OpContext, src: Any, *affine: Any) -> Any:
    dst, *stats = norms.layer_norm(_rows(call, src), *_affine(call, affine), **_with_stats(call))
    return reshaped(dst, src.shape), *stats


@kind("LayerNormBackward", (4, 6), (1, 3), **_LAYER)
def _layer_norm_backward(call: OpContext, src: Any, diff: Any, mean: Any, variance: Any, *affine: Any) -> Any:
    require_shape(diff.shape, src.shape, invalid("diff_dst", f"src's shape, {src.shape}", diff.shape))
    call.pass_over(*affine[1:])  # no gradient depends on beta
    rows, scale = _rows(call, src), next(iter(_affine(call, affine)), None)
    diff_src, *others = _gradients(
        backward.layer_norm, call, rows, _rows(call, diff), (mean, variance), scale, rows.shape[-1:]
    )
    return reshaped(diff_src, src.shape), *(reshaped(part, affine[0].shape) if affine else part for part in others)


@kind("RMSNorm", (1, 2), begin_norm_axis=_LAST, epsilon=_EPSILON)
def _rms_norm(call: OpContext, src: Any, *scale: Any) -> Any:
    dst = norms.rms_norm(_rows(call, src), *_affine(call, scale), eps=call["epsilon"], dtype=call.dtype)
    return reshaped(dst, src.shape)


@kind(
    "GroupNorm",
    (1, 3),
    (1, 3),
    groups=Attribute("s64"),
    keep_stats=_TRUE,
    use_affine=_TRUE,
    epsilon=_EPSILON,
    data_format=DATA_FORMAT,
)
def _group_norm(call: OpContext, src: Any, *affine: Any) -> Any:
    dst, *stats = norms.group_norm(call.to_ncx(src), call["groups"], *_affine(call, affine), **_with_stats(call))
    return call.from_ncx(dst), *stats


def _hides_axes(inputs: Sequence[LogicalTensor], outputs: Sequence[LogicalTensor], given: Mapping[str, Any]) -> Any:
    shape = outputs[0].shape
    if len(inputs) > 1 and not (given["keep_dims"] and shape is not None and None not in shape):
        return "axes that come as an input must show in the output's shape, with keep_dims"
    return None


def _reduce(algorithm: str, p: int, call: OpContext, src: Any, axes: Any = None) -> Any:
    shown = [] if axes is None else [axis for axis, size in enumerate(call.outputs[0].shape or ()) if size == 1]
    chosen, keepdims = call["axes"] or shown, call["keep_dims"]
    dst = norms.reduce(src, algorithm, chosen, keepdims=keepdims, p=p, dtype=call.dtype) if chosen else src
    return with_axes(dst, axes, src, chosen)


for _name, _algorithm in {
    "L1": "norm_lp_power_p_sum",
    "L2": "norm_lp_sum",
    "Max": "max",
    "Mean": "mean",
    "Min": "min",
    "Prod": "mul",
    "Sum": "sum",
}.items():
    kind(f"Reduce{_name}", (1, 2), 1, _hides_axes, axes=Attribute("s64[]", ()), keep_dims=Attribute("bool", False))(
        partial(_reduce, _algorithm, 1 if _name == "L1" else 2)
    )

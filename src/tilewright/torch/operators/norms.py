"""The norms and their gradients. Torch saves `1 / sqrt(variance + eps)`, which gives a variance that needs no eps."""

from collections.abc import Sequence
from typing import Any

import tilewright.api.norms as tw
from tilewright.api import backward
from tilewright.api.movement import broadcast_to
from tilewright.api.operations import binary, eltwise
from tilewright.core.dims import Dim, product
from tilewright.torch.operators.movement import reshaped
from tilewright.torch.operators.rule import Call, cast, rule, type_of, wide


def _as_results(call: Call, *values: Any) -> list[Any]:
    return [cast(reshaped(x, call.shape_of(n)), type_of(call.results[n])) for n, x in enumerate(values)]


def _with_statistics(call: Call, eps: float, dst: Any, mean: Any, variance: Any) -> list[Any]:
    return _as_results(call, dst, mean, (variance + eps) ** -0.5)


def _variance(inverse: Any) -> Any:
    return eltwise(inverse, "pow", 1, -2, dtype=wide(type_of(inverse)))


def _gradients(call: Call, gradients: Sequence[Any]) -> list[Any]:
    """Those that torch asks for, in its shapes and types."""
    return [
        None if wanted is None else cast(reshaped(found, call.sizes.shape(wanted.shape)), type_of(wanted))
        for found, wanted in zip(gradients, call.node.meta["val"])
    ]


def _parameters(scale: Any, x: Any, count: Dim) -> tuple[Any, Any]:
    """A scale and a shift, so that both get gradients. No gradient depends on the shift's values."""
    scale = broadcast_to(1, (count,), dtype=wide(type_of(x))) if scale is None else reshaped(scale, (count,))
    return scale, scale


def _rows(x: Any, axes: Sequence[Dim]) -> Any:
    """With these last axes as one."""
    return None if x is None else reshaped(x, (*x.shape[: x.ndim - len(axes)], product(axes)))


@rule("native_layer_norm")
def _layer_norm(call: Call, x: Any, axes: Sequence[Dim], scale: Any, shift: Any, eps: float) -> Any:
    results = tw.layer_norm(*(_rows(item, axes) for item in (x, scale, shift)), eps=eps, return_stats=True)
    return _with_statistics(call, eps, *results)


@rule("native_layer_norm_backward")
def _layer_norm_backward(call: Call, diff: Any, x: Any, axes: Sequence[Dim], *saved: Any) -> Any:
    (mean, inverse, scale, *_), x = saved, _rows(x, axes)
    stats = reshaped(mean, x.shape[:-1]), reshaped(_variance(inverse), x.shape[:-1])
    parameters = _parameters(scale, x, x.shape[-1])
    return _gradients(call, backward.layer_norm(_rows(diff, axes), x, *parameters, eps=0, stats=stats))


@rule("native_group_norm")
def _group_norm(call: Call, x: Any, scale: Any, shift: Any, *settings: Any) -> Any:
    *_, groups, eps = settings
    return _with_statistics(call, eps, *tw.group_norm(x, groups, scale, shift, eps=eps, return_stats=True))


@rule("native_group_norm_backward")
def _group_norm_backward(call: Call, diff: Any, x: Any, mean: Any, inverse: Any, scale: Any, *settings: Any) -> Any:
    parameters, stats = _parameters(scale, x, x.shape[1]), (mean, _variance(inverse))
    return _gradients(call, backward.group_norm(diff, x, settings[3], *parameters, eps=0, stats=stats))


@rule("_native_batch_norm_legit_no_training")
def _batch_norm(call: Call, x: Any, scale: Any, shift: Any, mean: Any, variance: Any, _: float, eps: float) -> Any:
    dst = tw.batch_norm(x, scale, shift, mean=mean, variance=variance, eps=eps)
    if call.shape_of(1) != (0,):  # on a GPU
        return _with_statistics(call, eps, dst, mean, cast(variance, wide(type_of(variance))))
    return _as_results(call, dst, *[broadcast_to(0.0, (0,))] * 2)


@rule("_native_batch_norm_legit.no_stats")
def _batch_norm_alone(call: Call, x: Any, scale: Any, shift: Any, _: bool, __: float, eps: float) -> Any:
    return _with_statistics(call, eps, *tw.batch_norm(x, scale, shift, eps=eps, return_stats=True))


@rule("_native_batch_norm_legit_functional")
def _batch_norm_updating(call: Call, x: Any, scale: Any, shift: Any, *arguments: Any) -> Any:
    *running, is_training, momentum, eps = arguments
    if not is_training:
        return *_batch_norm(call, x, scale, shift, running[0], running[1], momentum, eps), *running
    dst, mean, variance = tw.batch_norm(x, scale, shift, eps=eps, return_stats=True)
    count = product((x.shape[0], *x.shape[2:]))
    updated = [
        binary(new * momentum, cast(old, type_of(new)) * (1 - momentum), "add", dtype=old.dtype)
        for old, new in zip(running, (mean, variance * count / (count - 1)))
    ]
    return *_with_statistics(call, eps, dst, mean, variance), *updated


@rule("native_batch_norm_backward")
def _batch_norm_backward(call: Call, diff: Any, x: Any, scale: Any, *arguments: Any) -> Any:
    running_mean, running_variance, mean, inverse, is_training, eps, _ = arguments
    if is_training:
        given = {"eps": 0, "stats": (mean, _variance(inverse))}
    else:
        given = {"eps": eps, "mean": running_mean, "variance": running_variance}
    return _gradients(call, backward.batch_norm(diff, x, *_parameters(scale, x, x.shape[1]), **given))

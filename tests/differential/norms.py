"""Softmax, the normalisations and reductions."""

from ctypes import c_float, c_int64

import numpy as np

import tilewright as tw
from benchmarks.backends import dnnl
from benchmarks.backends.dnnl import CONSTANTS, ENGINE, FORWARD_INFERENCE, FORWARD_TRAINING

from .trial import FLOATS, TYPES, Tensor, is_integer

__all__ = ["batch_norm", "group_norm", "layer_norm", "lrn", "reduce", "softmax"]


def _scaled_result(trial, dst):
    """Quirk: the scale of oneDNN's src multiplies the result. So here it is a first post-op."""
    first = []
    if trial.chance(0.4):
        trial.attributes.quantize(dnnl.SRC, (), scale := trial.scales(), None)
        first = [tw.post.binary(scale, "mul")]
    out = trial.quantized("dst", dst, trial.scales() / 8 if trial.chance(0.4) else None)
    trial.post(dst)
    trial.keywords["post"][:0] = first
    return out


def softmax(trial):
    (algorithm, name), shape = trial.choose(("accurate", "softmax"), ("log", "log_softmax")), trial.shape()
    axis, trains, number = trial.choose(*range(len(shape))), trial.chance(0.4), CONSTANTS[f"softmax_{algorithm}"]
    src = trial.tensor(shape, trial.choose(*FLOATS if trains else TYPES), trial.tag(len(shape)), low=-6, high=6)
    dst = trial.like(src, None if trains else trial.choose(*TYPES))
    out = dst.ours if trains else _scaled_result(trial, dst)
    if not trains:
        trial.drop_out(dst)
    forward = trial.run("softmax_forward", ENGINE, FORWARD_TRAINING, number, src, dst, axis, src=src)
    trial.compare(forward, "dst", dst, getattr(tw, name)(src.ours, axis, out=out, **trial.keywords))
    if trains:
        diff, saved = trial.like(dst), Tensor(np.asarray(dst.ours).copy())
        given = {"after": forward, "diff_dst": diff, "dst": saved}
        backward = trial.run("softmax_backward", ENGINE, number, src, dst, dst, axis, **given)
        trial.compare(backward, "diff_src", src, *getattr(tw.backward, name)(diff.ours, src.ours, axis, dst=dst.ours))


def _norm(trial, kind, src, channels, stats_shape, settings=(), arguments=(), variant=None):
    """`settings` are oneDNN's and `arguments` are tilewright's. `variant` is one of oneDNN's flags."""
    is_rms, is_batch = variant == "rms_norm", kind == "batch"
    name, eps = variant if is_rms else f"{kind}_norm", trial.choose(1e-5, 0.25)
    is_global = trial.chance(0.3) or (is_batch and is_integer(src.dtype))
    trains = not is_integer(src.dtype) and trial.chance()
    dst = trial.like(src, None if trains or is_batch else trial.choose(*TYPES))
    given = {"src": src} | {
        key: trial.tensor((channels,)) for key in ("scale", "shift")[: 2 - is_rms] if trial.chance()
    }
    stats = {"mean": trial.tensor(stats_shape), "variance": trial.tensor(stats_shape, low=0.5)}
    stats = {"variance": stats["variance"]} if is_rms else stats
    names = (
        ["use_global_stats"] * is_global + [f"use_{key}" for key in given if key != "src"] + [variant] * bool(variant)
    )
    tail = (*settings, c_float(eps), sum(CONSTANTS[flag] for flag in names))
    trial.story += names
    operands, keywords = {key: tensor.ours for key, tensor in given.items()}, {"eps": eps}
    if is_global:
        keywords |= {"mean_square" if is_rms else key: tensor.ours for key, tensor in stats.items()}
    out, other = dst.ours if trains or is_batch else _scaled_result(trial, dst), None
    if variant == "fuse_norm_add_relu":
        other = trial.like(src)
    if is_batch and variant:
        trial.keywords["post"] = [*([tw.post.binary(other.ours, "add")] if other else []), "relu"]
    purpose = FORWARD_TRAINING if trains else FORWARD_INFERENCE
    inputs = given | (stats if is_global else {}) | {"src_1": other}
    forward = trial.run(f"{kind}_normalization_forward", ENGINE, purpose, src, dst, *tail, **inputs)

    x, *_ = operands.values()
    parameters = {key: value for key, value in operands.items() if key != "src"} | keywords | trial.keywords
    result, *found = getattr(tw, name)(x, *arguments, return_stats=True, out=out, **parameters)
    gain = eps**-0.5 if np.prod(src.shape) <= 4 * np.prod(stats_shape) else 1  # a few equal values have no variance
    trial.compare(forward, "dst", dst, result, size=gain)
    if not trains:
        return
    for (key, tensor), ours in zip(stats.items(), found, strict=True):
        trial.compare(forward, key, tensor, ours)
    values = trial.values(src.shape, src.dtype)
    if is_batch and variant:  # the sides may round a value near ReLU's corner to either side of it
        values[(np.asarray(result) > 0) != (forward.read("dst", dst) > 0)] = 0
    diff, head = Tensor(values, src.tag), (ENGINE, CONSTANTS["backward" if len(given) > 1 else "backward_data"])
    backward = trial.run(f"{kind}_normalization_backward", *head, src, dst, src, *tail, after=forward, diff_dst=diff)
    gradients = getattr(tw.backward, name)(diff.ours, x, *arguments, **parameters)
    for (key, tensor), ours in zip(given.items(), gradients):
        if is_rms and key == "src" and not is_global:
            _compare_rms_gradient(trial, backward, src, diff, given.get("scale"), eps, ours)
        else:
            trial.compare(backward, f"diff_{key}", tensor, ours, size=4 * gain)


def _compare_rms_gradient(trial, backward, src, diff, scale, eps, ours):
    """Quirk: oneDNN subtracts the mean of the scaled gradient, as for a layer norm. That term is put back."""
    scaled = diff.values.astype(float) * (scale.values if scale else 1)
    term = scaled.mean(-1, keepdims=True) / np.sqrt(np.square(src.values.astype(float)).mean(-1, keepdims=True) + eps)
    theirs, size = backward.read("diff_src", src) + term, abs(term).max()
    trial.agree("diff_src", np.asarray(ours), theirs, src.dtype, inner=src.dtype, size=max(size, 1))


def batch_norm(trial):
    shape, variant = trial.shape(2), trial.choose(None, None, "fuse_norm_relu", "fuse_norm_add_relu")
    src = trial.tensor(shape, trial.choose(*FLOATS, "s8"), trial.tag(len(shape)))
    _norm(trial, "batch", src, shape[1], shape[1:2], variant=variant)


def layer_norm(trial):
    shape = (*trial.sizes(trial.size(4), 3), trial.channels())
    src = trial.tensor(shape, trial.choose(*TYPES), trial.tag(len(shape), blocked=False))
    _norm(trial, "layer", src, shape[-1], shape[:-1], settings=[None], variant=trial.choose(None, "rms_norm"))


def group_norm(trial):
    """Without a spatial axis, oneDNN writes outside its buffers."""
    (batch, channels, *space), groups = trial.shape(3), trial.size(4)
    src = trial.tensor(
        (batch, channels * groups, *space), trial.choose(*TYPES), trial.tag(2 + len(space), blocked=False)
    )
    _norm(trial, "group", src, channels * groups, (batch, groups), [c_int64(groups)], [groups])


def lrn(trial):
    """oneDNN can crash on a window of one element, which the sizes 1 and 2 give."""
    algorithm, shape, size = (
        trial.choose("across_channels", "within_channel"),
        trial.shape(3),
        trial.choose(*range(3, 8)),
    )
    keywords = {"alpha": trial.choose(1e-4, 0.5, 2), "beta": trial.choose(0.75, 0.5, 1.25), "k": trial.choose(1, 2)}
    number, tail = CONSTANTS[f"lrn_{algorithm}"], (c_int64(size), *map(c_float, keywords.values()))
    keywords["across_channels"] = algorithm == "across_channels"
    src = trial.tensor(shape, trial.choose(*FLOATS), trial.tag(len(shape)))
    forward = trial.run("lrn_forward", ENGINE, FORWARD_TRAINING, number, src, src, *tail, src=src)
    trial.compare(forward, "dst", src, tw.lrn(src.ours, size, **keywords))
    diff = trial.like(src)
    backward = trial.run("lrn_backward", ENGINE, number, src, src, src, *tail, after=forward, diff_dst=diff)
    [ours] = tw.backward.lrn(diff.ours, src.ours, size, **keywords)
    trial.compare(backward, "diff_src", src, ours, inner=src.dtype)  # oneDNN's workspace has src's type


def reduce(trial):
    norms = (f"norm_lp_{end}" for end in ("max", "sum", "power_p_max", "power_p_sum"))
    algorithm, shape = trial.choose("max", "min", "sum", "mul", "mean", *norms), trial.shape()
    while (kept := trial.broadcast(shape)) == shape:
        shape = trial.shape()
    is_norm, axes = algorithm.startswith("norm"), [axis for axis, size in enumerate(kept) if size == 1]
    p, eps = (trial.choose(1, 2, 3, 1.5), trial.choose(0, 0.5, 40)) if is_norm else (2, 0)
    limits = {"low": 7 / 8, "high": 9 / 8} if algorithm == "mul" else {}
    types = FLOATS if is_norm or algorithm == "mul" else TYPES
    src = trial.tensor(shape, trial.choose(*types), trial.tag(len(shape)), **limits)
    dst = trial.tensor(kept, trial.choose(src.dtype, "f32"))
    trial.post(dst, "eltwise binary select sum")
    number = CONSTANTS[f"reduction_{algorithm}"]
    forward = trial.run("reduction", ENGINE, number, src, dst, c_float(p), c_float(eps), src=src, dst=dst)
    ours = tw.reduce(src.ours, algorithm, axes, keepdims=True, p=p, eps=eps, out=dst.ours, **trial.keywords)
    trial.compare(forward, "dst", dst, ours)

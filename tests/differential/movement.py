"""Pooling, resampling, shuffle and concat."""

from ctypes import c_int64

import tilewright as tw
from benchmarks.backends import dnnl
from benchmarks.backends.dnnl import ARGUMENTS, CONSTANTS, ENGINE, FORWARD_INFERENCE, FORWARD_TRAINING

from .elementwise import descs
from .products import Window
from .trial import TYPES, is_integer

__all__ = ["concat", "pool", "resample", "shuffle"]


def _both_ways(trial, kind, src, dst_shape, head, tail, ours, post_ops=None):
    """`ours` is a function's name, its arguments after `src`, and its keywords."""
    trains, (name, arguments, keywords) = not is_integer(src.dtype) and trial.chance(), ours
    dst = trial.tensor(dst_shape, src.dtype if trains or not post_ops else trial.choose(src.dtype, *TYPES), src.tag)
    if post_ops and not trains:
        trial.post(dst, post_ops)
    purpose = FORWARD_TRAINING if trains else FORWARD_INFERENCE
    forward = trial.run(f"{kind}_forward", ENGINE, purpose, *head, src, dst, *tail, src=src, dst=dst)
    trial.compare(
        forward, "dst", dst, getattr(tw, name)(src.ours, *arguments, out=dst.ours, **keywords, **trial.keywords)
    )
    if trains:
        diff = trial.like(dst)
        backward = trial.run(f"{kind}_backward", ENGINE, *head, src, dst, *tail, after=forward, diff_dst=diff)
        [gradient] = getattr(tw.backward, name)(diff.ours, src.ours, *arguments, **keywords)
        trial.compare(backward, "diff_src", src, gradient)


def pool(trial):
    """The data has many ties, so the gradient shows which maximum wins."""
    algorithm = trial.choose("max", "avg_include_padding", "avg_exclude_padding")
    window, outer = Window(trial, trial.size(3)), trial.shape(2, 2)
    # A window of padding alone has no maximum or mean. oneDNN refuses to count the taps of one that may be such.
    while window.has_empty() or ("exclude" in algorithm and any(map(int.__gt__, window.dilation, window.wide))):
        window = Window(trial, len(window.taps))
    src = trial.tensor((*outer, *window.wide), trial.choose(*TYPES), trial.tag(2 + len(window.wide)))
    stride, *rest = window.arguments
    head, tail = [CONSTANTS[f"pooling_{algorithm}"]], (stride, dnnl.dims(window.taps), *rest)
    ours = "pool", (algorithm, window.taps), window.keywords
    _both_ways(trial, "pooling", src, (*outer, *window.narrow), head, tail, ours, "eltwise binary select")


def resample(trial):
    algorithm, shape = trial.choose("nearest", "linear"), trial.shape(3)
    src, size = trial.tensor(shape, trial.choose(*TYPES), trial.tag(len(shape))), trial.sizes(len(shape) - 2, 9)
    head, ours = (CONSTANTS[f"resampling_{algorithm}"], None), ("resample", (size, algorithm), {})
    _both_ways(trial, "resampling", src, (*shape[:2], *size), head, (), ours, "eltwise binary select sum")


def shuffle(trial):
    shape, (groups, group_size) = list(trial.shape()), trial.sizes(2, 6)
    shape[axis := trial.choose(*range(len(shape)))] = groups * group_size
    src = trial.tensor(shape, trial.choose(*TYPES, "s32"), trial.tag(len(shape)))
    _both_ways(trial, "shuffle", src, shape, (), (axis, c_int64(group_size)), ("shuffle", (groups, axis), {}))


def concat(trial):
    shape, dtype = trial.shape(), trial.choose(*TYPES, "s32")
    axis, lengths = trial.choose(*range(len(shape))), [trial.channels() for _ in range(trial.size(4))]
    *srcs, dst = (
        trial.tensor((*shape[:axis], length, *shape[axis + 1 :]), each, trial.tag(len(shape)))
        for length, each in [*((length, dtype) for length in lengths), (sum(lengths), trial.choose(dtype, *TYPES))]
    )
    numbered = enumerate(srcs, ARGUMENTS["multiple_src"])
    operands = [trial.maybe_scaled(number, src) if trial.chance(0.3) else src.ours for number, src in numbered]
    forward = trial.run("concat", ENGINE, dst, len(srcs), axis, descs(srcs), srcs=srcs)
    trial.compare(forward, "dst", dst, tw.concat(operands, axis, out=dst.ours))

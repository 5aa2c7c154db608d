"""Eltwise, binary, PReLU, sum and reorder."""

from ctypes import c_float, c_void_p

import numpy as np

import tilewright as tw
from benchmarks.backends.dnnl import ARGUMENTS, CONSTANTS, ENGINE, FORWARD_TRAINING

from .trial import ARITHMETIC, BYTES, COMPARISONS, FLOATS, SMOOTH, TYPES, Tensor, is_integer

__all__ = ["binary", "eltwise", "prelu", "reorder", "sum"]

_POSITIVE = {"log": ((0, 0),), "sqrt": ((0, 0),), "pow": ((2, 0.5), (-1, -1), (0.5, 1.5), (3, 0), (1, 2), (2, 1))}
_ELTWISE = SMOOTH | _POSITIVE | {"exp": ((0, 0),), "round": ((0, 0),)}


def eltwise(trial):
    """The data lands on the corners of ReLU, the clips and the hard functions, where the gradient is a convention."""
    algorithm, shape = trial.choose(*_ELTWISE), trial.shape()
    alpha, beta = trial.choose(*_ELTWISE[algorithm])
    dtype = trial.choose(*FLOATS, *(*BYTES, "s32") * (algorithm in ("relu", "linear", "clip")))
    dtype = "f32" if algorithm == "round" else dtype
    trains = not is_integer(dtype) and algorithm != "round" and trial.chance()
    twin = f"eltwise_{algorithm}_use_dst_for_bwd"
    reads_dst = trains and twin in CONSTANTS and alpha >= 0 and trial.chance()
    src = trial.tensor(shape, dtype, trial.tag(len(shape)), low=1 / 8 if algorithm in _POSITIVE else -4, high=4)
    dst, settings = trial.like(src), (c_float(alpha), c_float(beta))
    if not trains:
        trial.post(dst, "binary select")
        trial.drop_out(dst)
    number = CONSTANTS[twin if reads_dst else f"eltwise_{algorithm}"]
    forward = trial.run("eltwise_forward", ENGINE, FORWARD_TRAINING, number, src, dst, *settings, src=src)
    trial.compare(forward, "dst", dst, tw.eltwise(src.ours, algorithm, alpha, beta, out=dst.ours, **trial.keywords))
    if trains:
        diff, saved = trial.like(dst), {"dst": dst.ours} if reads_dst else {}
        backward = trial.run("eltwise_backward", ENGINE, number, src, dst, src, *settings, after=forward, diff_dst=diff)
        [ours] = tw.backward.eltwise(diff.ours, src.ours, algorithm, alpha, beta, **saved)
        trial.compare(backward, "diff_src", src, ours, inner=dtype if reads_dst else "f32")


def binary(trial):
    algorithm, shape = trial.choose(*ARITHMETIC, *COMPARISONS, "select"), trial.shape()
    shapes = [trial.broadcast(shape) if trial.chance(odds) else shape for odds in (0.2, 0.6)]
    tag, types = trial.tag(len(shape)), [trial.choose(*TYPES) for _ in range(3)]
    a = trial.tensor(shapes[0], types[0], tag if shapes[0] == shape else None)
    values = trial.values(shapes[1], types[1])
    values[(values == 0) & (algorithm == "div")] = 1
    b = Tensor(values, tag if shapes[1] == shape else None)
    dst = trial.tensor(np.broadcast_shapes(*shapes), types[2], a.tag)
    trial.story.append(b.shape)
    operands = [trial.maybe_scaled(name, x) if trial.chance(0.3) else x.ours for name, x in (("src", a), ("src_1", b))]
    trial.post(dst, "eltwise binary sum")
    condition = trial.condition(dst.shape) if algorithm == "select" else None
    given = {"src": a, "src_1": b, "src_2": condition, "dst": dst}
    forward = trial.run("binary_v2", ENGINE, CONSTANTS[f"binary_{algorithm}"], *given.values(), **given)
    function, *arguments = (tw.select, condition.ours, *operands) if condition else (tw.binary, *operands, algorithm)
    trial.compare(forward, "dst", dst, function(*arguments, out=dst.ours, **trial.keywords))


def prelu(trial):
    shape, dtype = trial.shape(), trial.choose(*TYPES)
    src = trial.tensor(shape, dtype, trial.tag(len(shape)))
    weights, dst = trial.tensor(trial.broadcast(shape), trial.choose("f32", dtype)), trial.like(src)
    forward = trial.run("prelu_forward", ENGINE, FORWARD_TRAINING, src, weights, dst, src=src, weights=weights)
    trial.compare(forward, "dst", dst, tw.prelu(src.ours, weights.ours, out=dst.ours))
    if not is_integer(dtype) and src.memory.buffer.nbytes == src.values.nbytes:  # oneDNN zeroes a padded diff_src
        diff = trial.like(dst)
        backward = trial.run("prelu_backward", ENGINE, src, weights, src, weights, dst, after=forward, diff_dst=diff)
        ours = tw.backward.prelu(diff.ours, src.ours, weights.ours)
        trial.compare(backward, "diff_src", src, ours[0])
        trial.compare(backward, "diff_weights", weights, ours[1])


def descs(tensors):
    return (c_void_p * len(tensors))(*(tensor._as_parameter_ for tensor in tensors))


def sum(trial):
    shape, dtype = trial.shape(), trial.choose(*TYPES)
    srcs = [trial.tensor(shape, dtype, trial.tag(len(shape))) for _ in range(trial.size(5))]
    dst, scales = trial.like(srcs[0], trial.choose(*TYPES)), trial.values(len(srcs), "f32").tolist()
    factors = (c_float * len(srcs))(*scales)
    forward = trial.run("sum", ENGINE, dst, len(srcs), factors, descs(srcs), srcs=srcs)
    trial.compare(forward, "dst", dst, tw.sum([src.ours for src in srcs], scales, out=dst.ours))


def reorder(trial):
    """The values reach past the integers' ranges, and fall on ties."""
    shape, packed = trial.shape(), ("f4_e2m1", "s4", "u4")
    types = *TYPES, "s32", "f8_e5m2", "f8_e4m3", *packed
    src_type, dst_type = trial.choose(*types), trial.choose(*types)
    if is_packed := src_type in packed or dst_type in packed:
        shape = (*shape[:-1], 2 * shape[-1])
        src_type, dst_type = ("f32", dst_type) if dst_type in packed else (src_type, "f32")  # oneDNN garbles the rest
    weights = {2: ["AB16b16a"], 3: ["ABc8b16a2b"], 4: ["ABcd8b16a2b", "cdba", "Acdb16a"], 5: ["aBCde8c8b", "decab"]}
    tags = [None if is_packed else trial.choose(trial.tag(len(shape)), *weights.get(len(shape), ())) for _ in range(2)]
    reach = trial.choose(2, 8, 300) if "f8" not in dst_type else 8
    src, dst = trial.tensor(shape, src_type, tags[0], low=-reach, high=reach), trial.tensor(shape, dst_type, tags[1])
    operand, out = src.ours, dst.ours
    if trial.chance() and not is_packed:
        axis = trial.size(len(shape), 0)  # oneDNN misreads a mask with a gap in it
        varying = [size if place == axis else 1 for place, size in enumerate(shape)]
        operand, out = trial.maybe_scaled("src", src, varying, ()), trial.maybe_scaled("dst", dst, varying, ())
    if trial.chance(0.3) and not is_packed:
        trial.attributes.append("sum", c_float(0.5), 0, 0)
        trial.keywords["post"] = [tw.post.sum(0.5)]
    forward = trial.run("reorder", src, ENGINE, dst, ENGINE, src=src, dst=dst)
    trial.compare(forward, "dst", dst, tw.reorder(operand, out=out, **trial.keywords))
    if isinstance(dst.ours, tw.Memory) and np.array_equal(np.asarray(dst.ours, np.float32), forward.read("dst", dst)):
        theirs = forward.memories[ARGUMENTS["dst"]].buffer.view(dst.values.dtype)
        np.testing.assert_array_equal(np.frombuffer(dst.ours.buffer, theirs.dtype), theirs, "with the padding")

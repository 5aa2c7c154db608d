"""Convolution, deconvolution, inner product and matmul."""

from ctypes import c_int64

import ml_dtypes
import numpy as np
import scipy.sparse

import tilewright as tw
from benchmarks.backends import dnnl
from benchmarks.backends.dnnl import CONSTANTS, ENGINE, FORWARD_INFERENCE, FORWARD_TRAINING

from .trial import BYTES, FLOATS, Tensor, is_integer, plain

__all__ = [
    "conv",
    "deconv",
    "depthwise_post_op",
    "inner_product",
    "matmul",
    "matmul_compressed",
    "matmul_mx",
    "matmul_sparse",
]

POST_OPS = "eltwise binary comparison select sum prelu"


class Window:
    def __init__(self, trial, rank):
        self.taps, self.stride, self.dilation = (trial.sizes(rank, most) for most in (3, 3, trial.size(3)))
        self.extent = [(taps - 1) * gap + 1 for taps, gap in zip(self.taps, self.dilation)]
        self.padding = [trial.sizes(2, extent - 1, 0) for extent in self.extent]
        room = [extent - sum(pair) for extent, pair in zip(self.extent, self.padding)]
        self.wide = [max(least, 1) + trial.size(12 // rank, 0) for least in room]
        self.narrow, self.spare = zip(
            *((1 + (n - m) // s, (n - m) % s) for n, m, s in zip(self.wide, room, self.stride))
        )
        self.keywords = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        self.arguments = [*map(dnnl.dims, (self.stride, [gap - 1 for gap in self.dilation], *zip(*self.padding)))]
        trial.story.append(self.keywords)

    def has_empty(self):
        """Whether some window meets padding alone."""
        axes = zip(self.wide, self.narrow, self.taps, self.stride, self.dilation, self.padding)
        return any(
            not any(0 <= place * stride + tap * gap - before < size for tap in range(taps))
            for size, places, taps, stride, gap, (before, _) in axes
            for place in range(places)
        )


def _types(trial):
    """Of src, weights, bias and dst, and whether to take gradients."""
    if trial.chance(0.35):
        return trial.choose(*BYTES), "s8", trial.choose("f32", "s32"), trial.choose("f32", "bf16", "s32", *BYTES), False
    dtype, trains = trial.choose(*FLOATS), trial.chance()
    return dtype, dtype, trial.choose("f32", dtype), dtype if trains else trial.choose("f32", dtype), trains


def _layer(trial, kind, shapes, head=(), window=(), as_ours=lambda weights: weights, **keywords):
    """`shapes` are oneDNN's, and `as_ours` arranges its weights, or their scales, as tilewright's."""
    *types, trains = _types(trial)
    tag = trial.tag(len(shapes[0]), blocked=trial.chance()) if trial.chance(0.7) else "any"
    if kind == "deconvolution" and is_integer(types[0]) and tag == plain(len(shapes[0])):
        tag = "any"  # oneDNN can be wrong with channels first, and right on the same values with channels last
    tags = tag, "any", None, tag if len(shapes[2]) > 2 else "ab"
    src, weights, bias, dst = map(trial.tensor, (*shapes[:2], shapes[2][1:2], shapes[2]), types, tags)
    bias = bias if trial.chance(0.7) else None
    name = kind.removesuffix("olution")
    operands, out = [src.ours, as_ours(weights.values), bias and bias.ours], dst.ours
    if is_integer(src.dtype):
        points = (None, None) if name == "inner_product" else [_per_channel(trial, x) for x in (src, dst)]
        is_faulty = (name, src.dtype) == ("deconv", "s8")  # in oneDNN, under a zero point, and it has no reference
        operands[0] = trial.maybe_scaled("src", src, zero_point=None if is_faulty else points[0])
        out = trial.maybe_scaled("dst", dst, zero_point=points[1])
        if trial.chance(0.7):
            outer = 1 + len(weights.shape) - len(src.shape)
            scale = trial.scales((*weights.shape[:outer], *[1] * (len(src.shape) - 1)))
            mask = 2**outer - 1
            trial.attributes.set("scales_mask", dnnl.WEIGHTS, mask)
            trial.attributes.memories[dnnl.SCALES | dnnl.WEIGHTS] = dnnl.Memory.of(scale.ravel())
            operands[1] = tw.Quantized(operands[1], as_ours(scale))
    if not trains:
        trial.post(dst, POST_OPS)
    given = {"src": src, "weights": weights, "bias": bias, "dst": dst}
    purpose = FORWARD_TRAINING if trains else FORWARD_INFERENCE
    forward = trial.run(f"{kind}_forward", ENGINE, purpose, *head, *given.values(), *window, **given)
    trial.compare(forward, "dst", dst, getattr(tw, name)(*operands, out=out, **keywords, **trial.keywords))
    if trains:
        diff, start = trial.like(dst), (ENGINE, *head)
        data = trial.run(f"{kind}_backward_data", *start, src, weights, dst, *window, after=forward, diff_dst=diff)
        rest = trial.run(f"{kind}_backward_weights", *start, *given.values(), *window, after=forward, diff_dst=diff)
        ours = getattr(tw.backward, name)(diff.ours, *operands, **keywords)
        trial.compare(data, "diff_src", src, ours[0])
        trial.agree("diff_weights", np.asarray(ours[1]), as_ours(rest.read("diff_weights", weights)), weights.dtype)
        if bias:
            trial.compare(rest, "diff_bias", bias, ours[2])


def _per_channel(trial, tensor):
    return (1, tensor.shape[1], *[1] * (len(tensor.shape) - 2)) if trial.chance(0.3) else ()


def _grouped(trial, is_transposed):
    window, batch, groups = Window(trial, trial.size(3)), trial.size(2), trial.choose(1, 1, 2, 3, 16)
    inputs, outputs = (trial.channels(), trial.channels()) if groups < 16 else (1, trial.size(2))
    spaces = (window.narrow, window.wide) if is_transposed else (window.wide, window.narrow)
    weights = (*[groups][: groups > 1], outputs, inputs, *window.taps)
    return window, groups, ((batch, groups * inputs, *spaces[0]), weights, (batch, groups * outputs, *spaces[1]))


def conv(trial):
    window, groups, shapes = _grouped(trial, is_transposed=False)
    algorithm = trial.choose("direct", "auto")

    def as_ours(weights):
        return weights.reshape(-1, *weights.shape[1 - len(shapes[0]) :])

    head, keywords = [CONSTANTS[f"convolution_{algorithm}"]], window.keywords | {"algorithm": algorithm}
    _layer(trial, "convolution", shapes, head, window.arguments, as_ours, groups=groups, **keywords)


def deconv(trial):
    window, groups, shapes = _grouped(trial, is_transposed=True)

    def as_ours(weights):
        swapped = weights.reshape(groups, *weights.shape[-len(shapes[0]) :]).swapaxes(1, 2)
        return swapped.reshape(-1, *swapped.shape[2:])

    head, keywords = [CONSTANTS["deconvolution_direct"]], window.keywords | {"output_padding": window.spare}
    _layer(trial, "deconvolution", shapes, head, window.arguments, as_ours, groups=groups, **keywords)


def inner_product(trial):
    src, outputs = trial.shape(2), trial.channels()
    _layer(trial, "inner_product", (src, (outputs, *src[1:]), (src[0], outputs)))


def depthwise_post_op(trial):
    batch, inputs, outputs, space = trial.size(2), trial.channels(), trial.channels(), trial.sizes(2, 9, 3)
    dtype, (taps, before), stride = trial.choose("f32", "bf16"), trial.choose((3, 1), (5, 2), (3, 0)), trial.size(2)
    src, weights = (
        trial.tensor((batch, inputs, *space), dtype, "acdb"),
        trial.tensor((outputs, inputs, 1, 1), dtype, "any"),
    )
    between = trial.tensor((batch, outputs, *space), dtype, "acdb")
    dst = trial.tensor((batch, outputs, *(-(-size // stride) for size in space)), dtype)
    second, bias = trial.tensor((outputs, 1, 1, taps, taps), dtype), trial.tensor((outputs,))
    trial.post(between, "eltwise")
    types = (dnnl.TYPES[name] for name in (dtype, "f32", dtype))
    trial.attributes.append("dw", *types, *map(c_int64, (taps, stride, before)))
    window = map(dnnl.dims, ([1, 1], [0, 0], [0, 0], [0, 0]))
    head = ENGINE, FORWARD_INFERENCE, CONSTANTS["convolution_direct"]
    given = {"src": src, "weights": weights, "depthwise": [second, bias]}
    forward = trial.run("convolution_forward", *head, src, weights, None, between, *window, **given)
    padding = [(before, max(0, (n - 1) * stride + taps - before - size)) for n, size in zip(dst.shape[2:], space)]
    step = tw.post.depthwise(second.values[:, 0], bias.ours, stride=stride, padding=padding)
    ours = tw.conv(src.ours, weights.ours, post=[*trial.keywords["post"], step])
    trial.compare(forward, "dst", dst, ours, inner=dtype)


def _matrices(trial, types, depth):
    batch, rows, columns = trial.sizes(trial.size(2, 0), 3), trial.size(20), trial.choose(1, 2, 6, 16, 34, 70)
    left, right = (trial.broadcast(batch) if trial.chance(0.3) else batch for _ in range(2))
    shapes = (*left, rows, depth), (*right, depth, columns), (*np.broadcast_shapes(left, right), rows, columns)
    axes = plain(len(batch) + 2)
    tags = [trial.choose(axes, axes, axes[:-2] + axes[:-3:-1]) if "4" not in dtype else axes for dtype in types[:2]]
    return map(trial.tensor, shapes, types, (*tags, axes))


def _matmul(trial, src, weights, dst, operands, bias_type="f32"):
    bias = trial.tensor(trial.broadcast(dst.shape), bias_type) if trial.chance() else None
    out = trial.maybe_scaled("dst", dst, zero_point=()) if trial.chance(0.4) else dst.ours
    trial.post(dst, POST_OPS)
    given = {"src": src, "weights": weights, "bias": bias, "dst": dst}
    forward = trial.run("matmul", ENGINE, *given.values(), **given)
    trial.compare(forward, "dst", dst, tw.matmul(*operands, bias and bias.ours, out=out, **trial.keywords))


def matmul(trial):
    """Quirk: with nothing to sum over, oneDNN leaves dst as it is. So the depth is never 0."""
    src_type, weights_type, bias_type, dst_type, _ = _types(trial)
    if trial.chance(0.15):
        src_type, weights_type = (trial.choose("f8_e5m2", "f8_e4m3") for _ in range(2))
        bias_type, dst_type = "f32", trial.choose(*FLOATS)
    src, weights, dst = _matrices(trial, (src_type, weights_type, dst_type), trial.size(70))
    per_column = (*[1] * (len(dst.shape) - 1), dst.shape[-1])
    operands = src.ours, weights.ours
    if is_integer(src_type) or trial.chance(0.3):
        shape = per_column if trial.chance() else ()
        operands = trial.maybe_scaled("src", src, (), ()), trial.maybe_scaled("weights", weights, shape, ())
    else:
        trial.drop_out(dst)
    _matmul(trial, src, weights, dst, operands, bias_type)


def matmul_compressed(trial):
    """Narrow weights, with scales and zero points for groups along the summed axis."""
    src_type, weights_type = trial.choose(*FLOATS, *BYTES), trial.choose(*BYTES, "s4", "u4", "f4_e2m1", "f8_e4m3")
    group, groups = trial.choose(32, 64), trial.size(3)
    types = src_type, weights_type, "f32" if is_integer(src_type) else trial.choose("f32", src_type)
    src, weights, dst = _matrices(trial, types, group * groups)
    ones, columns = [1] * (len(dst.shape) - 2), dst.shape[-1]
    trial.plainest |= "4" in weights_type and columns % 8 != 0  # its AVX2 kernel can meet an illegal instruction there
    shapes = (), (*ones, 1, columns), (*ones, groups, columns), (*ones, groups, columns)
    scale, zero_point = trial.scales(trial.choose(*shapes)), trial.values(trial.choose(*shapes), "s32")
    if scale.size > 1:  # oneDNN takes these types for no single value
        scale = trial.scales(scale.shape, trial.choose("f32", "bf16", "f16", "e8m0"))
    if zero_point.size > 1:
        zero_point = trial.values(zero_point.shape, trial.choose("s32", *BYTES, "s4", "u4"))
    zero_point = zero_point if is_integer(weights_type) and trial.chance() else None
    operands = [src.ours, trial.quantized("weights", weights, scale, zero_point)]
    if is_integer(src_type):
        operands[0] = trial.maybe_scaled("src", src, trial.choose((), (*ones, src.shape[-2], groups)))
    else:
        trial.attributes.set("fpmath_mode_v2", CONSTANTS["fpmath_mode_strict"], True)
    _matmul(trial, src, weights, dst, operands)


def matmul_mx(trial):
    """The result's scales come from its values. Quirk: oneDNN overflows where tilewright saturates."""
    dtype, rows, groups, depth = trial.choose("f8_e4m3", "f8_e5m2", "f4_e2m1"), *trial.sizes(2, 4), trial.size(40)
    src, weights = trial.tensor((rows, depth), "f32"), trial.tensor((depth, 32 * groups), "f32")
    dst, scale = trial.tensor((rows, 32 * groups), dtype), Tensor(trial.scales((rows, groups), "e8m0"))
    mode = dnnl.TYPES["e8m0"], False, CONSTANTS["quantization_mode_dynamic_mx"]
    trial.attributes.set("scales_v3", dnnl.DST, 3, 2, dnnl.dims([1, 32]), *mode)
    trial.attributes.memories[dnnl.SCALES | dnnl.DST] = scale.memory
    forward = trial.run("matmul", ENGINE, src, weights, None, dst, src=src, weights=weights)
    ours = tw.quantize(tw.matmul(src.ours, weights.ours, dtype="f32"), dtype, group=(1, 32), scale_dtype="e8m0")
    np.testing.assert_array_equal(ours.scale.view(np.uint8), scale.values.view(np.uint8))
    values, theirs = np.asarray(ours.values).astype(np.float32), forward.read("dst", dst)
    largest = np.copysign(float(ml_dtypes.finfo(dst.values.dtype).max), values)
    trial.agree("dst", values, np.where(np.isfinite(theirs), theirs, largest), dtype)


def matmul_sparse(trial):
    (rows, depth, columns), side = trial.sizes(3, 40), trial.choose(dnnl.SRC, dnnl.WEIGHTS)
    shapes = {dnnl.SRC: (rows, depth), dnnl.WEIGHTS: (depth, columns), dnnl.DST: (rows, columns)}
    operands = {argument: trial.values(shape, "f32") for argument, shape in shapes.items()}
    operands[side] *= trial.rng.random(shapes[side]) < trial.choose(0.05, 0.5)
    operands[side][0, 0] = 1
    operands[side] = getattr(scipy.sparse, f"{trial.choose('csr', 'coo')}_array")(operands[side])
    memories = {n: dnnl.Memory.sparse(x) if n == side else dnnl.Memory.of(x) for n, x in operands.items()}
    src, weights, dst = (memory.desc for memory in memories.values())
    dnnl.Primitive("matmul", ENGINE, src, weights, None, dst, None, plainest=trial.plainest).run(memories)
    trial.agree("dst", tw.matmul(operands[dnnl.SRC], operands[dnnl.WEIGHTS]), operands[dnnl.DST], "f32")

"""Seeded random problems, of sizes that real networks have, for the hunt for slow corners."""

import math
import random
from dataclasses import replace

from benchmarks.problems import shapes
from benchmarks.problems.passes import Pass
from benchmarks.problems.products import Conv, Problem
from benchmarks.problems.tensors import Tensor

FLOATS, BYTES = ("f32", "f32", "f32", "bf16", "f16"), ("u8", "s8")
ACTIVATIONS = "relu", "relu", "gelu_erf", "gelu_tanh", "tanh", "logistic", "mish"
FLOPS, ELEMENTS = (2e6, 6e8), (2e4, 3e6)  # from some microseconds to some milliseconds


def problem(seed: int) -> Problem | Pass:
    """Its name starts with the seed."""
    draw = _Draw(seed)
    kind = draw.choice([*[_conv] * 5, *[_matmul] * 4, _conv_gradient, *_PASSES])
    while True:
        found = kind(draw)
        tensors = found.tensors.values() if isinstance(found, Pass) else (found.src, found.weights, found.dst)
        elements = max(math.prod(tensor.shape) for tensor in tensors)
        if elements <= ELEMENTS[1] and (
            FLOPS[0] <= found.flops <= FLOPS[1] or (not found.flops and ELEMENTS[0] <= elements)
        ):
            return replace(found, name=f"#{seed} {found.name}")


class _Draw(random.Random):
    def size(self, least: int, most: int) -> int:
        """As likely to be small as to be large."""
        return int(math.exp(self.uniform(math.log(least), math.log(most + 1))))

    def width(self, most: int) -> int:
        """Mostly round."""
        return self.size(1, most // 16) * 16 if self.random() < 0.7 else self.size(3, most)

    def images(self, dtype: str) -> Tensor:
        shape = self.choice((1, self.size(1, 32))), self.width(512), *[self.size(7, 128)] * 2
        return Tensor(shape, dtype, channels_last=self.random() < 0.6)

    def rows(self, dtype: str) -> Tensor:
        return Tensor((self.size(4, 8192), self.width(4096)), dtype)

    def either(self, dtype: str) -> Tensor:
        return self.choice((self.images, self.rows))(dtype)

    def post(self) -> tuple[str, ...]:
        return (self.choice(ACTIVATIONS),) if self.random() < 0.5 else ()


def _text(*parts: object) -> str:
    def word(part: object) -> str:
        if isinstance(part, Tensor):
            return f"{'x'.join(map(str, part.shape))}:{part.dtype}{':nhwc' * part.channels_last}"
        return str(part)

    return " ".join(word(part) for part in parts if part)


def _finished(draw: _Draw, found: Problem, *words: object) -> Problem:
    found = shapes.typed(replace(found, post=draw.post()), draw.choice((*FLOATS, "int8", "int8")))
    if draw.random() < 0.25:
        found = replace(
            found, addend=replace(found.dst, scale=None, dtype="f32" if found.dst.scale else found.dst.dtype)
        )
    name = _text(found.name, found.src, found.weights, *words, found.addend and "add", *found.post)
    return replace(found, name=name)


def _layer(draw: _Draw, src: Tensor, groups: int = 1) -> Conv:
    kernel = draw.choice((1, 1, 3, 3, 3, 5, 7) if groups == 1 else (3, 3, 5, 7))
    channels = src.shape[1] if groups > 1 else draw.width(512)
    stride, padding = draw.choice((1, 1, 2)), draw.choice((kernel // 2, kernel // 2, 0))
    return shapes.layer("conv", src.shape, channels, kernel, stride, padding, groups)


def _conv(draw: _Draw) -> Problem:
    src = draw.images("f32")
    groups = draw.choice((1, 1, 1, 1, src.shape[1], math.gcd(src.shape[1], draw.choice((2, 4, 8, 32)))))
    found = _layer(draw, src, groups)
    if groups == 1 and draw.random() < 0.15:
        kernel, padding = draw.choice(((2, 0), (4, 1)))
        even = (*src.shape[:2], *(side // 2 * 2 for side in src.shape[2:]))
        found = shapes.transposed(shapes.layer("deconv", even, draw.width(512), kernel, 2, padding))
    keeps_layouts = draw.random() < 0.5
    if keeps_layouts and not src.channels_last:
        found = replace(found, src=Tensor(found.src.shape), dst=Tensor(found.dst.shape))
    words = f"s{found.stride}p{found.padding}", not keeps_layouts and "any"
    return _finished(draw, replace(found, keeps_layouts=keeps_layouts), *words)


def _matmul(draw: _Draw) -> Problem:
    batch = [draw.size(2, 128)] * (draw.random() < 0.25)
    packed = not batch and draw.random() < 0.6
    found = shapes.matmul(*batch, draw.size(1, 2048), draw.width(4096), draw.width(4096), packed=packed)
    bias = Tensor((*[1] * len(batch), 1, found.dst.shape[-1])) if draw.random() < 0.5 else None
    return _finished(draw, replace(found, name="matmul", bias=bias), packed and "packed", bias and "bias")


def _conv_gradient(draw: _Draw) -> Pass:
    layer = _layer(draw, draw.images("f32"))
    name = _text("conv", layer.src, layer.weights, f"s{layer.stride}p{layer.padding}")
    return shapes.gradient(replace(layer, name=name), draw.choice(("data", "weights")))


def _pass(
    operation: str, inputs: dict[str, Tensor], dst: Tensor, post: tuple[str, ...] = (), **keywords: object
) -> Pass:
    name = _text(operation, *[*inputs.values()][:2], *(f"{k}={v}" for k, v in keywords.items()), *post)
    keywords |= {"post": list(post)} if post else {}
    return Pass(name, operation, inputs, dst, keywords, keeps_layouts=True)


def _either_way(draw: _Draw, found: Pass, *rereads: str) -> Pass:
    if found.dst.is_integer or "post" in found.keywords or draw.random() < 0.65:
        return found
    return replace(found, name=f"{found.name} backward", gradients=tuple(found.inputs), rereads=rereads)


def _eltwise(draw: _Draw) -> Pass:
    src = draw.either(draw.choice(FLOATS))
    return _either_way(draw, _pass("eltwise", {"src": src}, src, algorithm=draw.choice(ACTIVATIONS)), "src")


def _binary(draw: _Draw) -> Pass:
    src = draw.either(draw.choice((*FLOATS, *BYTES)))
    rest = (1,) * (len(src.shape) - 2)
    shape = draw.choice((src.shape, src.shape, (1, src.shape[1], *rest), (src.shape[0], 1, *src.shape[2:])))
    inputs = {"src": src, "src_1": replace(src, shape=shape)}
    return _pass("binary", inputs, src, draw.post(), algorithm=draw.choice(("add", "mul", "max")))


def _softmax(draw: _Draw) -> Pass:
    src = draw.either(draw.choice(FLOATS))
    return _either_way(draw, _pass("softmax", {"src": src}, src, axis=1), "dst")


def _norm(draw: _Draw) -> Pass:
    operation, dtype = draw.choice(("layer_norm", "rms_norm", "batch_norm", "group_norm")), draw.choice(FLOATS)
    src = draw.rows(dtype) if operation in ("layer_norm", "rms_norm") else draw.images(dtype)
    names = ("scale",) if operation == "rms_norm" else ("scale", "shift")
    keywords = {"groups": math.gcd(src.shape[1], 32)} if operation == "group_norm" else {}
    found = _pass(operation, {"src": src, **dict.fromkeys(names, Tensor(src.shape[1:2]))}, src, **keywords)
    return found if operation == "rms_norm" and dtype != "f32" else _either_way(draw, found, "src")


def _pool(draw: _Draw) -> Pass:
    src, (kernel, stride, padding) = draw.images(draw.choice((*FLOATS, *BYTES))), draw.choice(_WINDOWS)
    sides = ((side + 2 * padding - kernel) // stride + 1 for side in src.shape[2:])
    window = {"kernel": kernel, "stride": stride, "padding": padding}
    algorithm = draw.choice(("max", "max", "avg_include_padding", "avg_exclude_padding"))
    found = _pass("pool", {"src": src}, replace(src, shape=(*src.shape[:2], *sides)), algorithm=algorithm, **window)
    return _either_way(draw, found)


def _resample(draw: _Draw) -> Pass:
    src, factor = draw.images(draw.choice((*FLOATS, "u8"))), draw.choice((2, 2, 4, 1.25))
    size = tuple(int(side * factor) for side in src.shape[2:])
    algorithm = draw.choice(("nearest", "linear")) if isinstance(factor, int) else "linear"  # no ties between pixels
    return _either_way(
        draw,
        _pass("resample", {"src": src}, replace(src, shape=(*src.shape[:2], *size)), size=size, algorithm=algorithm),
    )


def _reduce(draw: _Draw) -> Pass:
    src = replace(draw.either(draw.choice(FLOATS)), channels_last=False)
    axes = tuple(range(draw.randrange(1, len(src.shape)), len(src.shape)))  # oneDNN has a kernel for the last ones only
    dst = replace(src, shape=tuple(1 if axis in axes else size for axis, size in enumerate(src.shape)))
    return _pass("reduce", {"src": src}, dst, algorithm=draw.choice(("sum", "mean", "max")), axis=axes, keepdims=True)


def _reorder(draw: _Draw) -> Pass:
    src = draw.images(draw.choice((*FLOATS, *BYTES)))
    dst = Tensor(src.shape, draw.choice((src.dtype, "f32", "bf16")), (draw.random() < 0.25) == src.channels_last)
    return replace(_pass("reorder", {"src": src}, dst), name=_text("reorder", src, "to", dst))


def _lrn(draw: _Draw) -> Pass:
    src = draw.images(draw.choice(FLOATS))
    return _either_way(draw, _pass("lrn", {"src": src}, src, size=5, alpha=1e-2, beta=0.75, k=1.0), "src")


_WINDOWS = (2, 2, 0), (3, 2, 1), (3, 1, 1), (5, 1, 2), (7, 7, 0)
_PASSES = _eltwise, _binary, _binary, _softmax, _norm, _norm, _pool, _pool, _resample, _reduce, _reorder, _lrn

"""The problems of each class."""

from dataclasses import replace
from typing import NamedTuple

from benchmarks.problems.passes import Pass
from benchmarks.problems.products import Conv, Deconv, Matmul, Problem, Sparse
from benchmarks.problems.tensors import Shape, Tensor
from tilewright.bench.resnet import LAYERS, Layer

# M, K and N, after any batch.
MATMULS = (
    (384, 768, 768),
    (384, 768, 3072),
    (384, 3072, 768),
    (1024, 1024, 1024),
    (2048, 2048, 2048),
    (1000, 999, 1001),
    (1, 4096, 4096),
    (16, 4096, 4096),
    (96, 128, 64, 128),
)
SPARSE_MATMULS = (1024, 1024, 1024), (3072, 768, 384), (4096, 4096, 64)
LANGUAGE_WEIGHTS = (4096, 4096), (4096, 11008)
LANGUAGE_ROWS = {"up to 8 rows": (1, 8), "more rows": (32, 256)}
COMPRESSED_TYPES = "u4", "s8", "f8_e4m3", "f4_e2m1"
GROUP = 128

# Input channels, output channels and the image's side, for MobileNet's 1x1 layers.
POINTWISE = (
    (32, 64, 112),
    (64, 128, 56),
    (128, 128, 56),
    (128, 256, 28),
    (256, 256, 28),
    (256, 512, 14),
    (512, 512, 14),
    (512, 1024, 7),
    (1024, 1024, 7),
    (1024, 5, 1),
)
# Channels, the image's side and the stride, for its depthwise 3x3 layers.
DEPTHWISE = (
    (32, 112, 1),
    (64, 112, 2),
    (128, 56, 1),
    (128, 56, 2),
    (256, 28, 1),
    (256, 28, 2),
    (512, 14, 1),
    (512, 14, 2),
    (1024, 7, 1),
)
# The source's shape and the output channels, for unpadded layers that are 3 wide on every axis.
UNET = {
    "unet.1": ((1, 1, 572, 572), 16),
    "unet.6": ((1, 64, 138, 138), 64),
    "unet.11": ((1, 32, 536, 536), 16),
    "3d_unet.1": ((1, 3, 116, 132, 132), 32),
    "3d_unet.5": ((1, 128, 28, 30, 30), 128),
    "3d_unet.8": ((1, 256, 10, 11, 11), 512),
}


class MemorySizes(NamedTuple):
    images: Shape = 16, 64, 56, 56
    scores: Shape = 4608, 384
    hidden: Shape = 384, 3072
    rows: tuple[Shape, ...] = (384, 768), (4096, 4096)
    cube: Shape = 64, 256, 256


LISTED = MemorySizes()


def matmul(*sizes: int, packed: bool) -> Matmul:
    *batch, m, k, n = sizes
    src, weights, dst = (Tensor((*batch, *shape)) for shape in ((m, k), (k, n), (m, n)))
    return Matmul(name="x".join(map(str, sizes)), src=src, weights=weights, dst=dst, packed=packed)


def matmuls(packed: bool) -> list[Matmul]:
    return [matmul(*sizes, packed=packed) for sizes in MATMULS]


def small() -> list[Matmul]:
    return [matmul(size, size, size, packed=False) for size in (16, 32, 64, 128)]


def sparse() -> list[Sparse]:
    return [Sparse(**vars(matmul(*sizes, packed=False)), density=0.05) for sizes in SPARSE_MATMULS]


def conv(layer: Layer, batch: int, channels_last: bool = True) -> Conv:
    return Conv(
        name=layer.name,
        src=Tensor((batch, layer.in_channels, layer.size, layer.size), channels_last=channels_last),
        weights=Tensor((layer.out_channels, layer.in_channels, layer.kernel, layer.kernel)),
        bias=Tensor((layer.out_channels,)),
        dst=Tensor((batch, layer.out_channels, layer.out_size, layer.out_size), channels_last=channels_last),
        stride=layer.stride,
        padding=layer.padding,
        post=("relu",),
    )


def resnet_layers(batch: int, channels_last: bool = True) -> list[Conv]:
    return [conv(layer, batch, channels_last) for layer in LAYERS]


def layer(
    name: str, src: Shape, channels: int, kernel: int, stride: int = 1, padding: int = 0, groups: int = 1
) -> Conv:
    batch, in_channels, *sizes = src
    out_sizes = ((size + 2 * padding - kernel) // stride + 1 for size in sizes)
    return Conv(
        name=name,
        src=Tensor(src, channels_last=True),
        weights=Tensor((channels, in_channels // groups, *[kernel] * len(sizes))),
        bias=Tensor((channels,)),
        dst=Tensor((batch, channels, *out_sizes), channels_last=True),
        stride=stride,
        padding=padding,
        groups=groups,
        post=("relu",),
    )


def transposed(layer: Conv) -> Deconv:
    return Deconv(**vars(layer) | {"src": layer.dst, "dst": layer.src, "bias": Tensor(layer.src.shape[1:2])})


def other_layers() -> list[Conv]:
    return [
        layer("mobilenet.first", (32, 3, 224, 224), 32, 3, stride=2, padding=1),
        *(layer(f"mobilenet.{ic}to{oc}", (32, ic, side, side), oc, 1) for ic, oc, side in POINTWISE),
        *(
            layer(f"depthwise.{c}.stride{stride}", (1, c, side, side), c, 3, stride, padding=1, groups=c)
            for c, side, stride in DEPTHWISE
        ),
        *(layer(name, src, channels, 3) for name, (src, channels) in UNET.items()),
        transposed(layer("deconv.2x2", (1, 32, 272, 272), 64, 2, stride=2)),  # U-Net's
        transposed(layer("deconv.4x4", (16, 128, 16, 16), 256, 4, stride=2, padding=1)),  # DCGAN's
    ]


def gradient(layer: Conv, part: str) -> Pass:
    """`part` is "data" or "weights"."""
    written, read = ("src", "weights") if part == "data" else ("weights", "src")
    inputs, keywords = {"src": layer.src, "weights": layer.weights}, {"stride": layer.stride, "padding": layer.padding}
    return Pass(f"{layer.name} {part}", "conv", inputs, layer.dst, keywords, (written,), (read,), layer.flops)


def gradients(layers: list[Conv]) -> list[Pass]:
    return [gradient(each, part) for part in ("data", "weights") for each in layers]


def _norm(operation: str, shape: Shape, **keywords: int) -> Pass:
    names = ("scale",) if operation == "rms_norm" else ("scale", "shift")
    inputs = {"src": Tensor(shape), **dict.fromkeys(names, Tensor(shape[1:2]))}
    name = operation if len(shape) == 4 else f"{operation} {shape[0]}x{shape[1]}"
    return Pass(name, operation, inputs, Tensor(shape), keywords, rereads=("src",))


def _differentiable(sizes: MemorySizes) -> list[Pass]:
    images, scores, hidden = map(Tensor, (sizes.images, sizes.scores, sizes.hidden))
    halved, doubled = (Tensor((*sizes.images[:2], *[int(sizes.images[2] * factor)] * 2)) for factor in (0.5, 2))
    window = {"kernel": 3, "stride": 2, "padding": 1}
    return [
        Pass("softmax", "softmax", {"src": scores}, scores, {"axis": 1}, rereads=("dst",)),
        *(_norm(name, shape) for name in ("layer_norm", "rms_norm") for shape in sizes.rows),
        Pass("gelu", "eltwise", {"src": hidden}, hidden, {"algorithm": "gelu_erf"}, rereads=("src",)),
        _norm("batch_norm", sizes.images),
        _norm("group_norm", sizes.images, groups=32),
        Pass("pool max", "pool", {"src": images}, halved, {"algorithm": "max", **window}),
        Pass("pool avg", "pool", {"src": images}, halved, {"algorithm": "avg_include_padding", **window}),
        Pass("resample", "resample", {"src": images}, doubled, {"algorithm": "linear", "size": doubled.shape[2:]}),
    ]


def memory_forward(sizes: MemorySizes = LISTED) -> list[Pass]:
    images, cube = Tensor(sizes.images), sizes.cube
    return [
        *_differentiable(sizes),
        Pass("add", "binary", {"src": images, "src_1": images}, images, {"algorithm": "add"}),
        Pass("nchw to nhwc", "reorder", {"src": images}, replace(images, channels_last=True)),
        *(
            Pass(
                f"reduce axis {axis}",
                "reduce",
                {"src": Tensor(cube)},
                Tensor((*cube[:axis], 1, *cube[axis + 1 :])),
                {"algorithm": "sum", "axis": axis, "keepdims": True},
            )
            for axis in range(3)
        ),
    ]


def memory_backward(sizes: MemorySizes = LISTED) -> list[Pass]:
    return [replace(x, name=f"{x.name} backward", gradients=tuple(x.inputs)) for x in _differentiable(sizes)]


def large(batch: int) -> list[Conv | Matmul]:
    """A convolution and a matmul with work enough for every thread."""
    middle = next(each for each in LAYERS if each.name == "res3.3x3")
    return [replace(conv(middle, batch), name=f"{middle.name}, batch {batch}"), matmul(2048, 2048, 2048, packed=True)]


def typed(problem: Problem, dtype: str) -> Problem:
    """An f32 problem in another type. The bias stays in f32.

    "int8" is a u8 source with one scale and s8 weights with one for each channel. A convolution then gives u8 with a
    scale, for the next one to read; a matmul gives f32, for a softmax, a norm or a residual sum.
    """
    src, weights, dst = problem.src, problem.weights, problem.dst
    if dtype != "int8":
        src, weights, dst = (replace(tensor, dtype=dtype) for tensor in (src, weights, dst))
        return replace(problem, src=src, weights=weights, dst=dst)
    ones = (1,) * len(src.shape)
    if isinstance(problem, Conv):
        channels = (1, dst.shape[1], *ones[2:]) if isinstance(problem, Deconv) else (dst.shape[1], *ones[1:])
        dst = replace(dst, dtype="u8", scale=ones)
    else:
        channels = (*ones[1:], weights.shape[-1])
    src, weights = replace(src, dtype="u8", scale=ones), replace(weights, dtype="s8", scale=channels)
    return replace(problem, src=src, weights=weights, dst=dst)


def compressed(m: int, k: int, n: int, activations: str, dtype: str) -> Problem:
    """8-bit weights have a scale for each column, and 4-bit ones for each group; u4 has zero points too."""
    problem, weights = typed(matmul(m, k, n, packed=True), activations), Tensor((k, n), dtype)
    scale = (k // GROUP if weights.limits.bits == 4 else 1, n)
    weights = replace(weights, scale=scale, zero_point=scale if dtype == "u4" else None, zero_point_dtype="u8")
    return replace(problem, name=f"{problem.name} {activations}:{dtype}", weights=weights, rotates=m <= 32)

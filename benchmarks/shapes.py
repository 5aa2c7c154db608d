"""The problems of each class."""

from dataclasses import replace

from tilewright.bench.resnet import LAYERS, Layer

from .problems import Conv, Matmul, Problem, Sparse
from .tensors import Tensor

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
LANGUAGE_ROWS = 1, 8, 32, 256
COMPRESSED_TYPES = "u4", "s8", "f8_e4m3", "f4_e2m1"
GROUP = 128


def matmul(*sizes: int, packed: bool) -> Matmul:
    *batch, m, k, n = sizes
    src, weights, dst = (Tensor((*batch, *shape)) for shape in ((m, k), (k, n), (m, n)))
    return Matmul(name="x".join(map(str, sizes)), src=src, weights=weights, dst=dst, packed=packed)


def matmuls(packed: bool) -> list[Matmul]:
    return [matmul(*sizes, packed=packed) for sizes in MATMULS]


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


def large(batch: int) -> list[Conv | Matmul]:
    """A convolution and a matmul with work enough for every thread."""
    layer = next(layer for layer in LAYERS if layer.name == "res3.3x3")
    return [replace(conv(layer, batch), name=f"{layer.name}, batch {batch}"), matmul(2048, 2048, 2048, packed=True)]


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
        channels, dst = (weights.shape[0], *ones[1:]), replace(dst, dtype="u8", scale=ones)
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

"""The problems of each class."""

from dataclasses import replace

from tilewright.bench.resnet import LAYERS, Layer

from .problems import Conv, Matmul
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


def matmul(*sizes: int, packed: bool) -> Matmul:
    *batch, m, k, n = sizes
    src, weights, dst = (Tensor((*batch, *shape)) for shape in ((m, k), (k, n), (m, n)))
    return Matmul(name="x".join(map(str, sizes)), src=src, weights=weights, dst=dst, packed=packed)


def matmuls(packed: bool) -> list[Matmul]:
    return [matmul(*sizes, packed=packed) for sizes in MATMULS]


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

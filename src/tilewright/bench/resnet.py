"""The 23 distinct convolutions of ResNet-50 (v1.5, which strides in its 3x3 layers) on a 224 x 224 image."""

from typing import NamedTuple


class Layer(NamedTuple):
    """A square convolution, padded so that only its stride shrinks the image."""

    name: str
    in_channels: int
    out_channels: int
    size: int  # the input's height and width
    kernel: int
    stride: int
    occurrences: int  # among the network's 53 convolutions

    @property
    def padding(self) -> int:
        return self.kernel // 2

    @property
    def out_size(self) -> int:
        return self.size // self.stride

    @property
    def descriptor(self) -> str:
        """The layer as a benchdnn problem."""
        channels = f"ic{self.in_channels}oc{self.out_channels}"
        return f"{channels}_ih{self.size}kh{self.kernel}sh{self.stride}ph{self.padding}_n{self.name}"


LAYERS = (
    Layer("conv1", 3, 64, 224, 7, 2, 1),
    Layer("res2a.reduce", 64, 64, 56, 1, 1, 1),
    Layer("res2.reduce", 256, 64, 56, 1, 1, 2),
    Layer("res2.3x3", 64, 64, 56, 3, 1, 3),
    Layer("res2.expand", 64, 256, 56, 1, 1, 4),  # the first block's shortcut has this shape too
    Layer("res3a.shortcut", 256, 512, 56, 1, 2, 1),
    Layer("res3a.reduce", 256, 128, 56, 1, 1, 1),
    Layer("res3a.3x3", 128, 128, 56, 3, 2, 1),
    Layer("res3.reduce", 512, 128, 28, 1, 1, 3),
    Layer("res3.3x3", 128, 128, 28, 3, 1, 3),
    Layer("res3.expand", 128, 512, 28, 1, 1, 4),
    Layer("res4a.shortcut", 512, 1024, 28, 1, 2, 1),
    Layer("res4a.reduce", 512, 256, 28, 1, 1, 1),
    Layer("res4a.3x3", 256, 256, 28, 3, 2, 1),
    Layer("res4.reduce", 1024, 256, 14, 1, 1, 5),
    Layer("res4.3x3", 256, 256, 14, 3, 1, 5),
    Layer("res4.expand", 256, 1024, 14, 1, 1, 6),
    Layer("res5a.shortcut", 1024, 2048, 14, 1, 2, 1),
    Layer("res5a.reduce", 1024, 512, 14, 1, 1, 1),
    Layer("res5a.3x3", 512, 512, 14, 3, 2, 1),
    Layer("res5.reduce", 2048, 512, 7, 1, 1, 2),
    Layer("res5.3x3", 512, 512, 7, 3, 1, 2),
    Layer("res5.expand", 512, 2048, 7, 1, 1, 3),
)

"""Layers of other published networks: as many for each class as `shapes.py` lists."""

from dataclasses import replace

from benchmarks.problems import shapes
from benchmarks.problems.passes import Pass
from benchmarks.problems.products import Conv, Matmul
from benchmarks.problems.shapes import layer, transposed

# Input channels, the image's side, output channels, the filter's side, the stride and the padding.
CONVOLUTIONS = {
    "yolo3.first": (3, 416, 32, 3, 1, 1),
    "yolo3.64to32": (64, 208, 32, 1, 1, 0),
    "yolo3.3x3": (128, 52, 256, 3, 1, 1),
    "yolo3.512to256": (512, 26, 256, 1, 1, 0),
    "yolo3.down": (256, 52, 512, 3, 2, 1),
    "yolo3.head": (1024, 13, 255, 1, 1, 0),
    "inception3.first": (3, 299, 32, 3, 2, 0),
    "inception3.80to192": (80, 73, 192, 3, 1, 0),
    "inception3.5x5": (48, 35, 64, 5, 1, 2),
    "inception3.288to48": (288, 35, 48, 1, 1, 0),
    "inception3.64to96": (64, 35, 96, 3, 1, 1),
    "inception3.down": (288, 35, 384, 3, 2, 0),
    "inception3.768to192": (768, 17, 192, 1, 1, 0),
    "inception3.448to384": (448, 8, 384, 3, 1, 1),
    "densenet.224to128": (224, 56, 128, 1, 1, 0),
    "densenet.3x3": (128, 28, 32, 3, 1, 1),
    "densenet.992to128": (992, 14, 128, 1, 1, 0),
    "alexnet.first": (3, 224, 64, 11, 4, 2),
    "alexnet.5x5": (64, 27, 192, 5, 1, 2),
    "efficientnet.24to144": (24, 56, 144, 1, 1, 0),
    "efficientnet.672to112": (672, 14, 112, 1, 1, 0),
    "convnext.first": (3, 224, 96, 4, 4, 0),
    "convnext.down": (192, 28, 384, 2, 2, 0),
}
MATMULS = (
    (1500, 512, 2048),  # Whisper
    (197, 768, 2304),  # ViT
    (1024, 384, 1536),  # MiniLM
    (32, 768, 50257),  # GPT-2
    (64, 2048, 8192),  # Llama 3.2
    (1, 3584, 3584),  # Qwen2
    (3136, 96, 288),  # Swin
    (2048, 479, 1024),  # DLRM
    (12, 197, 197, 64),  # ViT
)
SMALL = (49, 32, 49), (49, 49, 32), (27, 128, 27), (77, 64, 77)  # Swin's windows, DLRM's interactions, CLIP's scores
# Channels, the image's side, the filter's side, the stride, and the channels in a group.
GROUPED = {
    "mobilenet2.96": (96, 112, 3, 2, 1),
    "mobilenet2.144": (144, 56, 3, 1, 1),
    "mobilenet2.576": (576, 14, 3, 1, 1),
    "mobilenet3.72": (72, 56, 5, 2, 1),
    "efficientnet.240": (240, 28, 5, 1, 1),
    "efficientnet.1152": (1152, 7, 5, 1, 1),
    "convnext.96": (96, 56, 7, 1, 1),
    "convnext.384": (384, 14, 7, 1, 1),
    "shufflenet2.116": (116, 14, 3, 1, 1),
    "resnext.128": (128, 56, 3, 1, 4),
    "resnext.256": (256, 56, 3, 2, 8),
    "resnext.512": (512, 14, 3, 1, 16),
    "regnet.104": (104, 28, 3, 1, 8),
    "regnet.432": (432, 14, 3, 1, 48),
}
POINTWISE = (32, 16, 112), (16, 96, 112), (144, 24, 56), (64, 384, 14), (960, 160, 7)  # MobileNetV2's


def convolutions(batch: int) -> list[Conv]:
    return [layer(name, (batch, c, side, side), *rest) for name, (c, side, *rest) in CONVOLUTIONS.items()]


def matmuls(packed: bool) -> list[Matmul]:
    return [shapes.matmul(*sizes, packed=packed) for sizes in MATMULS]


def small() -> list[Matmul]:
    return [shapes.matmul(*sizes, packed=False) for sizes in SMALL]


def other_layers() -> list[Conv]:
    return [
        *(
            layer(name, (1, c, side, side), c, kernel, stride, kernel // 2, c // width)
            for name, (c, side, kernel, stride, width) in GROUPED.items()
        ),
        *(layer(f"mobilenet2.{ic}to{oc}", (8, ic, side, side), oc, 1) for ic, oc, side in POINTWISE),
        layer("whisper.first", (1, 80, 3000), 512, 3, padding=1),
        layer("wav2vec2.first", (1, 1, 16000), 512, 10, stride=5),
        layer("wav2vec2.second", (1, 512, 3199), 512, 3, stride=2),
        layer("espcn.first", (1, 1, 360, 640), 64, 5, padding=2),
        layer("espcn.last", (1, 32, 360, 640), 9, 3, padding=1),
        layer("r3d.64", (1, 64, 16, 56, 56), 64, 3, padding=1),
        layer("r3d.512", (1, 512, 2, 7, 7), 512, 3, padding=1),
        transposed(layer("mask_rcnn.deconv", (32, 256, 28, 28), 256, 2, stride=2)),
        transposed(layer("pix2pix.last", (1, 3, 256, 256), 128, 4, stride=2, padding=1)),
    ]


def memory_forward() -> list[Pass]:
    return _renamed(shapes.memory_forward(_SIZES))


def memory_backward() -> list[Pass]:
    return _renamed(shapes.memory_backward(_SIZES))


def _renamed(passes: list[Pass]) -> list[Pass]:
    """Both sides keep these images in NCHW."""
    return [replace(each, name=f"{each.name} (2)", keeps_layouts=True) for each in passes]


_SIZES = shapes.MemorySizes(
    images=(2, 320, 32, 32),  # Stable Diffusion's
    scores=(2364, 197),  # ViT's
    hidden=(1500, 2048),  # Whisper's
    rows=((3136, 96), (512, 3584)),  # Swin's and Qwen2's
    cube=(32, 128, 384),  # MiniLM's
)

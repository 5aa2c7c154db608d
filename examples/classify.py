"""Name what a photograph shows, with a pretrained ResNet-50 that runs on tilewright alone.

pip install ".[examples]"
python examples/classify.py [PHOTOGRAPH] [--dtype f32|bf16|int8]
"""

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import skimage.data
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors import safe_open

import tilewright as tw

MODEL = "microsoft/resnet-50"
INPUT_SHAPE = (1, 3, 224, 224)
CALIBRATION = "astronaut.png", "coffee.png", "motorcycle_left.png", "rocket.jpg"  # in scikit-image's package

Tensor = Any  # an array, or the traced value that stands for one inside tw.compile
RunConv = Callable[..., Tensor]  # (layer, x, *post): runs a convolution in some precision


@dataclass(frozen=True, eq=False)
class Conv:
    """A convolution with its batch norm folded in."""

    weights: Tensor
    bias: np.ndarray
    stride: int

    @property
    def padding(self) -> int:
        return self.weights.shape[-1] // 2

    def __call__(self, x: Tensor, *post: object, **result: object) -> Tensor:
        # The bias and every post-op are applied in registers, before the result is stored.
        return tw.conv(x, self.weights, self.bias, stride=self.stride, padding=self.padding, post=post, **result)


@dataclass(frozen=True)
class Bottleneck:
    narrow: Conv
    spatial: Conv
    widen: Conv
    shortcut: Conv | None

    def __call__(self, x: Tensor, conv: RunConv) -> Tensor:
        residual = conv(self.shortcut, x) if self.shortcut else x
        x = conv(self.narrow, x, "relu")
        x = conv(self.spatial, x, "relu")
        return conv(self.widen, x, tw.post.binary(residual, "add"), "relu")


@dataclass(frozen=True)
class ResNet:
    stem: Conv
    blocks: list[Bottleneck]
    weights: np.ndarray
    bias: np.ndarray
    labels: list[str]

    def logits(self, x: Tensor, conv: RunConv = Conv.__call__) -> Tensor:
        x = tw.pool(conv(self.stem, x, "relu"), "max", 3, stride=2, padding=1)
        for block in self.blocks:
            x = block(x, conv)
        x = tw.pool(x, "avg_exclude_padding", x.shape[2:], dtype="f32")  # the small last layer is always in f32
        return tw.inner_product(x.reshape(x.shape[:2]), self.weights, self.bias)

    def compile(self, dtype: str = "f32") -> tw.Program:
        """The whole network as one native call. The weights are constants, so they are converted and packed once."""
        function = self.logits if dtype == "f32" else {"bf16": in_bf16, "int8": in_int8}[dtype](self)
        return tw.compile(function, tw.Desc(INPUT_SHAPE, "f32", "nhwc"))


def in_bf16(network: ResNet) -> Callable[[Tensor], Tensor]:
    """bf16 weights and activations. A result has its source's type, so one conversion of the pixels is enough."""

    def conv(layer: Conv, x: Tensor, *post: object) -> Tensor:
        return replace(layer, weights=tw.reorder(layer.weights, dtype="bf16"))(x, *post)

    return lambda pixels: network.logits(pixels.astype("bf16"), conv)


def in_int8(network: ResNet) -> Callable[[Tensor], Tensor]:
    """s8 weights with a scale for each channel, and u8 activations that span what f32 gives on a few photographs."""
    samples = np.concatenate([preprocess(load_photograph(Path(skimage.data.data_dir, name))) for name in CALIBRATION])
    as_u8 = {}

    def calibrate(layer: Conv, x: Tensor, *post: object) -> Tensor:
        result = layer(x, *post)
        as_u8[layer] = u8_keywords(result)
        return result

    def conv(layer: Conv, x: Tensor, *post: object) -> Tensor:
        weights = tw.quantize(layer.weights, "s8", group=(1, -1, -1, -1))
        return replace(layer, weights=weights)(x, *post, **as_u8[layer])  # a Quantized, which the next layer reads

    network.logits(samples, calibrate)
    return lambda pixels: network.logits(tw.reorder(pixels, **u8_keywords(samples)), conv)


def u8_keywords(samples: np.ndarray) -> dict[str, Any]:
    """What makes an operation store its result in u8, over the range of `samples`. After a ReLU, 0 stands for 0."""
    low, high = min(float(samples.min()), 0), float(samples.max())
    scale = (high - low) / 255
    return {"dtype": "u8", "dst_scale": scale, "dst_zero_point": round(-low / scale) or None}


def load_resnet() -> ResNet:
    """Read the pretrained network, downloading it (100 MB) the first time."""
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())
    with safe_open(hf_hub_download(MODEL, "model.safetensors"), "numpy") as file:

        def conv(name: str, stride: int = 1) -> Conv:
            scale, shift, mean, variance = (
                file.get_tensor(f"resnet.{name}.normalization.{part}")
                for part in ("weight", "bias", "running_mean", "running_var")
            )
            gain = scale / np.sqrt(variance + 1e-5)
            weights = file.get_tensor(f"resnet.{name}.convolution.weight") * gain[:, None, None, None]
            return Conv(weights, shift - mean * gain, stride)

        def block(stage: int, index: int) -> Bottleneck:
            name = f"encoder.stages.{stage}.layers.{index}"
            stride = 2 if stage > 0 and index == 0 else 1
            shortcut = conv(f"{name}.shortcut", stride) if index == 0 else None
            return Bottleneck(
                conv(f"{name}.layer.0"), conv(f"{name}.layer.1", stride), conv(f"{name}.layer.2"), shortcut
            )

        return ResNet(
            stem=conv("embedder.embedder", stride=2),
            blocks=[block(stage, index) for stage, depth in enumerate(config["depths"]) for index in range(depth)],
            weights=file.get_tensor("classifier.1.weight"),
            bias=file.get_tensor("classifier.1.bias"),
            labels=[config["id2label"][str(index)] for index in range(len(config["id2label"]))],
        )


def load_photograph(path: Path | None = None) -> Image.Image:
    """The photograph upright and in RGB, with white behind any transparency. The default is scikit-image's cat."""
    if path is None:
        return Image.fromarray(skimage.data.chelsea())
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode == "F":
        raise OSError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's conversion would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def preprocess(image: Image.Image) -> np.ndarray:
    """Crop and normalise as the network was trained: the central 7/8 of the shorter side, by ImageNet's statistics."""
    side = min(image.size) * 7 / 8
    left, top = (image.width - side) / 2, (image.height - side) / 2
    crop = image.resize(INPUT_SHAPE[2:], Image.Resampling.BICUBIC, box=(left, top, left + side, top + side))
    pixels = (np.asarray(crop) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    # A photograph is channels-last already: this view only puts its axes in logical order, N, C, H, W.
    return pixels.astype(np.float32)[None].transpose(0, 3, 1, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photograph", nargs="?", type=Path, help="an image file (default: scikit-image's cat)")
    parser.add_argument("--dtype", choices=["f32", "bf16", "int8"], default="f32", help="default: %(default)s")
    options = parser.parse_args()
    path = options.photograph
    try:
        pixels = preprocess(load_photograph(path))
    except (OSError, Image.DecompressionBombError) as error:
        parser.error(f"cannot read {path} as an image: {getattr(error, 'strerror', None) or error}")
    try:
        network = load_resnet()
    except OSError as error:
        parser.exit(1, f"cannot load {MODEL}: {error}\n")

    start = time.perf_counter()
    program = network.compile(options.dtype)
    compile_time = time.perf_counter() - start

    run_times = []
    for _ in range(5):
        start = time.perf_counter()
        logits = program(pixels)
        run_times.append(time.perf_counter() - start)

    probabilities = tw.softmax(logits)[0]
    for index in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[index]:6.1%}  {network.labels[index]}")
    print(f"\n{'Calibrated and compiled' if options.dtype == 'int8' else 'Compiled'} in {compile_time:.2f} s.")
    print(f"Ran in {min(run_times) * 1e3:.1f} ms (best of {len(run_times)}; threads: {tw.get_num_threads()}).")


if __name__ == "__main__":
    main()

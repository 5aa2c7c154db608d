"""Name what a photograph shows, with a pretrained ResNet-50 that runs on tilewright alone.

pip install ".[examples]"
python examples/classify.py [PHOTOGRAPH]
"""

import argparse
import json
import time
from dataclasses import dataclass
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

Tensor = Any  # an array, or the traced value that stands for one inside tw.compile


@dataclass(frozen=True)
class Conv:
    """A convolution with its batch norm folded in."""

    weights: np.ndarray
    bias: np.ndarray
    stride: int

    @property
    def padding(self) -> int:
        return self.weights.shape[-1] // 2

    def __call__(self, x: Tensor, *post: object) -> Tensor:
        # The bias and every post-op are applied in registers, before the result is stored.
        return tw.conv(x, self.weights, self.bias, stride=self.stride, padding=self.padding, post=list(post))


@dataclass(frozen=True)
class Bottleneck:
    narrow: Conv
    spatial: Conv
    widen: Conv
    shortcut: Conv | None

    def __call__(self, x: Tensor) -> Tensor:
        residual = self.shortcut(x) if self.shortcut else x
        x = self.narrow(x, "relu")
        x = self.spatial(x, "relu")
        return self.widen(x, tw.post.binary(residual, "add"), "relu")


@dataclass(frozen=True)
class ResNet:
    stem: Conv
    blocks: list[Bottleneck]
    weights: np.ndarray
    bias: np.ndarray
    labels: list[str]

    def logits(self, x: Tensor) -> Tensor:
        x = tw.pool(self.stem(x, "relu"), "max", 3, stride=2, padding=1)
        for block in self.blocks:
            x = block(x)
        x = tw.pool(x, "avg_exclude_padding", x.shape[2:])
        return tw.inner_product(x.reshape(x.shape[:2]), self.weights, self.bias)

    def compile(self) -> tw.Program:
        """The whole network as one native call. The weights are constants, so they are packed here, once."""
        return tw.compile(self.logits, tw.Desc(INPUT_SHAPE, "f32", "nhwc"))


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
    path = parser.parse_args().photograph
    try:
        pixels = preprocess(load_photograph(path))
    except (OSError, Image.DecompressionBombError) as error:
        parser.error(f"cannot read {path} as an image: {getattr(error, 'strerror', None) or error}")
    try:
        network = load_resnet()
    except OSError as error:
        parser.exit(1, f"cannot load {MODEL}: {error}\n")

    start = time.perf_counter()
    program = network.compile()
    compile_time = time.perf_counter() - start

    run_times = []
    for _ in range(5):
        start = time.perf_counter()
        logits = program(pixels)
        run_times.append(time.perf_counter() - start)

    probabilities = tw.softmax(logits)[0]
    for index in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[index]:6.1%}  {network.labels[index]}")
    print(f"\nCompiled in {compile_time:.2f} s.")
    print(f"Ran in {min(run_times) * 1e3:.1f} ms (best of {len(run_times)}; threads: {tw.get_num_threads()}).")


if __name__ == "__main__":
    main()

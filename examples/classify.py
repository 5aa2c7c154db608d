"""Name what a photograph shows, with a pretrained ResNet-50 that runs on tilewright alone.

pip install ".[examples]"
python examples/classify.py [PHOTOGRAPH] [--dtype f32|bf16|int8]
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
CALIBRATION = "astronaut.png", "coffee.png", "motorcycle_left.png", "rocket.jpg"  # in scikit-image's package

Tensor = Any  # an array, or the traced value that stands for one inside tw.compile


@dataclass(frozen=True, eq=False)
class Conv:
    """A convolution and its batch norm."""

    weights: np.ndarray
    scale: np.ndarray
    shift: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    stride: int

    @property
    def padding(self) -> int:
        return self.weights.shape[-1] // 2

    def __call__(self, x: Tensor, precision: "Precision", residual: Tensor = None, relu: bool = True) -> Tensor:
        # tw.compile makes all of this one kernel.
        x = tw.conv(x, precision.weights(self.weights), stride=self.stride, padding=self.padding)
        x = tw.batch_norm(x, self.scale, self.shift, mean=self.mean, variance=self.variance)
        if residual is not None:
            x = x + residual
        return precision.activations(tw.relu(x) if relu else x, self)


class Precision:
    """How weights, and the results of each layer or the pixels, are held. This one leaves them in f32."""

    def weights(self, weights: np.ndarray) -> Tensor:
        return weights

    def activations(self, x: Tensor, layer: Conv | None) -> Tensor:
        return x


class Bf16(Precision):
    def weights(self, weights: np.ndarray) -> Tensor:
        return tw.reorder(weights, dtype="bf16")

    def activations(self, x: Tensor, layer: Conv | None) -> Tensor:
        return x if layer else x.astype("bf16")  # a result has its source's type


class Int8(Precision):
    """s8 weights with a scale for each channel, and u8 activations that span what f32 gives on a few photographs."""

    def __init__(self, network: "ResNet") -> None:
        photographs = (load_photograph(Path(skimage.data.data_dir, name)) for name in CALIBRATION)
        self.calibration = Calibration()
        network.logits(np.concatenate([*map(preprocess, photographs)]), self.calibration)

    def weights(self, weights: np.ndarray) -> Tensor:
        return tw.quantize(weights, "s8", group=(1, -1, -1, -1))

    def activations(self, x: Tensor, layer: Conv | None) -> Tensor:
        low, high = self.calibration.ranges[layer]
        scale = (high - low) / 255
        return tw.quantize(x, "u8", scale=scale, zero_point=round(-low / scale) or None)


class Calibration(Precision):
    def __init__(self) -> None:
        self.ranges: dict[Conv | None, tuple[float, float]] = {}

    def activations(self, x: np.ndarray, layer: Conv | None) -> np.ndarray:
        self.ranges[layer] = min(float(x.min()), 0), float(x.max())
        return x


@dataclass(frozen=True)
class Bottleneck:
    narrow: Conv
    spatial: Conv
    widen: Conv
    shortcut: Conv | None

    def __call__(self, x: Tensor, precision: Precision) -> Tensor:
        residual = self.shortcut(x, precision, relu=False) if self.shortcut else x
        x = self.narrow(x, precision)
        x = self.spatial(x, precision)
        return self.widen(x, precision, residual)


@dataclass(frozen=True)
class ResNet:
    stem: Conv
    blocks: list[Bottleneck]
    weights: np.ndarray
    bias: np.ndarray
    labels: list[str]

    def logits(self, pixels: Tensor, precision: Precision) -> Tensor:
        x = self.stem(precision.activations(pixels, None), precision)
        x = tw.pool(x, "max", 3, stride=2, padding=1)
        for block in self.blocks:
            x = block(x, precision)
        x = tw.pool(x, "avg_exclude_padding", x.shape[2:], dtype="f32")  # the small last layer is always in f32
        return tw.inner_product(x.reshape(x.shape[:2]), self.weights, self.bias)

    def compile(self, dtype: str = "f32", engine: str = "cpu") -> tw.Program:
        """The whole network as one native call. The weights are constants, so they are converted and packed once."""
        precision = Int8(self) if dtype == "int8" else Bf16() if dtype == "bf16" else Precision()
        return tw.compile(
            lambda pixels: self.logits(pixels, precision), tw.Desc(INPUT_SHAPE, "f32", "nhwc"), engine=engine
        )


def load_resnet() -> ResNet:
    """Read the pretrained network, downloading it (100 MB) the first time."""
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())
    with safe_open(hf_hub_download(MODEL, "model.safetensors"), "numpy") as file:

        def conv(name: str, stride: int = 1) -> Conv:
            parts = "weight", "bias", "running_mean", "running_var"
            scale, shift, mean, variance = (file.get_tensor(f"resnet.{name}.normalization.{part}") for part in parts)
            return Conv(file.get_tensor(f"resnet.{name}.convolution.weight"), scale, shift, mean, variance, stride)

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
    parser.add_argument("--engine", default="cpu", help='"cpu", or a GPU such as "cuda" (default: %(default)s)')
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
    try:
        program = network.compile(options.dtype, options.engine)
    except tw.Error as error:
        parser.exit(1, f"{error}\n")
    compile_time = time.perf_counter() - start

    run_times = []
    for _ in range(5):
        start = time.perf_counter()
        logits = np.asarray(tw.reorder(program(tw.reorder(pixels, engine=options.engine)), engine="cpu"))
        run_times.append(time.perf_counter() - start)

    place = f"threads: {tw.get_num_threads()}" if options.engine == "cpu" else f"on {options.engine}"
    probabilities = tw.softmax(logits)[0]
    for index in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[index]:6.1%}  {network.labels[index]}")
    print(f"\n{'Calibrated and compiled' if options.dtype == 'int8' else 'Compiled'} in {compile_time:.2f} s.")
    print(f"Ran in {min(run_times) * 1e3:.1f} ms (best of {len(run_times)}; {place}).")


if __name__ == "__main__":
    main()

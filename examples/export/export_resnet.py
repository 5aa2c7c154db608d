"""Export ResNet-50 as a C library, for classify.c and classify.rs, which say how they are built.

pip install ".[examples,export]"
python examples/export/export_resnet.py FOLDER [PHOTOGRAPH]
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import tilewright as tw

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from classify import INPUT_SHAPE, Precision, Tensor, load_photograph, load_resnet

MEAN, DEVIATION = 255 * np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).reshape(2, 3, 1, 1)  # ImageNet's


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="gets the library, labels.txt and photograph.ppm")
    parser.add_argument("photograph", nargs="?", type=Path, help="an image file (default: scikit-image's cat)")
    options = parser.parse_args()

    def classify(image: Tensor) -> tuple[Tensor, Tensor]:
        """From RGB bytes of any size to a class and its probability, so that the caller has no arithmetic to do."""
        height, width, _ = image.shape
        middle = image[height // 16 : height - height // 16, width // 16 : width - width // 16]
        pixels = tw.resample(middle.transpose(2, 0, 1)[None].astype("f32"), INPUT_SHAPE[2:], "linear")
        probabilities = tw.softmax(network.logits((pixels - MEAN) / DEVIATION, Precision()))[0]
        return tw.reduce(probabilities, "argmax", axis=0).astype("int32"), tw.reduce(probabilities, "max", axis=0)

    try:
        photograph, network = load_photograph(options.photograph), load_resnet()
        tw.compile(classify, tw.Desc(("height", "width", 3), "u8")).export(options.folder, "resnet")
    except (OSError, tw.Error) as error:
        parser.exit(1, f"{error}\n")
    (options.folder / "labels.txt").write_text("".join(f"{label}\n" for label in network.labels), "utf-8")
    photograph.save(options.folder / "photograph.ppm")


if __name__ == "__main__":
    main()

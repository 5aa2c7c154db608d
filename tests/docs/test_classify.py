"""examples/classify.py, as a user runs it and against the model's own implementation."""

import runpy
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support import ROOT, required, unavailable

pytestmark = pytest.mark.further

EXAMPLE = ROOT / "examples" / "classify.py"
WITHOUT_TORCH = f"import runpy, sys; sys.modules['torch'] = None; runpy.run_path({str(EXAMPLE)!r}, run_name='__main__')"


def run_example(*arguments: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *map(str, arguments)], capture_output=True, text=True)


@pytest.fixture(scope="module")
def classify():
    for name in "huggingface_hub", "PIL", "safetensors", "skimage":
        required(name)
    return SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


@pytest.fixture(scope="module")
def network(classify):
    try:
        return classify.load_resnet()
    except OSError as error:
        unavailable(f"cannot download {classify.MODEL}: {error}")


@pytest.mark.usefixtures("network")
def test_names_the_same_cat_in_every_type_without_torch():
    labels = set()
    for arguments in [], ["--dtype=bf16"], ["--dtype=int8"]:
        process = run_example(*arguments)
        assert process.returncode == 0, process.stderr
        assert " ms" in process.stdout
        labels.add(process.stdout.splitlines()[0].partition("%")[2])
    (label,) = labels
    assert label.endswith(" cat")


def test_logits_match_transformers(classify, network, torch):
    transformers = required("transformers")
    pixels = classify.preprocess(classify.load_photograph())
    model = transformers.ResNetForImageClassification.from_pretrained(classify.MODEL).eval()
    with torch.no_grad():
        expected = model(torch.from_numpy(pixels)).logits.numpy()
    np.testing.assert_allclose(network.compile()(pixels), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "I;16"])
def test_reads_every_colour_mode(classify, tmp_path, mode):
    grey = classify.load_photograph().convert("L")
    image = classify.Image.fromarray(np.asarray(grey) * np.uint16(257)) if mode == "I;16" else grey.convert(mode)
    image.save(tmp_path / "cat.png")
    np.testing.assert_array_equal(classify.load_photograph(tmp_path / "cat.png"), grey.convert("RGB"))


def test_transparency_shows_white(classify, tmp_path):
    classify.Image.new("RGBA", (3, 2)).save(tmp_path / "clear.png")
    np.testing.assert_array_equal(classify.load_photograph(tmp_path / "clear.png"), 255)


def test_follows_exif_orientation(classify, tmp_path):
    cat, exif = classify.load_photograph(), classify.Image.Exif()
    exif[0x0112] = 6  # the orientation tag: turn clockwise to view
    cat.rotate(90, expand=True).save(tmp_path / "sideways.png", exif=exif)
    np.testing.assert_array_equal(classify.load_photograph(tmp_path / "sideways.png"), cat)


@pytest.mark.parametrize("size", [(1, 1), (5, 3000), (640, 480)])
def test_takes_any_size(classify, size):
    assert classify.preprocess(classify.Image.new("RGB", size)).shape == classify.INPUT_SHAPE


@pytest.mark.parametrize("name", ["missing.jpg", "notes.txt", ".", "floats.tif"])
def test_explains_a_bad_path(classify, tmp_path, name):
    classify.Image.new("F", (3, 2), 0.5).save(tmp_path / "floats.tif")
    (tmp_path / "notes.txt").write_text("not an image")
    process = run_example(tmp_path / name)
    assert process.returncode == 2
    assert f"cannot read {tmp_path / name}" in process.stderr
    assert "Traceback" not in process.stderr

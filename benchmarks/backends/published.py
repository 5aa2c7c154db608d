"""ONNX files as people ship them, each with inputs like those that its users feed it."""

import importlib.metadata
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw

from benchmarks.problems.tokens import Feeds, smollm2_feeds, text

CALLS = 11
KOKORO, MINILM = "onnx-community/Kokoro-82M-v1.0-ONNX", "Xenova/all-MiniLM-L6-v2"
VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCE = "The old lighthouse keeper climbed the stairs each evening, and watched the ships pass by. " * 2
PHONEMES = "ðɪ ˈoʊld lˈaɪthaʊs kˈiːpɚ klˈaɪmd ðə stˈɛɹz ˈiːtʃ ˈiːvnɪŋ, ænd wˈɑːtʃt ðə ʃˈɪps pˈæs bˈaɪ."  # noqa: RUF001


@dataclass(frozen=True)
class Published:
    path: Callable[[], Path | str]
    feeds: Callable[[int], Feeds]  # for each number below `CALLS`, of other sizes, where the model takes several
    tolerance: float = 1e-3  # of the largest value of a result


def _packaged(package: str, file: str) -> Callable[[], Path]:
    return lambda: Path(importlib.metadata.distribution(package).locate_file(f"{package}/{file}"))


def _exported(name: str) -> Callable[[], Path]:
    def path() -> Path:
        from benchmarks.backends import onnx_files  # which imports torch

        return getattr(onnx_files, name)()

    return path


def _size(call: int, least: int, step: int) -> int:
    """Another for each call, in an order that neither only grows nor only shrinks. The first is in the middle."""
    return least + step * ((CALLS // 2 + 3 * call) % CALLS)


def _noise(call: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(call).standard_normal(shape, np.float32)


def _print(batch: int, height: int, width: int, line: int) -> Feeds:
    """Black text on white, with lines of that height, scaled as the OCR models expect."""
    page = Image.new("RGB", (width, batch * height), "white")
    for row, top in enumerate(range(0, batch * height, line)):
        ImageDraw.Draw(page).text((4, top), SENTENCE[7 * row % 80 :], "black", font_size=0.75 * line)
    pixels = np.asarray(page, np.float32).reshape(batch, height, width, 3) / 127.5 - 1
    return {"x": np.ascontiguousarray(pixels.transpose(0, 3, 1, 2))}


def _sound(call: int) -> Feeds:
    """32 ms at 16 kHz, after the 4 ms that came before."""
    return {"input": _noise(call, 1, 576) / 10, "state": _noise(call, 2, 1, 128) / 10, "sr": np.array(16000)}


def _piper(call: int) -> Feeds:
    """With no noise, so that every library speaks alike and for as long."""
    table = json.loads(Path(hf_hub_download(VOICES, f"{VOICE}.json")).read_text("utf-8"))["phoneme_id_map"]
    ids = np.array([[table[each][0] for each in "_".join(f"^{PHONEMES[: _size(call, 30, 5)]}$")]])
    return {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.array([0, 1, 0], np.float32)}


def _kokoro(call: int) -> Feeds:
    table = json.loads(Path(hf_hub_download(KOKORO, "tokenizer.json")).read_text("utf-8"))["model"]["vocab"]
    ids = np.array([[0, *(table[each] for each in PHONEMES[: _size(call, 12, 2)]), 0]])
    return {"input_ids": ids, "style": _noise(0, 1, 256) / 10, "speed": np.ones(1, np.float32)}


def minilm(file: str = "model") -> str:
    return hf_hub_download(MINILM, f"onnx/{file}.onnx")


def _sentences(call: int) -> Feeds:
    return text(4, _size(call, 12, 11))


def _transcript(call: int) -> Feeds:
    ids = np.random.default_rng(call).integers(50000, size=(1, _size(call, 4, 3)))
    return {"input_ids": ids, "encoder_hidden_states": _noise(call, 1, 1500, 384)}


MODELS = {
    "OCR detection": Published(
        _packaged("rapidocr", "models/PP-OCRv6_det_small.onnx"), lambda call: _print(1, 736, _size(call, 736, 32), 32)
    ),
    "OCR direction": Published(
        _packaged("rapidocr", "models/ch_ppocr_mobile_v2.0_cls_mobile.onnx"),
        lambda call: _print(6, 48, _size(call, 144, 8), 48),
    ),
    "OCR recognition": Published(
        _packaged("rapidocr", "models/PP-OCRv6_rec_small.onnx"),
        lambda call: _print(6, 48, _size(call, 320, 37), 48),
    ),
    "Silero VAD": Published(_packaged("silero_vad", "data/silero_vad.onnx"), _sound),
    "Piper": Published(lambda: hf_hub_download(VOICES, VOICE), _piper),
    # Rounding turns some of its phases from -π to π, so no two libraries agree, and only its length is checked.
    "Kokoro": Published(lambda: hf_hub_download(KOKORO, "onnx/model.onnx"), _kokoro, math.inf),
    "MiniLM f32": Published(minilm, _sentences),
    # Once one near tie falls the other way, the later layers' ties are drawn anew.
    "MiniLM int8": Published(lambda: minilm("model_quantized"), _sentences, 0.1),
    "Whisper encoder": Published(
        _exported("whisper_encoder"), lambda call: {"input_features": _noise(call, 1, 80, 3000) / 2}
    ),
    "Whisper decoder": Published(_exported("whisper_decoder"), _transcript),
    "DETR": Published(_exported("detr"), lambda call: {"pixel_values": _noise(call, 1, 3, 480, _size(call, 480, 27))}),
    "SmolLM2": Published(_exported("smollm2"), lambda call: smollm2_feeds(1, _size(call, 40, 37))),
}

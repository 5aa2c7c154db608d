"""Packages that ship ONNX models, with no change but `replace_onnxruntime()`. Each run is a process of its own."""

import json
import wave

import numpy as np
import pytest

from tests.support import required, run_python

pytestmark = pytest.mark.further
VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
LINES = ["The ferry leaves at nine", "Tickets cost 14 pounds each", "Dogs must stay on deck"]
THEIRS = "import onnxruntime"
OURS = """if True:
    import sys, tilewright as tw
    sys.modules["onnxruntime"] = None  # as if it were not installed
    tw.onnx.replace_onnxruntime()"""


def printed(start, script):
    """Its last line, as JSON. The packages' own warnings are not ours to mend."""
    quiet = "import json, warnings; warnings.filterwarnings('ignore', module='(?!tilewright)')"
    return json.loads(run_python(f"{quiet}\n{start}\n{script}").splitlines()[-1])


def test_rapidocr_reads_a_page(tmp_path):
    required("onnxruntime"), required("rapidocr")
    page, font = required("PIL.Image").new("RGB", (736, 736), "white"), required("PIL.ImageFont").load_default(40)
    for number, line in enumerate(LINES):
        required("PIL.ImageDraw").Draw(page).text((40, 100 + 120 * number), line, "black", font)
    page.save(path := tmp_path / "page.png")
    script = f"""if True:
        from rapidocr import RapidOCR
        found = RapidOCR(params={{"Global.log_level": "error"}})({str(path)!r})
        print(json.dumps([found.txts, found.boxes.tolist(), found.scores]))"""
    (texts, boxes, scores), expected = printed(OURS, script), printed(THEIRS, script)
    assert texts == expected[0] == LINES and boxes == expected[1]
    np.testing.assert_allclose(scores, expected[2], rtol=0, atol=1e-4)


def spoken(start, path):
    """The samples, and their rate. Without noise, every run speaks alike."""
    required("onnxruntime"), required("piper")
    voice, _ = (required("huggingface_hub").hf_hub_download(VOICES, VOICE + end) for end in ("", ".json"))
    script = f"""if True:
        import wave
        from piper import PiperVoice, SynthesisConfig
        with wave.open({str(path)!r}, "wb") as file:
            steady = SynthesisConfig(noise_scale=0, noise_w_scale=0)
            PiperVoice.load({voice!r}).synthesize_wav({". ".join(LINES[::2])!r}, file, steady)
        print(0)"""
    printed(start, script)
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(-1), np.int16) / 32768, file.getframerate()


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    return spoken(THEIRS, tmp_path_factory.mktemp("speech") / "theirs.wav")


def test_piper_speaks(speech, tmp_path):
    samples, rate = spoken(OURS, tmp_path / "ours.wav")
    assert rate == speech[1] and len(samples) > 2 * rate and samples.std() > 0.05
    np.testing.assert_allclose(samples, speech[0], rtol=0, atol=1e-3)


def test_silero_finds_the_speech_between_two_silences(speech, tmp_path):
    required("torch")  # silero_vad is not imported here, since it would change torch's number of threads
    samples = required("scipy.signal").resample_poly(speech[0], 16000, speech[1])
    np.save(path := tmp_path / "recording.npy", np.pad(samples, 16000).astype(np.float32))
    script = f"""if True:
        import numpy, torch
        from silero_vad import get_speech_timestamps, load_silero_vad
        model, recording = load_silero_vad(onnx=True), torch.from_numpy(numpy.load({str(path)!r}))
        chances = [model.audio_forward(x, rate).tolist() for x, rate in ((recording, 16000), (recording[::2], 8000))]
        print(json.dumps([get_speech_timestamps(recording, model), *chances]))"""
    (spans, *chances), expected = printed(OURS, script), printed(THEIRS, script)
    assert spans == expected[0]
    np.testing.assert_allclose([spans[0]["start"], spans[-1]["end"]], [16000, 16000 + len(samples)], rtol=0, atol=4000)
    for ours, theirs in zip(chances, expected[1:], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)

"""The operators and types that few models have, in forms that ONNX's node tests leave out."""

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx.models import assert_like_the_runtime, case, results_by_case, side_by_side
from tests.support import integers, required

pytestmark = pytest.mark.further
CARRIED = ["float8_e4m3fnuz", "float8_e5m2fnuz", "float6_e2m3fn", "float6_e3m2fn"]


def code(dtype):
    return required("onnx").helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def newest(cases, inputs):
    return side_by_side(cases, inputs, required("onnx").defs.onnx_opset_version())


def assert_like_the_reference(built, feeds, **tolerance):
    with np.errstate(all="ignore"):
        expected = required("onnx.reference").ReferenceEvaluator(built).run(None, feeds)
    for got, wanted in zip(tw.onnx.load(built).run(None, feeds), expected, strict=True):
        np.testing.assert_allclose(got, wanted, strict=True, **tolerance)


def test_one_program_for_images_of_any_size():
    rng = np.random.default_rng(0)
    grams = {"ngram_counts": [0, 2, 6], "ngram_indexes": [4, 0, 2, 1, 3], "pool_int64s": [0, 2, 1, 1, 2, 0, 0, 1, 2]}
    grams |= {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 2, "weights": [0.5, 1, 2, 3, 4]}
    deform = {"strides": [2, 1], "pads": [1, 0, 1, 1], "group": 2, "offset_group": 2}
    cases = [
        case(
            "MaxRoiPool", "x", np.float32([[0, 1, 0, 9, 7], [0, -9, 3, 4, 30]]), pooled_shape=[2, 3], spatial_scale=0.5
        ),
        case("DeformConv", "x", integers(4, 1, 3, 2), "offsets", integers(4), **deform),
        case("MaxPool", "x", outputs=2, kernel_shape=[2, 3], strides=[2, 2], auto_pad="SAME_LOWER"),
        case("ConvTranspose", "x", integers(2, 1, 3, 3), integers(1), strides=[2, 2], output_shape=[10, 10]),
        case("Unique", "ids", outputs=4, axis=1, sorted=0),
        case("TfIdfVectorizer", "ids", mode="TFIDF", **grams),
    ]
    declared = {"x": ("f4", [1, 2, "h", "w"]), "offsets": ("f4", [1, 24, "rows", "w"]), "ids": ("i8", ["n", "t"])}
    feeds = [
        {"x": integers(1, 2, h, w), "offsets": rng.standard_normal((1, 24, -(-h // 2), w), "f4"), "ids": ids}
        for h, w, ids in ((5, 6, rng.integers(0, 3, (2, 15))), (6, 5, rng.integers(0, 2, (3, 2))))
    ]
    assert assert_like_the_runtime(side_by_side(cases, declared), *feeds).program


def test_determinants_and_running_sums_of_any_size():
    program = tw.onnx.load(newest([case("Det", "x"), case("LogCumSumExp", "x", axis=1)], {"x": ("f8", [3, "n", "n"])}))
    for n in 0, 1, 7:
        x = np.random.default_rng(n).standard_normal((3, n, n)) * 500
        x[0, :, :1], x[1, :1, :1] = 0, 0  # one is singular, and one needs its rows exchanged
        for got, expected in zip(program.program(x), (np.linalg.det(x), np.logaddexp.accumulate(x, 1)), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-12, strict=True)


def test_casts_to_the_floats_that_are_carried():
    x = np.arange(2**16, dtype="u2").view("f2")
    x = x[np.isfinite(x)].astype("f4")
    results = tw.onnx.load(newest([case("Cast", "x", to=code(t)) for t in CARRIED], {"x": x})).run(None, {"x": x})
    for y, dtype in zip(results, CARRIED):
        largest = float(ml_dtypes.finfo(dtype).max)
        assert y.dtype == dtype and y.tobytes() == x.clip(-largest, largest).astype(dtype).tobytes()


def test_bit_casts_keep_every_code():
    pairs = [("u2", "f2"), ("bfloat16", "i2"), ("float8_e5m2fnuz", "float8_e4m3fn"), ("i1", "float8_e4m3fnuz")]
    pairs += [("float4_e2m1fn", "int4"), ("uint4", "float4_e2m1fn"), ("int2", "uint2")]
    feeds = {}
    for own, _ in pairs:
        bits = (ml_dtypes.finfo if "float" in own else ml_dtypes.iinfo)(np.dtype(own)).bits
        feeds[own] = np.arange(2**bits, dtype=f"u{np.dtype(own).itemsize}").view(own)
    cases = [case("BitCast", own, to=code(to)) for own, to in pairs]
    for [y], (own, to) in zip(results_by_case(cases, tw.onnx.load(newest(cases, feeds)).run(None, feeds)), pairs):
        assert y.dtype == to and y.tobytes() == feeds[own].tobytes(), (own, to)


def test_every_format_of_packed_blocks():
    formats = required("tilewright.onnx.operators.bits")._FORMATS
    rng, cases, feeds = np.random.default_rng(0), [], {}
    for name, (values, nbytes, _) in formats.items():
        feeds[name] = rng.integers(0, 256, 3 * nbytes, "u1")
        cases.append(case("DequantizePacked", name, format=f"gguf:{name}", shape=[3, values]))
    assert_like_the_reference(newest(cases, feeds), feeds, rtol=0)

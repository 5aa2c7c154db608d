"""ONNX's own node tests, for every operator that the front end claims."""

import functools
import importlib
import warnings

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx.models import session
from tests.support import required

pytestmark = pytest.mark.further

SHARES = 8
# These expect the very numbers that NumPy's generator draws.
REFUSED = {f"test_training_dropout{form}" for form in ("", "_mask", "_default", "_default_mask")}
# Its average counts taps beyond the padding. ONNX Runtime's and PyTorch's do not.
AS_THE_RUNTIME = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
# They expect the rounding errors of NumPy's transform in f32, where the true value is 0.
IN_F64 = {"test_dft_inverse", "test_dft_inverse_opset19"}


@functools.cache
def cases():
    """Those whose operators and types are supported, without the copies that spell out a function."""
    required("onnx")
    backend = importlib.import_module("tilewright.onnx.backend")
    with warnings.catch_warnings(action="ignore"):
        found = importlib.import_module("onnx.backend.test.case.node").collect_testcases(None)
    return [case for case in found if "_expanded" not in case.name and backend.is_compatible(case.model)]


def check(case):
    onnx, prepared = required("onnx"), tw.onnx.backend.prepare(case.model)
    for pair in case.data_sets:
        inputs, outputs = ([onnx.numpy_helper.to_array(x) if hasattr(x, "dims") else x for x in xs] for xs in pair)
        if case.name == AS_THE_RUNTIME:
            outputs = session(case.model).run(None, {"x": inputs[0]})
        if case.name in IN_F64:
            exact = np.fft.ifft(inputs[0].astype(np.float64) @ [1, 1j], axis=1)
            outputs = [np.stack([exact.real, exact.imag], -1).astype(np.float32)]
        results = prepared.run(inputs)
        runner = importlib.import_module("onnx.backend.test.runner").Runner
        runner.assert_similar_outputs([*map(np.asarray, outputs)], results, case.rtol, case.atol)


@pytest.mark.parametrize("share", range(SHARES))
def test_node_tests(share, subtests):
    assert len(cases()) > 1000
    for case in cases()[len(cases()) * share // SHARES : len(cases()) * (share + 1) // SHARES]:
        with subtests.test(case.name):
            if case.name in REFUSED:
                with pytest.raises(AssertionError):
                    check(case)
            else:
                check(case)

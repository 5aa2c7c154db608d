"""Decoders with a cache, as torch exports them."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx.models import session
from tests.frontends.onnx.test_models import exports

pytestmark = pytest.mark.further


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_cache_is_written_once_and_read_where_it_lies(attention):
    source = exports().decoder(attention)
    program, theirs = tw.onnx.load(source).program, session(source)
    for sizes in (1, 1, 0), (2, 6, 0), (1, 1, 300), (3, 1, 7), (2, 4, 9):
        feeds = exports().decoder_feeds(*sizes)
        for got, expected in zip(program(*feeds.values()), theirs.run(None, feeds), strict=True):
            np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * abs(expected).max(), strict=True)
    plan = program._build.plan
    presents = {view.buffer for view in plan.outputs[1:]}
    readers = [kernel for kernel in plan.kernels if kernel.reads() & presents]
    assert [(kernel.ops[0], len(kernel.reads() & presents)) for kernel in readers] == [("attention", 2)] * 2
    assert not any(kernel.second_pass for kernel in readers)
    for past in plan.inputs[3:]:
        [copy] = (kernel for kernel in plan.kernels if past.buffer in kernel.reads())
        assert copy.writes() < presents

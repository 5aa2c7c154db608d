"""Random graphs, each through its one program at several sizes. `--seeds` says how many."""

import contextlib

import pytest

import tilewright as tw
from tests.frontends.onnx.control.random_graphs import random_model
from tests.frontends.onnx.models import session
from tests.support import assert_same, required

pytestmark = pytest.mark.further


def test_a_random_graph(seed):
    source, all_feeds = random_model(seed)
    settings = {"graph_optimization_level": required("onnxruntime").GraphOptimizationLevel.ORT_DISABLE_ALL}
    theirs, valid = session(source, log_severity_level=4, **settings), []
    for feeds in all_feeds:
        with contextlib.suppress(Exception):  # its errors share no other class
            valid.append((feeds, theirs.run(None, feeds)))
    ours = tw.onnx.load(source)
    assert ours.program and valid
    for feeds, results in valid:
        for got, expected in zip(ours.run(None, feeds), results, strict=True):
            assert_same(got, expected)

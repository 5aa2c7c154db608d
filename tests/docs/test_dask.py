"""The Dask example, with two worker processes on the loopback interface."""

import importlib
import os
from unittest import mock

import numpy as np
import pytest

import tilewright as tw
from tests.support import reference, required


@pytest.mark.further
@mock.patch.dict(os.environ)  # Dask sets OMP_NUM_THREADS=1, which later tests' processes would inherit
def test_two_workers_give_what_one_process_does():
    distributed, example = required("dask.distributed"), importlib.import_module("dask_inference")
    program = tw.compile(example.network, tw.Desc(("batch", *example.IMAGE), "f32"))
    with example.local_cluster(2) as cluster, distributed.Client(cluster) as client:
        scores, processes = example.infer(client, program, 50, 8)
    assert len(processes - {os.getpid()}) == 2
    np.testing.assert_allclose(scores, reference(example.network, example.read(range(50))), atol=1e-4)

"""What differs most between instruction sets. Every sample has these, even under QEMU, so keep it short."""

import os
import signal

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, integers, numpy_type, threads
from tests.support.layouts import against_fence

pytestmark = [pytest.mark.always, pytest.mark.usefixtures("isa")]


@pytest.mark.parametrize("pair", ["u8 s8", "s8 u8", "s8 s8", "u8 u8", "bf16 bf16"])
def test_each_dot_instruction_over_whole_tiles_and_tails(pair):
    rng = np.random.default_rng(0)
    a, b = (
        against_fence(rng.integers(-128, 128, shape).astype(numpy_type(name)), "end")
        for name, shape in zip(pair.split(), [(15, 77), (77, 19)])
    )
    assert_same(tw.matmul(a, b, dtype="f32"), np.float32(np.float64(a) @ np.float64(b)))


@pytest.mark.filterwarnings("ignore:.*multi-threaded")  # by pytest-xdist
@pytest.mark.cpu
def test_the_pool_works_before_and_after_a_fork():
    a, b = integers(96, 200), integers(200, 64)
    with threads(3):
        program, expected = tw.compile(tw.matmul, a, b), a @ b
        assert_same(program(a, b), expected)
        if not (child := os.fork()):
            try:
                signal.alarm(60)  # a child that hangs must not outlive the test
                os._exit(int((program(a, b) != expected).any()))
            finally:
                os._exit(2)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
        assert_same(program(a, b), expected)

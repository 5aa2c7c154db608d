"""What the emitter folds, shares and promises to Triton."""

import operator
import random

from tilewright.core.dtypes import F32
from tilewright.gpu.code import Facts, Schedule
from tilewright.gpu.emitter import Emitter


def emitter():
    return Emitter(Facts(), Schedule(16, 16))


def test_constants_fold_and_a_promised_divisor_divides():
    rng, e = random.Random(0), emitter()
    pool = [(n, make(n)) for n in (1, 6, 16, 48, 640) for make in (e.integer, e.number)]
    for _ in range(500):
        (x, a), (y, b) = rng.choices(pool, k=2)
        op = rng.choice([operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod])
        if 0 < (expected := op(x, y)) < 1 << 15:
            got = op(a, b)
            assert expected % got.divisor == 0 and got.known in (None, expected), (op, x, y)
            pool.append((expected, got))


def test_a_value_is_shared_only_where_it_is_in_scope():
    e = emitter()
    n = e.number(100)
    before = n + 1
    with e.loop(0, n):
        assert n + 1 is before
        inside = n + 2
    assert n + 2 is not inside


def test_minus_zero_is_written_as_its_bits():
    e = emitter()
    e.number(1), e.constant(-0.0, F32)
    assert str(1 << 31) in e.code("kernel", 1).source.text

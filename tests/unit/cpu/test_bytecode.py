"""A plan's arithmetic, against Python's."""

import operator
import random

import pytest

import tilewright as tw
from tests.support import refused
from tilewright.core.arrays import words_at
from tilewright.core.desc import Desc
from tilewright.core.dims import Symbol, evaluate, maximum, minimum, variable
from tilewright.core.dtypes import U8
from tilewright.cpu.assembly import assembled
from tilewright.engine.machine import Conditions
from tilewright.engine.memory_plan import MemoryPlan
from tilewright.kernels.view import View

SYMBOLS = [Symbol.of_input(name, 1) for name in "abc"]
A, B, C = map(variable, SYMBOLS)
OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, minimum, maximum]


def native(dim, *sizes, gaps=()):
    """It is the stride of an argument, which the table then holds."""
    memory = MemoryPlan([], [View.new(Desc.of((1,), U8, (dim,)))], ())
    bound = assembled([], {}, {}, memory, {}, Conditions(gaps=dict(gaps))).bind(dict(zip(SYMBOLS, sizes)), 1)
    return words_at(words_at(bound.head.layouts, 1)[0], 3)[2]


def test_random_formulas_of_any_sign(seed):
    draw = random.Random(seed)

    def formula(depth):
        if not depth:
            return draw.choice([A, B, C])
        right = draw.choice([formula(depth - 1), draw.choice([-3, 2, 7])])
        return draw.choice(OPERATIONS)(formula(depth - 1) + C, right if right != 0 else B)

    for _ in range(10):
        dim, sizes = formula(3), [draw.randint(-9, 9) for _ in SYMBOLS]
        assert native(dim, *sizes) == evaluate(dim, dict(zip(SYMBOLS, sizes)))


@pytest.mark.parametrize("dim", [A * B, A * (1 << 30) + B * (1 << 30), A + (1 << 64), -A * B * 2])
def test_an_overflow_is_refused(dim):
    with refused("program: the sizes are too large"):
        native(dim, 1 << 32, 1 << 32)


def test_the_first_requirement_that_fails_gives_its_message():
    gaps = [(A - 1, "first"), (B - A, "second"), (-B, "third")]
    with pytest.raises(tw.InvalidArgument, match="second"):
        native(A, 5, 4, gaps=gaps)

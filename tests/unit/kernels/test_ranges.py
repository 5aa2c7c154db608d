import itertools
import random

from tilewright.core.dims import Symbol, evaluate, maximum, minimum, symbols, variable
from tilewright.kernels.ranges import upper_bound, upper_bounds

N, OFFSET, A, B = Symbol("n"), Symbol.of_input("offset", 0), Symbol("#0"), Symbol("#1")
MOST = upper_bounds([(A, variable(N)), (B, variable(A) + 1)])
FUNCTIONS = [lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b, lambda a, b: a // b if b != 0 else a]


def formula(rng, depth):
    if not depth:
        return rng.choice([*map(variable, (N, OFFSET, A, B, A, B)), -2, 3])
    return rng.choice([*FUNCTIONS, minimum, maximum])(formula(rng, depth - 1), formula(rng, rng.randrange(depth)))


def test_no_data_exceeds_the_bound():
    rng = random.Random(0)
    for dim in (formula(rng, 3) for _ in range(150)):
        bound = upper_bound(dim, MOST)
        assert symbols([bound]) <= {N, OFFSET}
        for n, offset in itertools.product((0, 1, 4), (-3, 2)):
            given = {N: n, OFFSET: offset}
            greatest = max(evaluate(dim, {**given, A: a, B: b}) for a in range(n + 1) for b in range(a + 2))
            assert greatest <= evaluate(bound, given), dim


def test_usual_sizes_get_no_more_than_they_need():
    n, a = variable(N), variable(A)
    assert [upper_bound(dim, MOST) for dim in (4 * a * a, n - a, minimum(a, 9))] == [4 * n * n, n, minimum(n, 9)]

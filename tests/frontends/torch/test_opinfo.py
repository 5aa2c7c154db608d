"""A drawn few of torch's OpInfo operators. `python -m tests.frontends.torch.opinfo` runs them all."""

import random

import pytest

pytestmark = pytest.mark.further


def test_no_operator_is_wrong_or_crashes(request):
    from tests.frontends.torch import opinfo  # only now, since it takes seconds

    seed = random.Random(request.config.getoption("sample_seed")).randrange(1 << 30)
    drawn = {name: opinfo.judged(name, 3, seed) for name in random.Random(seed).sample([*opinfo.OPERATORS], 12)}
    assert not {name: found for name, found in drawn.items() if found[0] in (opinfo.WRONG, opinfo.CRASHED)}
    assert any(kind == opinfo.OURS for kind, _ in drawn.values())

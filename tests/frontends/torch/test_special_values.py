"""`torch.compile` against eager mode on special values, forward and backward.

Compiling is slow, so `--sample-seed` draws a type for each expression, and whether it is differentiated. With
`--every-type` each runs in all the types that torch takes, with gradients.
"""

import functools
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.frontends.torch.cases import EXACT, NEAR, TYPES
from tests.frontends.torch.differential import Case, differences, run_compiled
from tilewright.torch.decompositions import decompositions
from tilewright.torch.operators.rule import RULES

pytestmark = pytest.mark.further

# Their code differs from type to type, so they always run in each.
IN_EVERY_TYPE = "a // divisor", "a % divisor", 'a.div(divisor, rounding_mode="trunc")', "a**b", "v % 0.3", "v * 0.3"
IN_EVERY_TYPE += "v < 259", "torch.sign(v)"
GRADIENTS_IN_TORCH = "_weight_norm_interface_backward empty_like logit_backward polygamma soft_margin_loss_backward"
# Eager mode on the CPU calls others in their place, or they are random or whole layers, with tests of their own.
ONLY_IN_TRACES = """
    _euclidean_dist _fused_rms_norm _fused_rms_norm_backward _native_batch_norm_legit.no_stats
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training _native_multi_head_attention _reshape_alias
    _transformer_encoder_layer_fwd _unsafe_index alias bernoulli cudnn_batch_norm cudnn_batch_norm_backward lift_fresh
    lift_fresh_copy native_dropout native_dropout_backward prims.convert_element_type prims.scalar_tensor true_divide
    unsafe_split _unsafe_index_put
"""


def case_of(text, dtype, seed, wants_gradients=True):
    """None if torch does not take the type."""
    cases = (Case(text, dtype, seed, has_gradients) for has_gradients in (wants_gradients, False))
    return next((case for case in cases if case.eager()), None)


@functools.cache
def drawn(text, seed):
    chance = random.Random(f"{text} {seed}")
    types, wants_gradients = chance.sample([*TYPES.values()], len(TYPES)), chance.random() < 0.5
    return next(filter(None, (case_of(text, dtype, seed, wants_gradients) for dtype in types)))


def is_documented(operator, reason, dtype):
    is_product_of_integers = "floats of one type" in reason and not dtype.is_floating_point
    is_of_other_type = "torch.int16" in reason or "up to 32 bits" in reason
    return is_product_of_integers or is_of_other_type or operator.split(".")[1] in GRADIENTS_IN_TORCH.split()


@pytest.mark.parametrize("texts", [EXACT, NEAR], ids=["exact", "near"])
@pytest.mark.parametrize("dtype", TYPES.values(), ids=TYPES)
def test_special_values_give_what_they_do_in_eager_mode(dtype, texts, request):
    seed, takes_all = request.config.getoption("sample_seed"), request.config.getoption("every_type")
    cases = [
        case_of(text, dtype, seed, takes_all) if takes_all or text in IN_EVERY_TYPE else drawn(text, seed)
        for text in texts
    ]
    cases = [case for case in cases if case and case.dtype is dtype]
    for start in range(0, len(cases), 60):
        some = cases[start : start + 60]
        outcomes, report = run_compiled(some)
        assert not [difference for pair in zip(some, outcomes) for difference in differences(*pair)]
        assert report.programs
        assert not [pair for pair in report.left if not is_documented(*pair, dtype)]


def test_the_expressions_use_every_operator():
    used = set()

    class Listening(TorchDispatchMode):
        def __torch_dispatch__(self, function, _, arguments=(), keywords=None):
            name, overload = function.__name__.split(".")
            used.update((name, name.removesuffix("_"), f"{name}.{overload}"))
            return function(*arguments, **keywords or {})

    with Listening():
        for text in EXACT + NEAR:
            assert any(case_of(text, dtype, "0") for dtype in (torch.float32, torch.int64)), text
    ours = {*RULES, *(target.overloadpacket.__name__ for target in decompositions())}
    assert not sorted(ours - used - set(ONLY_IN_TRACES.split()))

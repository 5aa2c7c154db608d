"""Pretrained models from the hub through `torch.compile`."""

import pytest
import torch

from tests.frontends.torch.support import assert_alike, compiled
from tests.support import required
from tilewright.torch import record

pytestmark = pytest.mark.further


@pytest.mark.parametrize("name", ["RESNET", "MINILM", "VIT", "GPT2"])
@torch.no_grad()
def test_a_model_matches_eager_mode_with_nothing_left_to_torch(name):
    model = getattr(required("benchmarks.suites.compiled"), name)
    module, inputs = model.load(), model.inputs(2, 12) if model.tokens else model.inputs()
    if model.tokens:
        inputs["attention_mask"][1, 8:] = 0
    with record() as report:
        got = compiled(module)(**inputs)[0]
    assert_alike(got, module(**inputs)[0], 1e-4)
    assert len(report.programs) == 1 and not report.left


def test_ten_steps_of_fine_tuning_follow_eager_modes_losses():
    model = required("benchmarks.suites.compiled").MINILM

    def losses(compile):
        module, inputs = model.load().train(), model.inputs(2, 8)
        del module.encoder.layer[2:]
        run, optimizer = compile(module), torch.optim.SGD(module.parameters(), lr=0.01)
        torch.manual_seed(0)  # for dropout
        for _ in range(10):
            loss = torch.nn.functional.cross_entropy(run(**inputs)[0][:, 0], torch.tensor([3, 7]))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    expected = [*losses(lambda module: module)]
    assert expected[-1] < expected[0]
    assert [*losses(compiled)] == pytest.approx(expected, rel=1e-3)

"""A compiled model answers with the weights that it has now, and a frozen one notices all that torch counts."""

import gc
import pickle
import weakref

import numpy as np
import pytest
import torch

import tilewright as tw
from tests.frontends.torch.support import assert_alike, checked, compiled, normal

pytestmark = pytest.mark.further
nn = torch.nn
FROZEN = {"freezing": True}


def step(model, optimizer, **settings):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer(model.parameters(), lr=0.25, **settings).step()


COUNTED = {
    "in place": lambda model: model.weight[3, 5].add_(1),
    "an optimizer": lambda model: step(model, torch.optim.SGD),
    "load_state_dict": lambda model: model.load_state_dict(nn.Linear(20, 10).state_dict()),
    "a swap of .data": lambda model: setattr(model.bias, "data", normal(10)),
    "a new parameter": lambda model: setattr(model, "weight", nn.Parameter(normal(10, 20))),
    "one of our operations": lambda model: tw.relu(model.weight, out=model.weight),
}
UNSEEN = {
    "fused SGD": lambda model: step(model, torch.optim.SGD, fused=True),
    "fused AdamW": lambda model: step(model, torch.optim.AdamW, fused=True),
    "through .data": lambda model: model.weight.data[3, 5].fill_(7),
    "through NumPy": lambda model: model.weight.detach().numpy()[4, 6:7].fill(3),
    "through the storage": lambda model: model.bias.untyped_storage().fill_(0),
}


def is_packed(program):
    return len(program.inputs) == 1


@pytest.mark.parametrize("options", [None, {"pack_weights": False}])
def test_every_change_of_weights_shows_and_compiles_nothing(options):
    model, x = nn.Linear(20, 10), normal(4, 20)
    ours = compiled(model, options=options)
    program = checked(ours, model, x)
    for name, change in (COUNTED | UNSEEN).items():
        with torch.no_grad():
            change(model)
        assert checked(ours, model, x) is program, name


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_every_kind_of_tensor_that_a_model_reads_is_read_at_each_call(mode):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(3, 4, 3).requires_grad_(False), nn.BatchNorm2d(4).eval()
            self.attribute, self.number = normal(4, 1, 1), 2.0

        def forward(self, x):
            y = self.norm(self.conv(x)) * self.attribute
            return y * self.number + closed_over + torch.tensor([1.0, 2.0]) + taken_as_constant()

    with mode():
        model, x, closed_over, assumed = Model(), normal(1, 3, 4, 4), normal(2), normal(2, 2)
        taken_as_constant = torch.compiler.assume_constant_result(lambda: assumed)
        ours = compiled(model, fullgraph=True)
        assert_alike(ours(x), model(x))
        for tensor in model.conv.weight, model.norm.running_var, model.attribute, closed_over, assumed:
            tensor.data.view(-1)[1] += 1
            assert_alike(ours(x), model(x))
        model.number = 3.0
        assert_alike(ours(x), model(x))


def test_only_literals_are_packed():
    array = np.ones(2, np.float32)
    opaque = torch.compiler.allow_in_graph(lambda x: x + torch.from_numpy(array))

    def function(x):
        return opaque(x * torch.tensor([2.0, 3.0]))

    ours = compiled(function, fullgraph=True)
    assert len(checked(ours, function, normal(2)).inputs) == 2
    array[1] = 5
    checked(ours, function, normal(2))


def test_frozen_weights_are_packed_once_and_again_when_torch_sees_them_change():
    model, x = nn.Linear(20, 10), normal(4, 20)
    ours = compiled(model, options=FROZEN)
    program = checked(ours, model, x)
    for name, change in COUNTED.items():
        assert checked(ours, model, x) is program
        with torch.no_grad():
            change(model)
        latest = checked(ours, model, x)
        assert is_packed(latest) and latest is not program, name
        program = latest


@pytest.mark.parametrize("options", [None, FROZEN])
def test_modules_of_one_class_keep_their_own_weights_and_let_them_go(options):
    run, x = compiled(lambda model, x: model(x), options=options), normal(4, 20)
    with torch.inference_mode():  # whose tensors count no writes
        uncounted = nn.Linear(20, 10)
    models = [nn.Linear(20, 10), nn.Linear(20, 10), uncounted]
    programs = [checked(lambda x, model=model: run(model, x), model, x) for model in models * 2]
    assert programs[:3] == programs[3:] and (programs[0] is programs[1]) == (not options)
    second = weakref.ref(programs[1] if options else models[1].weight)
    del programs, models[1]
    gc.collect()
    assert second() is None


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.other, self.layer = nn.Embedding(512, 64), nn.Embedding(512, 64), nn.Linear(64, 64)

    def forward(self, ids):
        return self.layer(self.table(ids) + self.other(ids)) @ self.table.weight.T


def test_graphs_share_one_copy_of_frozen_weights_which_goes_when_they_change():
    def held(rows):
        program = checked(ours, model, torch.arange(rows))
        return {id(data): weakref.ref(data) for data in program._engine.executable.image.constants if len(data) > 1024}

    model = Tied()
    ours = compiled(model, options=FROZEN, dynamic=False)
    first = held(1)
    assert sorted(len(data()) for data in first.values()) == [model.layer.weight.nbytes, model.table.weight.nbytes]
    assert held(40).keys() == first.keys()
    model.load_state_dict(Tied().state_dict())
    second = held(40)  # and the graph for one row never runs again
    gc.collect()
    assert not any(data() is not None for data in first.values())
    model.table.weight.data[3, 5] += 1
    torch.compiler.reset()
    assert held(40).keys() != second.keys()


def test_a_frozen_program_pickles_and_reads_nothing_of_torchs():
    model, x = nn.Sequential(nn.Linear(20, 400), nn.LayerNorm(400)), normal(4, 20)
    program, expected = checked(compiled(model, options=FROZEN), model, x), model(x).detach()
    for parameter in model.parameters():
        parameter.data.zero_()
    for each in program, pickle.loads(pickle.dumps(program)):
        assert_alike(each(x)[0], expected)


@pytest.mark.parametrize(
    "options, inductors, packs",
    [({"pack_weights": True}, False, True), (None, True, True), ({"freezing": False}, True, False)],
)
def test_the_ways_to_ask_for_freezing(options, inductors, packs):
    model, x = nn.Linear(20, 10), normal(4, 20)
    with torch._inductor.config.patch(freezing=inductors):
        ours = compiled(model, options=options)
        assert is_packed(checked(ours, model, x)) == packs
        with torch.no_grad():
            model.weight.mul_(2)
        checked(ours, model, x)


def test_inductors_freezing_leaves_training_alone():
    model, x = nn.Linear(20, 10), normal(4, 20)
    model.weight.requires_grad_(False)
    with torch._inductor.config.patch(freezing=True):
        ours = compiled(model)
        ours(x)
        model.weight.data[3, 5] = 7
        assert_alike(ours(x), model(x))


@pytest.mark.parametrize("options", [{"pack": True}, {"freezing": 1}, {"freezing": True, "pack_weights": False}])
def test_other_options_are_refused(options):
    with pytest.raises(Exception, match=r'options: expected "freezing" (or|and) "pack_weights"'):
        compiled(lambda x: x + 1, options=options)(normal(3))


@pytest.mark.parametrize("options", [None, FROZEN])
def test_inputs_weights_and_results_can_be_resized_afterwards(options):
    model = nn.Linear(20, 10)
    ours = compiled(model, options=options)
    with torch.no_grad():
        for _ in range(2):
            y = ours(x := normal(4, 20))
            assert [x.resize_(999).numel(), y.resize_(999).numel()] == [999, 999]
        model.weight.untyped_storage().resize_(1 << 20)
        assert_alike(ours(normal(4, 20)), model(normal(4, 20)))

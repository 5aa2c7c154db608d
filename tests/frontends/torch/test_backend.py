"""What `torch.compile(backend="tilewright")` promises beyond each operator's values."""

import os
import re
import socket
import subprocess
import sys

import pytest
import torch

import tilewright as tw
from tests.frontends.torch.support import assert_alike, assert_translated, checked, compiled, normal
from tests.support import no_new_code, required
from tilewright.cpu.runtime import threads
from tilewright.cpu.runtime.pool import Control
from tilewright.torch import record, segment

pytestmark = pytest.mark.further
nn, F = torch.nn, torch.nn.functional


def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1), nn.Dropout(0.3)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))


def test_ten_training_steps_follow_eager_mode():
    def train(model, run):
        torch.manual_seed(1)
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
        for step in range(10):
            loss = F.cross_entropy(run(normal(4, 3, 10, 10, seed=step)), torch.arange(4))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        del (state := model.state_dict())["0.bias"]  # the norm after it leaves it a gradient of rounding errors
        return torch.stack(losses), state, run.eval()(normal(4, 3, 10, 10))

    ours, theirs = network(), network()
    with record() as report:
        got = train(ours, compiled(ours))
    assert_alike(got, train(theirs, theirs), 1e-4)
    assert {name for name, _ in report.left} == {"aten.bernoulli.p", "aten.empty.memory_format"}


def test_a_profile_names_modules_and_nodes():
    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()))
    with torch.no_grad(), record() as report:
        compiled(lambda x: model(x))(normal(3, 8))
    [(program, arguments)] = report.programs.items()
    assert "0.0/addmm, " in (table := program.profile(*arguments)) and "0.1/relu" in table


@pytest.mark.parametrize("freezing", [False, True])
def test_a_new_size_compiles_nothing(freezing):
    model = network().eval()
    ours = compiled(model, dynamic=True, options={"freezing": freezing})
    program = checked(ours, model, normal(2, 3, 12, 14))
    with no_new_code():
        assert checked(ours, model, normal(5, 3, 17, 11)) is program


def test_run_time_sizes_and_numbers_in_training():
    def function(x, count, factor):
        rows = x.reshape(-1, 2).softmax(0) * x.shape[0] ** -0.5
        return rows.mean(0) * factor + count, x[:count].sum() / x.shape[1], torch.arange(x.shape[0] + count)

    ours = compiled(function, dynamic=True)
    for shape, count, factor in ((4, 6), 2, 0.5), ((5, 8), 3, 0.5):
        assert_translated(function, normal(*shape), count, factor, ours=ours, gradients=True)
    assert_alike(ours(normal(5, 8), -2, 1.5), function(normal(5, 8), -2, 1.5))  # a negative number is no size


def test_inductors_modes_are_accepted():
    for mode in "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs":
        assert_translated(torch.relu, normal(3), ours=compiled(torch.relu, mode=mode))


def test_autocast():
    model, x = network().eval(), normal(4, 3, 10, 10)
    ours = compiled(model)
    with torch.autocast("cpu"):
        for has_gradients in False, True:
            with torch.set_grad_enabled(has_gradients), record() as report:
                got, expected = ours(x), model(x)
            assert got.dtype == torch.bfloat16 and not report.left
            assert_alike(got, expected, 0.02)
    assert_alike(*(torch.autograd.grad(y.square().sum(), model[4].weight) for y in (got, expected)), 0.03)


def test_results_share_memory_and_inputs_are_written_as_in_eager_mode():
    def function(x, y):
        x[1:].mul_(2)
        z = y.t() + 1
        return x[0], z, z[1:].t(), z.expand(2, -1, -1), y.clone(), z.clone(), y + 1

    def sharing(tensors):
        addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors]
        return [*map(addresses.index, addresses)]

    ours = compiled(function)
    for is_same in False, True:
        runs = []
        for run in ours, function:
            x = normal(3, 4)
            inputs = x, x if is_same else normal(3, 4, seed=1)
            runs.append([*inputs, *run(*inputs)])
        assert_alike(*runs)
        assert sharing(runs[0]) == sharing(runs[1])


def test_what_stays_with_torch_is_reported():
    def function(x, w):
        y = F.conv2d(F.conv2d(x, w), w).relu()
        return torch.fft.rfft(y).abs() * 2 + y.flatten(1).logcumsumexp(1).mean() + torch.i0(y.tanh()).sum()

    x, w = normal(2, 3, 8, 8), normal(3, 3, 3, 3).requires_grad_()
    with record() as report:
        got = compiled(function)(x, w)
        gradient = torch.autograd.grad(got.sum(), w)
    expected = function(x, w)
    assert_alike((got, gradient), (expected, torch.autograd.grad(expected.sum(), w)))
    assert "1 x aten.i0.default stays with torch: tilewright has no such operation" in str(report)
    assert ("aten.abs.default", "it has a tensor of torch.complex64") in report.left
    assert 0 < report.in_programs < report.in_graphs < report.seconds


def test_sizes_that_depend_on_the_data_stay_with_torch():
    def function(x):
        return (x[x > 0] * 2).sum() + x.exp() * x.max().item()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        assert_alike(compiled(function, fullgraph=True)(normal(9)), function(normal(9)))


def test_a_graph_that_the_engine_refuses_runs_in_torch(monkeypatch):
    def refuse(*_, **__):
        raise tw.Unsupported("not on this engine")

    monkeypatch.setattr(segment, "compile", refuse)
    with record() as report:
        assert_alike(compiled(lambda x: x + 1)(normal(3)), normal(3) + 1)
    assert [*report.left] == [("the whole graph", "not on this engine")]


@pytest.mark.parametrize("index", [-1, 5])
def test_an_index_that_torch_refuses_is_refused(index):
    with torch.no_grad(), pytest.raises(tw.InvalidArgument, match="indices"):
        compiled(nn.Embedding(5, 4))(torch.tensor([0, index]))


def test_kernels_run_on_torchs_threads():
    ours, x = compiled(lambda x: (x @ x).relu()), normal(256, 256)
    before, workers, own = torch.get_num_threads(), threads.control[Control.WORKERS], tw.get_num_threads()
    results = []
    try:
        for count in 1, workers + 3:
            torch.set_num_threads(count)
            with record() as report:
                results.append(ours(x))
            [program] = report.programs
            assert [key[0][0] for key in program._runs][-1] == count
    finally:
        torch.set_num_threads(before)
    assert (threads.control[Control.WORKERS], tw.get_num_threads()) == (workers, own)
    assert torch.equal(*results)
    assert_alike(results[0], (x @ x).relu())


def test_two_processes_of_ddp_train_as_one_of_eager_mode():
    required("sklearn")
    import ddp

    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = "--nnodes=1", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, ddp.__file__, "--epochs=2"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert losses == pytest.approx(ddp.train(ddp.network(), 2), rel=5e-3)
    assert float(re.search(r"(\S+)% of", done.stdout)[1]) > 80

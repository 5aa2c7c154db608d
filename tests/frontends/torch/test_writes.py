"""Writes to a graph's inputs: they are eager mode's, and touch only the part that changes."""

import pytest
import torch

import tilewright as tw
from tests.frontends.torch.support import assert_alike, assert_translated, compiled, normal
from tilewright.core.dims import evaluate, product
from tilewright.kernels.plan import Map
from tilewright.torch import segment

pytestmark = pytest.mark.further


@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_a_cache_is_not_copied(dynamic):
    def step(caches, new, position):
        a, b, c, d, e, f = caches
        a.index_copy_(1, position, new)
        b[:, position] = new
        c[:, 3:4] = new
        c[1, 5] += new[0, 0]
        d.scatter_(1, position.expand(2, 1, 8), new)
        e[:, 2].mul_(2)
        (f if dynamic else f.view(-1, 8))[position // 4] = new[0]
        return a, [(cache @ new.mT).sum(1) for cache in caches]

    inputs = [normal(2, 50, 8, seed=n) for n in range(6)], normal(2, 1, 8), torch.tensor([7])
    report = assert_translated(step, *inputs, ours=compiled(step, dynamic=dynamic))
    [program] = report.programs
    maps = [kernel for kernel in program._build.plan.kernels if isinstance(kernel, Map)]
    assert max(evaluate(product(kernel.sizes)) for kernel in maps) <= 2 * 8


@torch.no_grad()
def test_old_values_are_read_before_they_are_overwritten():
    def function(x, y, z, w, position):
        old, shifted = x.clone(), z[:-1].clone()
        x.copy_(y)
        y.copy_(old)
        z[1:] = shifted
        before = w.clone()
        w[position] = 0
        return old, before + w, w.clone()

    assert_translated(function, *(normal(5, 4, seed=n) for n in range(4)), torch.tensor([1, 3]))


@torch.no_grad()
def test_inputs_with_gaps_and_other_layouts_are_written():
    def function(x, y, z, position):
        x.add_(1)
        y[position] = 2
        z.view(-1)[position] = 3

    ours, results = compiled(function), []
    for run in ours, function:
        results.append([normal(6, 4), normal(4, 6), normal(2, 3)])
        run(results[-1][0][::2], results[-1][1].t(), results[-1][2], torch.tensor([1, 4]))
    assert_alike(*results)


def between_programs(x, y, position):
    before = torch.linalg.det(x).exp() + x.sum()
    x[position] = y
    y += 1
    return torch.linalg.det(torch.linalg.inv(x) + 1) * before


@pytest.mark.parametrize("refused", [None, 0, 2])
@torch.no_grad()
def test_a_write_between_torchs_operators_happens_once(refused, monkeypatch):
    calls, usual = iter(range(9)), segment.compile

    def compile(*arguments, **keywords):
        if next(calls) == refused:
            raise tw.Unsupported("not on this engine")
        return usual(*arguments, **keywords)

    monkeypatch.setattr(segment, "compile", compile)
    results = []
    for run in compiled(between_programs), between_programs:
        inputs = normal(4, 4), normal(1, 4), torch.tensor([2])
        results.append((run(*inputs), run(*inputs[:2], torch.tensor([0])), inputs))
    assert_alike(*results, tolerance=1e-4)


def test_a_write_is_counted_so_that_autograd_notices_it():
    x, w = normal(3), normal(3).requires_grad_()
    y = (x * w).sum()
    compiled(lambda x: x.add_(1))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()

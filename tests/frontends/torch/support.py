"""Comparing `torch.compile` with eager mode."""

import logging

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import tilewright.torch

logging.getLogger("torch.__trace").setLevel(logging.INFO)  # pytest's handler would have it print every graph


def compiled(function, **settings):
    torch.compiler.reset()
    return torch.compile(function, backend="tilewright", **settings)


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def whole(low, high, *shape, dtype=torch.int64):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(high + sum(shape))).to(dtype)


def assert_alike(got, expected, tolerance=1e-5):
    """In type, shape and layout; integers exactly, and floats within `tolerance` times the largest finite one."""
    got, expected = tree_leaves(got), tree_leaves(expected)
    assert len(got) == len(expected)
    for number, (ours, theirs) in enumerate(zip(got, expected)):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs
            continue
        bound = 0
        if theirs.is_floating_point() and theirs.numel():
            largest = theirs.detach().nan_to_num(0, 0, 0).abs().max().item()
            bound = max(tolerance, 2 * torch.finfo(theirs.dtype).eps) * largest
        message = f"result {number}: {{}}".format
        torch.testing.assert_close(ours, theirs, rtol=0, atol=bound, equal_nan=True, msg=message)
        assert _strides(ours) == _strides(theirs), message("other strides")


def checked(ours, model, x):
    """The one program that ran, having given eager mode's result."""
    with torch.no_grad(), tilewright.torch.record() as report:
        assert_alike(ours(x), model(x))
    [program] = report.programs
    return program


def _strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1 and tensor.numel()]


def assert_translated(function, *inputs, ours=None, gradients=False, tolerance=1e-5):
    """Equal to eager mode, with nothing left to torch. With `gradients`, so are those of every float input."""

    def run(function):
        own = tree_map_only(
            torch.Tensor, lambda x: x.clone().requires_grad_(gradients and x.is_floating_point()), inputs
        )
        results = function(*own)
        if not gradients:
            return results, own
        varying = [x for x in tree_leaves(results) if x.requires_grad]
        seeds = [normal(*x.shape, dtype=x.dtype, seed=n) for n, x in enumerate(varying)]
        found = torch.autograd.grad(varying, [x for x in tree_leaves(own) if getattr(x, "requires_grad", 0)], seeds)
        return results, [x.contiguous() for x in found]

    with tilewright.torch.record() as report:
        got = run(ours or compiled(function, fullgraph=True))
    assert_alike(got, run(function), tolerance)
    assert report.programs
    assert not report.left, report.left
    return report

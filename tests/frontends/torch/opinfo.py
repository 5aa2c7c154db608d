"""Torch's own catalogue of operators, in f32: which run wholly in our programs, and whether any is wrong.

python -m tests.frontends.torch.opinfo [--samples 4] [--seed 0] [--gradients] [--dynamic] [NAME ...]
"""

import argparse
import logging
import random
import sys
import textwrap
import warnings
from collections import defaultdict

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import tilewright.torch

OURS, PARTLY, UNTRACED = (
    "run wholly in our programs",
    "run partly or wholly in torch",
    "are not captured whole by torch",
)
TORCHS, WRONG, CRASHED = "differ from eager mode under torch's own tracing too", "are wrong", "crash"
VERDICTS = OURS, PARTLY, UNTRACED, TORCHS, WRONG, CRASHED  # from the best to the worst
OPERATORS = {op.full_name: op for op in op_db if torch.float32 in op.supported_dtypes("cpu")}


def samples_of(op, count, seed, has_gradients):
    """A drawn few. Among them are one with an empty tensor and one with a scalar, if there are any."""
    torch.manual_seed(seed)
    given = op.sample_inputs("cpu", torch.float32, requires_grad=has_gradients, set_seed=False)
    samples = [((sample.input, *sample.args), sample.kwargs) for sample in given]
    random.Random(f"{op.full_name} {seed}").shuffle(samples)
    for is_edge in lambda x: not x.numel(), lambda x: not x.ndim:
        place = next((n for n, sample in enumerate(samples) if any(map(is_edge, _tensors(sample)))), 0)
        samples[:0] = [samples.pop(place)] if samples else []
    return samples[:count]


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _outcome(op, samples, backend=None, **settings):
    """The results, the inputs afterwards, and any gradients. One graph holds all samples, since tracing is slow."""

    def own(x):
        is_plain = x.layout == torch.strided and x.is_contiguous() and not x.storage_offset()
        return x.detach().clone().requires_grad_(x.requires_grad) if is_plain else x

    samples, call = tree_map_only(torch.Tensor, own, samples), op.op
    inputs = _tensors(samples)

    def function(inputs):  # all else is closed over, and so a constant
        given = iter(inputs)
        return [
            call(*args, **kwargs)
            for args, kwargs in tree_map(lambda x: next(given) if isinstance(x, torch.Tensor) else x, samples)
        ]

    torch.compiler.reset()
    torch.manual_seed(0)
    results = (torch.compile(function, backend=backend, **settings) if backend else function)(inputs)
    varying = [y for y in _tensors(results) if y.requires_grad and y.layout == torch.strided]
    if not varying or not (wanted := [x for x in inputs if x.requires_grad]):
        return results, inputs
    seeds = [(torch.arange(y.numel()) % 3 * 0.75 - 0.5).to(y.dtype).view(y.shape) for y in varying]
    return results, inputs, torch.autograd.grad(varying, wanted, seeds, materialize_grads=True)


def _difference(op, got, expected):
    if op.has_nondeterministic_output or "empty" in op.name:
        got, expected = tree_map_only(torch.Tensor, torch.zeros_like, (got, expected))
    try:
        torch.testing.assert_close(tree_leaves(got), tree_leaves(expected), rtol=1e-4, atol=1e-4, equal_nan=True)
    except (AssertionError, TypeError) as error:
        return " ".join(str(error).split())
    return None


def _trial(op, samples, expected, backend, **settings):
    with tilewright.torch.record() as report:
        try:
            got = _outcome(op, samples, backend, **settings)
        except Exception as error:
            return CRASHED, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    if difference := _difference(op, got, expected):
        return WRONG, difference
    return (PARTLY if report.left else OURS), "; ".join(": ".join(pair) for pair in report.left)


def verdict(op, samples, dynamic=False):
    """And the reason for it."""

    def each_alone():
        return max((verdict(op, [sample], dynamic) for sample in samples), key=lambda pair: VERDICTS.index(pair[0]))

    try:
        expected = _outcome(op, samples)
    except Exception as error:
        return each_alone() if len(samples) > 1 else (UNTRACED, f"eager mode refuses the sample: {error}"[:200])
    found = _trial(op, samples, expected, "tilewright", fullgraph=True, dynamic=dynamic)
    if found[0] in (OURS, PARTLY):
        return found
    is_whole = _trial(op, samples, expected, "aot_eager", fullgraph=True, dynamic=dynamic)[0] != CRASHED
    if not is_whole and (found := _trial(op, samples, expected, "tilewright", dynamic=dynamic))[0] in (OURS, PARTLY):
        return UNTRACED, ""
    if _trial(op, samples, expected, "aot_eager", dynamic=dynamic)[0] == OURS:
        return found
    return each_alone() if len(samples) > 1 else (TORCHS, found[1])


def judged(name, count=4, seed=0, gradients=False, dynamic=False):
    op = OPERATORS[name]
    with warnings.catch_warnings(action="ignore"):
        return verdict(op, samples_of(op, count, seed, gradients and op.supports_autograd), dynamic)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=OPERATORS, metavar="NAME", help="operators (default: all)")
    parser.add_argument("--samples", type=int, default=4, help="the most samples of each operator")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gradients", action="store_true", help="run the backward pass too")
    parser.add_argument("--dynamic", action="store_true", help="with run-time sizes")
    given, found = parser.parse_args(), defaultdict(list)
    if unknown := set(given.names) - OPERATORS.keys():
        parser.error(f"no such operators: {', '.join(sorted(unknown))}")
    logging.disable(logging.ERROR)
    for name in given.names:
        kind, reason = judged(name, given.samples, given.seed, given.gradients, given.dynamic)
        found[kind].append(name)
        if reason:
            print(f"{name} [{kind}] {reason}", flush=True)
    for kind in VERDICTS:
        print(f"\n{len(found[kind])} of {len(given.names)} {kind}\n{textwrap.fill(' '.join(found[kind]), 120)}")
    return bool(found[WRONG] or found[CRASHED])


if __name__ == "__main__":
    sys.exit(main())

"""Running many expressions in one compiled graph, and finding where they differ from eager mode."""

import warnings
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves

import tilewright.torch
from tests.frontends.torch.cases import EXACT, GLOBALS, operands
from tests.frontends.torch.support import compiled


@dataclass
class Case:
    text: str
    dtype: torch.dtype
    seed: str
    has_gradients: bool

    def __post_init__(self):
        known = operands(self.dtype, self.seed)
        self.given = {name: known[name] for name in compile(self.text, "", "eval").co_names if name in known}
        self.function = eval(f"lambda {', '.join(self.given)}: {self.text}", GLOBALS)

    def inputs(self, change=torch.clone):
        return [change(x).requires_grad_(self.has_gradients and x.is_floating_point()) for x in self.given.values()]

    def eager(self, change=torch.clone):
        """The results and the gradients, or None where torch does not take these types."""
        inputs = self.inputs(change)
        try:
            with warnings.catch_warnings(action="ignore"):
                return outcomes([self.function(*inputs)], [inputs])[0]
        except (RuntimeError, TypeError, ValueError):
            return None


def outcomes(results, inputs):
    """For each case, its results and the gradients of its inputs."""
    results = [tree_leaves(each) for each in results]
    if varying := [y for each in results for y in each if y.requires_grad]:
        seeds = [(torch.arange(y.numel()) % 3 * 0.75 - 0.5).to(y.dtype).view(y.shape) for y in varying]
        torch.autograd.backward(varying, seeds)
    gradients = [
        [torch.zeros_like(x) if x.grad is None else x.grad for x in each if x.requires_grad] for each in inputs
    ]
    return [([y.detach() for y in each], found) for each, found in zip(results, gradients)]


def run_compiled(cases):
    functions, inputs = [case.function for case in cases], [case.inputs() for case in cases]
    ours = compiled(lambda inputs: [function(*each) for function, each in zip(functions, inputs)], fullgraph=True)
    with tilewright.torch.record() as report, warnings.catch_warnings(action="ignore"):
        return outcomes(ours(inputs), inputs), report


def _strided(x):
    return torch.stack([x, x], -1)[..., 0]


def _in_f64(x):
    return x.double().clone() if x.is_floating_point() else x.clone()


def differences(case, got):
    """Eager mode's vector code and its scalar code disagree at some points, so each element may follow either.

    Where a step of theirs overflows or cancels, an inexact result may also be the truer one that f64 gives.
    """
    versions = [version for change in (_strided, torch.clone, _in_f64) if (version := case.eager(change))]
    for part, kind in enumerate(("result", "gradient")):
        is_exact = kind == "result" and case.text in EXACT
        # Eager mode's gradients have constants in f32.
        coarsest = torch.float32 if kind == "gradient" and case.dtype is torch.float64 else case.dtype
        expected = [version[part] for version in versions[: 2 if is_exact else 3]]
        for number, (ours, *theirs) in enumerate(zip(got[part], *expected, strict=True)):
            where = f"{case.text} in {case.dtype}: {kind} {number}"
            if (ours.dtype, ours.shape) != (theirs[0].dtype, theirs[0].shape):
                yield f"{where} is {ours.dtype} {ours.shape}, and not {theirs[0].dtype} {theirs[0].shape}"
                continue
            wrong = ~torch.stack([_agree(ours, x.to(ours.dtype), coarsest, is_exact) for x in theirs]).any(0)
            if wrong.any():
                shown = {name: x for name, x in case.given.items() if x.shape == ours.shape}
                shown |= {"ours": ours, "eager": theirs[0]}
                values = {name: [float(f"{n:.8g}") for n in x[wrong][:5].tolist()] for name, x in shown.items()}
                yield f"{where} differs at {wrong.sum()} of {wrong.numel()}: {values}"


def _agree(ours, theirs, dtype, is_exact):
    if not ours.is_floating_point():
        return ours == theirs
    if is_exact:
        return (ours == theirs) & (ours.signbit() == theirs.signbit()) | ours.isnan() & theirs.isnan()
    eps = max(torch.finfo(each).eps for each in (ours.dtype, dtype) if each.is_floating_point)
    bound = eps * (4 if eps > 1e-6 else 32)
    return torch.isclose(ours.double(), theirs.double(), rtol=bound, atol=bound, equal_nan=True)

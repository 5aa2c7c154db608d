"""Lowers a function for an imaginary target, with no passes and no engine."""

from tilewright.compiler.lower import lower
from tilewright.compiler.tracing.tracer import trace
from tilewright.kernels.plan import TargetInfo


def target(*dots):
    return TargetInfo(dots, lambda dtype, n: 16)


def graph_of(function, *descs):
    return trace(function, descs).graph


def lowered(function, *descs, dots=()):
    return lower(graph_of(function, *descs), target(*dots))


def names(plan):
    return [kernel.name for kernel in plan.kernels]

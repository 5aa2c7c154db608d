"""tilewright's side of a race."""

import functools
import gc
import tracemalloc
from typing import Any

import tilewright as tw
from benchmarks.harness.timing import Side
from benchmarks.problems.products import Conv, Deconv, Operands, Problem
from benchmarks.problems.tensors import Data


def side(problem: Problem, operands: Operands, name: str = "tilewright") -> Side:
    """A compiled program that writes to a preallocated result. Packed weights are the constants that it closes over."""
    src, weights, bias = (data and _operand(data) for data in (operands.src, operands.weights, operands.bias))
    keywords = {"dtype": problem.dst.dtype}
    if problem.dst.scale:
        keywords |= {"dst_scale": operands.dst.scale, "dst_zero_point": operands.dst.zero_point}
    operation = tw.matmul
    if isinstance(problem, Conv):
        keywords |= {"stride": problem.stride, "padding": problem.padding, "groups": problem.groups}
        operation = tw.deconv if isinstance(problem, Deconv) else tw.conv

    def function(src: Any, *others: Any) -> Any:
        post = [tw.post.binary(others[-1], "add")] if problem.addend else []
        dst = operation(src, weights if problem.packed else others[0], bias, post=[*post, *problem.post], **keywords)
        return dst.values if problem.dst.scale else dst

    inputs = (src,) if problem.packed else (src, weights)
    inputs += (operands.addend.values,) if operands.addend else ()
    out = problem.dst.zeros()
    call, *others = (functools.partial(tw.compile(function, *inputs), *inputs, out=out) for _ in range(problem.copies))
    return Side(name, call, lambda: out).rotating(others)


def held(problem: Problem) -> int:
    """The bytes that a program keeps after a call, once the caller has dropped the weights."""
    side(problem, problem.operands()).call()  # so that imports and generated code, which programs share, do not count
    tracemalloc.start()
    try:
        kept = side(problem, problem.operands())
        kept.call()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def _operand(data: Data) -> Any:
    return data.values if data.scale is None else tw.Quantized(*data)

"""tilewright's side of a forward or backward pass."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import tilewright as tw
from benchmarks.harness.timing import Side
from benchmarks.problems.passes import Arrays, Pass
from benchmarks.problems.tensors import aligned

Step = tuple[Callable[..., Any], tuple[Any, ...]]  # a function to compile, and what it is called with


def sides(problem: Pass, operands: Arrays) -> list[Side]:
    """One side for each layout that may be our fastest."""
    if problem.operation == "conv":
        return [_side(problem, "tilewright", *_conv_backward(problem, operands))]
    layouts = {"nchw": operands}
    if problem.has_free_layout:
        layouts["nhwc"] = {name: _channels_last(array) for name, array in operands.items()}
    step = _backward if problem.gradients else _forward
    return [_side(problem, f"tilewright {layout}", *step(problem, arrays)) for layout, arrays in layouts.items()]


def _side(problem: Pass, name: str, function: Callable[..., Any], inputs: tuple[Any, ...]) -> Side:
    program = tw.compile(function, *inputs)
    out = program(*inputs)
    results = out if isinstance(out, tuple) else (out,)
    return Side(name, functools.partial(program, *inputs, out=out), lambda: problem.joined(map(np.asarray, results)))


def _channels_last(array: np.ndarray) -> np.ndarray:
    if array.ndim != 4:
        return array
    copy = aligned(array.shape, array.dtype, channels_last=True)
    copy[...] = array
    return copy


def _apply(problem: Pass, function: Callable[..., Any], *arrays: Any, **saved: Any) -> Any:
    """The scale and the shift go by name, since group norm has an argument before them."""
    count = len(arrays) - len(named := [name for name in problem.inputs if name in ("scale", "shift")])
    return function(*arrays[:count], **dict(zip(named, arrays[count:])), **problem.keywords, **saved)


def _forward(problem: Pass, operands: Arrays) -> Step:
    inputs = tuple(operands[name] for name in problem.inputs)
    if problem.operation == "reorder":
        desc = tw.Desc(problem.dst.shape, problem.dst.dtype, "nhwc" if problem.dst.channels_last else "nchw")
        return lambda src: tw.reorder(src, desc), inputs
    return functools.partial(_apply, problem, getattr(tw, problem.operation), dtype=problem.dst.dtype), inputs


def _backward(problem: Pass, operands: Arrays) -> Step:
    forward, inputs = _forward(problem, operands)
    if problem.operation.endswith("_norm") or problem.keywords.get("algorithm") == "max":
        saved = {"stats": forward(*inputs, return_stats=True)[1:]}
    else:
        saved = {"dst": forward(*inputs)}

    def function(saved: dict[str, Any], *arrays: Any) -> Any:
        return _apply(problem, getattr(tw.backward, problem.operation), *arrays, **saved)

    return function, (saved, operands["diff_dst"], *inputs)


def _conv_backward(problem: Pass, operands: Arrays) -> Step:
    """Weights that are read are packed beforehand, and those that are written take the layout that suits us."""
    diff_dst, src, weights = (operands[name] for name in ("diff_dst", "src", "weights"))
    if problem.gradients == ("src",):
        desc = tw.Desc(src.shape, "f32", "nhwc")
        return lambda diff_dst: tw.backward.conv_data(diff_dst, desc, weights, **problem.keywords), (diff_dst,)
    desc = tw.Desc(weights.shape, "f32", "any")
    return lambda diff_dst, src: tw.backward.conv_weights(diff_dst, src, desc, **problem.keywords), (diff_dst, src)

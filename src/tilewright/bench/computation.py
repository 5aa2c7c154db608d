"""Joins a driver's case and the problem's attributes into one function of the public API."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.bench.attributes import ELTWISE, POLICIES, Dropout, Mask, Operand, PostOp
from tilewright.bench.check import EPSILON, Tolerance, epsilon
from tilewright.bench.data import Fill, Tensor, among, limits, small
from tilewright.bench.problem import Problem, Senseless

_POWERS_OF_TWO = among(0.25, 0.5, 1, 2, 4)
_ADDEND = 4  # the reach of a post-op's operand
_PIECEWISE_LINEAR = "abs", "clip", "clip_v2", "linear", "relu"


def eltwise_arguments(algorithm: str, alpha: float, beta: float) -> tuple[Any, ...]:
    """What `tw.eltwise` and `tw.post.eltwise` take for benchdnn's algorithm, alpha and beta."""
    name = algorithm.removesuffix("_dst")
    if name.startswith("clip") and beta < alpha:
        raise Senseless("clip with beta below alpha")
    if name == "soft_relu" and not alpha:
        raise Senseless("soft_relu divides by alpha, which is 0")
    if algorithm in ("relu_dst", "elu_dst") and alpha < 0:
        raise Senseless("with a negative alpha, dst does not determine the gradient")
    return name, *(alpha, beta)[: ELTWISE[name]]


class Computation:
    """A function of `tensors`, in order, to give to `tw.compile`.

    The result goes to the tensor named `out`. Where that is None, it is returned in a layout of the library's choice.
    The tensors named in `written` are results too: a dropout mask, and scales that come from the data.
    """

    def __init__(self, problem: Problem) -> None:
        _refuse_unimplemented(problem)
        self.problem, self.case = problem, problem.driver.case(problem)
        self.post_ops: tuple[PostOp, ...] = problem["attr-post-ops"]
        self.tensors = dict(self.case.inputs)
        self.out = self._destination()
        self.written: list[str] = []
        self._add_quantization("scale", problem["attr-scales"], _POWERS_OF_TWO)
        self._add_quantization("zero_point", problem["attr-zero-points"], among(0, 1, 2))
        for index, op in enumerate(self.post_ops):
            self._add_post_op(f"post{index}", op)
        if problem["attr-dropout"]:
            self._add_dropout(problem["attr-dropout"])

    def __call__(self, *arguments: Any, dtype: str | None = None) -> Any:
        given = dict(zip(self.tensors, arguments))
        call = partial(self.case.call, *(self._operand(name, given) for name in self.case.inputs), **self._modes(given))
        post = []
        if self.case.scales_result and "src.scale" in given:
            post.append(tw.post.binary(given["src.scale"], "mul"))
        for index, op in enumerate(self.post_ops):
            other = given.get(f"post{index}")
            if self._is_per_group(op):
                other = tw.gather(other, np.repeat(np.arange(len(self.case.row_groups)), self.case.row_groups))
            if op.kind == "select":  # an operation of its own here, which takes over the rest of the chain
                call, post = partial(tw.select, given[f"post{index}.if"] != 0, call(post=post, dtype="f32"), other), []
            else:
                post.append(_post_op(op, other, given.get(self.out or "")))
        return self._store(partial(call, post=post), given, dtype)

    def tolerance(self) -> Tolerance:
        """The driver's tolerance, and what the attributes add to it."""
        tolerance, kinds = self.case.tolerance, {op.kind.removesuffix("_dst") for op in self.post_ops}
        relative, absolute = tolerance.relative, tolerance.absolute
        scales = [scale.value for scale in self.problem["attr-scales"].values() if scale.value]
        factors = [number for op in self.post_ops if op.kind == "sum" for number in op.parameters[:1]]
        if any(abs(math.frexp(scale)[0]) != 0.5 for scale in scales) or not all(map(_is_short, factors)):
            relative += 2 * EPSILON  # such a factor makes products round
        dropout = self.problem["attr-dropout"]
        if dropout and math.frexp(1 - dropout.p)[0] != 0.5:
            relative += 2 * EPSILON  # and so does 1 / (1 - p)
        activations = [op for op in self.post_ops if op.kind.removesuffix("_dst") in ELTWISE]
        if not all(op.kind in _PIECEWISE_LINEAR and all(map(_is_short, op.parameters)) for op in activations):
            relative = max(relative, 5e-6)
        if relative and activations:
            absolute = max(absolute, epsilon(self.case.dst.dtype), 2e-5)
        if kinds & {"add", "sub", "sum"} or {"bias", "dst.zero_point"} & self.tensors.keys():
            absolute = max(absolute, relative * 2 * _ADDEND)  # an addend can cancel a value, but not its error
        makes_zeros = activations or kinds - {"add", "sub", "sum", "mul", "div", "prelu"}
        zeros = max(tolerance.zeros, 0.99) if makes_zeros else tolerance.zeros
        if dropout:
            zeros = 1 - (1 - zeros) * (1 - dropout.p) / 2  # at least half of what should survive
        return replace(tolerance, relative=relative, absolute=absolute, zeros=zeros)

    def _modes(self, given: Mapping[str, Any]) -> dict[str, Any]:
        modes = {"fpmath": self.problem["attr-fpmath"], "accumulation": self.problem["attr-acc-mode"]}
        keywords = {name: mode for name, mode in modes.items() if mode != "strict"}
        if dropout := self.problem["attr-dropout"]:
            keywords["dropout"] = tw.Dropout(dropout.p, given["seed"], given["offset"], given.get("mask"))
        return keywords

    def _store(self, call: Callable[..., Any], given: Mapping[str, Any], dtype: str | None) -> Any:
        """Makes the call, with what decides how its result is rounded and where it goes."""
        keywords = {"out": given[self.out]} if self.out else {"dtype": dtype or self.case.dst.dtype}
        if "dst.scale" in self.written:
            scale, dst = self.problem["attr-scales"]["dst"], self.case.dst
            group = ((1,) * len(dst.shape) + scale.groups)[-len(dst.shape) :]
            exact = call(dtype="f32")
            quantized = tw.quantize(exact, dst.dtype, group=group, scale_dtype=scale.dtype)
            tw.reorder(quantized.scale, out=given["dst.scale"])
            if not dtype:
                return tw.reorder(quantized.values, **keywords)
            return tw.reorder(exact, dst_scale=quantized.scale, **keywords).values
        keywords |= {f"dst_{part}": given[f"dst.{part}"] for part in ("scale", "zero_point") if f"dst.{part}" in given}
        if "dst" in (seeds := self.problem["attr-rounding-mode"]) and not dtype:
            keywords |= {"rounding": "stochastic", "seed": seeds["dst"]}
        result = call(**keywords)
        return result.values if isinstance(result, tw.Quantized) else result

    def _destination(self) -> str | None:
        dst = self.case.dst
        if self.problem.options.get("inplace"):
            src = self.tensors["src"]
            if (src.shape, src.dtype) != (dst.shape, dst.dtype) or not (dst.any_layout or dst.desc() == src.desc()):
                raise Senseless("in place, src and dst need one shape, type and layout")
            return "src"
        if dst.any_layout and not any(op.kind == "sum" for op in self.post_ops):
            return None
        self.tensors["dst"] = dst
        return "dst"

    def _add_quantization(self, part: str, operands: Mapping[str, Operand], fill: Fill) -> None:
        for name, operand in operands.items():
            if not (parent := {**self.case.inputs, "dst": self.case.dst}.get(name)):
                raise Senseless(f"{self.problem.driver.name} has no {name} for a {part.replace('_', ' ')}")
            data = fill if operand.value is None else among(operand.value)
            self.tensors[f"{name}.{part}"] = _derive(parent, operand, data, self.case.masks.get(name, {}))
            if operand.mask in ("mx", "dynamic_fp"):
                if (name, part) != ("dst", "scale"):
                    raise Senseless(f"only dst's scales can be {operand.mask}")
                self.written.append("dst.scale")

    def _add_dropout(self, dropout: Dropout) -> None:
        for name, value in ("seed", dropout.seed), ("offset", dropout.offset):
            self.tensors[name] = Tensor((), "s64", fill=among(value), host=dropout.host)
        if dropout.tag != "undef":
            dst = self.case.dst
            self.tensors["mask"] = Tensor(dst.shape, "u8", dropout.tag, hidden=dst.hidden)
            self.written.append("mask")

    def _add_post_op(self, name: str, op: PostOp) -> None:
        dst = self.case.dst
        if op.kind == "sum" and (dtype := op.parameters[2]) not in (None, dst.dtype):
            if limits(dtype).bits != limits(dst.dtype).bits:
                raise Senseless(f"sum cannot read {dst.dtype} as {dtype}, which has another size")
            self.tensors[name] = replace(dst, dtype=dtype)
        for key, operand in zip((name, f"{name}.if"), op.operands):
            if key != name:
                fill = among(0, 1)
            elif op.kind in ("mul", "div", "prelu"):
                fill = among(1, 2, 4) if operand.dtype.startswith("u") else among(-2, -1, 1, 2, 4)
            else:
                fill = small(operand.dtype, _ADDEND)
            self.tensors[key] = _derive(dst, operand, fill, {})
        if self._is_per_group(op):
            self.tensors[name] = replace(self.tensors[name], shape=(len(self.case.row_groups), 1))

    def _is_per_group(self, op: PostOp) -> bool:
        """In a grouped matmul, mask 0 means one value for each group."""
        return bool(self.case.row_groups and op.operands) and op.operands[0].mask in (0, "common")

    def _operand(self, name: str, given: Mapping[str, Any]) -> Any:
        tensor = self.tensors[name]
        values = given[name].reshape(tensor.shape) if tensor.stored else given[name]
        scale = None if self.case.scales_result else given.get(f"{name}.scale")
        zero_point = given.get(f"{name}.zero_point")
        if scale is None and zero_point is None:
            return values
        return tw.Quantized(values, 1.0 if scale is None else scale, zero_point)


def _refuse_unimplemented(problem: Problem) -> None:
    missing = {
        "the GPU engine": problem["engine"].startswith("GPU"),
        "backward propagation": problem.options.get("dir", "").startswith("BWD"),
        "the depthwise post-op": any(op.kind == "dw" for op in problem["attr-post-ops"]),
    }
    for feature, wanted in missing.items():
        if wanted:
            raise tw.Unsupported(feature)


def _derive(parent: Tensor, operand: Operand, fill: Fill, special: Mapping[Mask, int]) -> Tensor:
    mask = special.get(operand.mask, POLICIES[operand.mask] if isinstance(operand.mask, str) else operand.mask)
    if any(size % group for size, group in zip(parent.shape[::-1], operand.groups[::-1])):
        raise Senseless(f"groups of {operand.groups} do not divide {parent.shape}")
    shape, hidden = parent.along(mask, operand.groups)
    return Tensor(shape, operand.dtype, operand.tag, fill, operand.strides, hidden, host=operand.mask == "host_scalar")


def _post_op(op: PostOp, other: Any, dst: Any) -> Any:
    if op.kind == "sum":
        scale, zero_point, _ = op.parameters
        if other is None and not zero_point:
            return tw.post.sum(scale)
        return tw.post.binary(tw.Quantized(dst if other is None else other, scale, zero_point), "add")
    if op.kind == "prelu":
        return tw.post.prelu(other)
    return (
        tw.post.binary(other, op.kind) if op.operands else tw.post.eltwise(*eltwise_arguments(op.kind, *op.parameters))
    )


def _is_short(number: float) -> bool:
    """Whether it has so few bits that multiplying the data by it is exact."""
    return abs(number) <= 16 and (number * 16).is_integer()

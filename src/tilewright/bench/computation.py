"""Joins a driver's case and the problem's attributes into one function of the public API."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.bench.attributes import ELTWISE, Dropout, Mask, Operand, PostOp, bits_of
from tilewright.bench.check import EPSILON, Tolerance, epsilon
from tilewright.bench.data import Fill, Tensor, among, limits, small
from tilewright.bench.problem import Problem, SkipProblem

_POWERS_OF_TWO = among(0.25, 0.5, 1, 2, 4)
_ADDEND = 4  # the reach of a post-op's operand
_PIECEWISE_LINEAR = "abs", "clip", "clip_v2", "linear", "relu", "round"
_STEPS = "round", "eq", "ne", "lt", "le", "gt", "ge"  # a rounding error before one of these can change its result by 1


def eltwise_arguments(algorithm: str, alpha: float, beta: float) -> tuple[Any, ...]:
    """What `tw.eltwise` and `tw.post.eltwise` take for benchdnn's algorithm, alpha and beta."""
    name = algorithm.removesuffix("_dst")
    if name.startswith("clip") and beta < alpha:
        raise SkipProblem("clip with beta below alpha")
    if name == "soft_relu" and not alpha:
        raise SkipProblem("soft_relu divides by alpha, which is 0")
    if algorithm in ("relu_dst", "elu_dst") and alpha < 0:
        raise SkipProblem("with a negative alpha, dst does not determine the gradient")
    return name, *(alpha, beta)[: ELTWISE[name]]


class Computation:
    """A function of `tensors`, in order, to give to `tw.compile`.

    The result goes to the tensor named `out`. Where that is None, it is returned in a layout of the library's choice.
    The tensors named in `written` are results too: the case's extras, a dropout mask, and scales from the data.
    """

    def __init__(self, problem: Problem) -> None:
        assert problem.driver.case is not None
        self.problem, self.case = problem, problem.driver.case(problem)
        self.post_ops: tuple[PostOp, ...] = problem["attr-post-ops"]
        self.tensors = dict(self.case.inputs)
        self.middle = self.case.dst  # what a depthwise post-op reads
        for index, op in enumerate(self.post_ops):
            if op.kind == "dw":
                if any(earlier.kind in ("sum", "select") for earlier in self.post_ops[:index]):
                    raise SkipProblem("what a depthwise post-op reads is never stored, so no sum or select comes first")
                self._add_depthwise(*op.parameters)
            self._add_post_op(f"post{index}", op)
        self.reads_dst = any(op.kind == "sum" for op in self.post_ops)
        self.out = self._destination()
        self.written = list(self.case.extras)
        self.tensors |= {name: tensor for name, (tensor, _) in self.case.extras.items()}
        self._add_quantization("scale", problem["attr-scales"], _POWERS_OF_TWO)
        self._add_quantization("zero_point", problem["attr-zero-points"], among(0, 1, 2))
        if others := problem["attr-rounding-mode"].keys() - {"dst"}:
            raise SkipProblem(f"only dst is rounded stochastically, and not {min(others)}")
        if problem["attr-dropout"]:
            self._add_dropout(problem["attr-dropout"])

    def __call__(self, *arguments: Any, dtype: str | None = None, nudge: float = 0) -> Any:
        """For the reference: `dtype` keeps the result unrounded, and `nudge` is a relative error before each step."""
        given = dict(zip(self.tensors, arguments))
        call = partial(self._call_case, given, **self._modes(given))
        post = []
        if self.case.scales_result and "src.scale" in given:
            post.append(tw.post.binary(given["src.scale"], "mul"))
        for index, op in enumerate(self.post_ops):
            other = given.get(f"post{index}")
            if nudge and op.kind in _STEPS:
                post.append(tw.post.eltwise("linear", 1 + nudge, 0))
            if self._is_per_group(op):
                other = tw.gather(other, np.repeat(np.arange(len(self.case.row_groups)), self.case.row_groups))
            if op.kind == "select":  # an operation of its own here, which takes over the rest of the chain
                call, post = partial(tw.select, given[f"post{index}.if"] != 0, call(post=post, dtype="f32"), other), []
            elif op.kind == "dw":
                post += self._depthwise(op.parameters[0], given)
            else:
                post.append(_post_op(op, other, given.get(self.out or ""), self._reaches_store(index)))
        return self._store(partial(call, post=post), given, dtype)

    @property
    def has_steps(self) -> bool:
        return any(op.kind in _STEPS for op in self.post_ops)

    def tolerance(self, name: str = "dst") -> Tolerance:
        """The driver's tolerance for a result, and what the attributes add to it."""
        if name != "dst":
            return self.case.extras[name][1] if name in self.case.extras else Tolerance()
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

    def _reaches_store(self, index: int) -> bool:
        """Whether this post-op belongs to the call that writes `out`."""
        return "dst.scale" not in self.written and all(op.kind != "select" for op in self.post_ops[index:])

    def _call_case(self, given: Mapping[str, Any], **keywords: Any) -> Any:
        result = self.case.call(*(self._operand(name, given) for name in self.case.inputs), **keywords)
        if not self.case.extras:
            return result
        for name, extra in zip(self.case.extras, result[1:], strict=True):
            tw.reorder(extra, out=given[name])
        return result[0]

    def _modes(self, given: Mapping[str, Any]) -> dict[str, Any]:
        modes = {"fpmath": self.problem["attr-fpmath"], "accumulation": self.problem["attr-acc-mode"]}
        keywords = {name: mode for name, mode in modes.items() if mode != "strict"}
        if dropout := self.problem["attr-dropout"]:
            keywords["dropout"] = tw.Dropout(dropout.p, given["seed"], given["offset"], given.get("mask"))
        return keywords

    def _store(self, call: Callable[..., Any], given: Mapping[str, Any], dtype: str | None) -> Any:
        """Makes the call, with what decides how its result is rounded and where it goes."""
        keywords = {"out": given[self.out]} if self.out else {"dtype": dtype or self.case.dst.dtype}
        seed = self.problem["attr-rounding-mode"].get("dst")
        rounding = {} if seed is None or dtype else {"rounding": "stochastic", "seed": seed}
        if "dst.scale" in self.written:
            scale, dst = self.problem["attr-scales"]["dst"], self.case.dst
            group = ((1,) * len(dst.shape) + scale.groups)[-len(dst.shape) :]
            exact = call(dtype="f32")
            quantized = tw.quantize(exact, dst.dtype, group=group, scale_dtype=scale.dtype, **rounding)
            tw.reorder(quantized.scale, out=given["dst.scale"])
            if not dtype:
                return tw.reorder(quantized.values, **keywords)
            return tw.reorder(exact, dst_scale=quantized.scale, **keywords).values
        keywords |= {f"dst_{part}": given[f"dst.{part}"] for part in ("scale", "zero_point") if f"dst.{part}" in given}
        result = call(**keywords, **rounding)
        return result.values if isinstance(result, tw.Quantized) else result

    def _destination(self) -> str | None:
        dst = self.case.dst
        if self.problem.options.get("inplace"):
            name, src = next(iter(self.case.inputs.items()))
            if (src.shape, src.dtype) != (dst.shape, dst.dtype) or not (dst.any_layout or dst.desc() == src.desc()):
                raise SkipProblem("in place, src and dst need one shape, type and layout")
            return name
        if dst.any_layout and not self.reads_dst:
            return None
        self.tensors["dst"] = dst
        return "dst"

    def _add_quantization(self, part: str, operands: Mapping[str, Operand], fill: Fill) -> None:
        parents, names = {**self.tensors, "dst": self.case.dst}, {}
        if "dw" in self.tensors:
            if part != "scale" and "dst" in operands:
                raise SkipProblem("what a depthwise post-op reads has no zero point")
            parents["middle"] = self.middle
            names = {"dst": "middle", "attr_post_op_dw_wei": "dw", "attr_post_op_dw_dst": "dst"}
        for argument, operand in operands.items():
            if not (parent := parents.get(name := names.get(argument, argument))):
                raise SkipProblem(f"{self.problem.driver.name} has no {name} for a {part.replace('_', ' ')}")
            data = fill if operand.value is None else among(operand.value)
            self.tensors[f"{name}.{part}"] = _derive(parent, operand, data, self.case.masks.get(name, {}))
            if operand.mask in ("mx", "dynamic_fp") and (name, part) == ("dst", "scale"):
                if limits(self.case.dst.dtype).bits > 8:
                    raise SkipProblem(f"{operand.mask} scales are for a dst of at most 8 bits")
                if "dst" in self.problem["attr-zero-points"]:
                    raise SkipProblem(f"a dst with {operand.mask} scales has no zero point")
                self.written.append("dst.scale")

    def _add_dropout(self, dropout: Dropout) -> None:
        for name, value in ("seed", dropout.seed), ("offset", dropout.offset):
            self.tensors[name] = Tensor((), "s64", fill=among(value), host=dropout.host)
        if dropout.tag != "undef":
            dst = self.case.dst
            self.tensors["mask"] = Tensor(dst.shape, "u8", dropout.tag, hidden=dst.hidden)
            self.written.append("mask")

    def _add_depthwise(self, window: tuple[int, ...], dtype: str) -> None:
        case, (kernel, stride, _) = self.case, window
        if self.problem.driver.name != "conv" or "wei" not in case.inputs or "dw" in self.tensors:
            raise SkipProblem("dw follows a forward convolution, once")
        (batch, channels, *sizes), weights_type = case.dst.shape, case.inputs["wei"].dtype
        self.tensors["dw"] = Tensor((channels, 1, *[kernel] * len(sizes)), weights_type, "any", small(weights_type, 2))
        if "bias" in case.inputs:
            self.tensors["dw.bias"] = case.inputs["bias"]
        self.case = replace(
            case,
            dst=replace(case.dst, shape=(batch, channels, *(-(-size // stride) for size in sizes)), dtype=dtype),
            tolerance=replace(case.tolerance, of_largest=max(case.tolerance.of_largest, 8 * EPSILON)),
            masks={**case.masks, "dw": {"per_oc": 1, "per_dim_01": 1, 3: 1}},
        )

    def _depthwise(self, window: tuple[int, ...], given: Mapping[str, Any]) -> list[Any]:
        """The first convolution's result is stored with `dst`'s scale, and read with it again."""
        (kernel, stride, before), weights = window, self._operand("dw", given)
        spans = zip(self.middle.shape[2:], self.case.dst.shape[2:])
        padding = [(before, (out - 1) * stride + kernel - size - before) for size, out in spans]
        steps = []
        if (scale := given.get("middle.scale")) is not None:
            steps.append(tw.post.binary(scale, "div"))
            weights = tw.Quantized(given["dw"], given.get("dw.scale", 1.0) * scale, given.get("dw.zero_point"))
        bias, dtype = given.get("dw.bias"), self.middle.dtype
        return [*steps, tw.post.depthwise(weights, bias, stride=stride, padding=padding, dtype=dtype)]

    def _add_post_op(self, name: str, op: PostOp) -> None:
        dst = self.case.dst
        if op.kind == "sum" and (dtype := op.parameters[2]) not in (None, dst.dtype):
            if limits(dtype).bits != limits(dst.dtype).bits:
                raise SkipProblem(f"sum cannot read {dst.dtype} as {dtype}, which has another size")
            self.tensors[name] = replace(dst, dtype=dtype)
        for key, operand in zip((name, f"{name}.if"), op.operands):
            if key != name:
                fill = among(0, 1)
            elif op.kind in ("mul", "div", "prelu"):
                is_unsigned = "u" in (operand.dtype[0], dst.dtype[0])
                fill = among(1, 2, 4) if is_unsigned else among(-2, -1, 1, 2, 4)
            else:
                fill = small(operand.dtype, _ADDEND)
            self.tensors[key] = _derive(dst, operand, fill, self.case.masks.get("post", {}))
        if self._is_per_group(op):
            self.tensors[name] = replace(self.tensors[name], shape=(len(self.case.row_groups), 1))

    def _is_per_group(self, op: PostOp) -> bool:
        """In a grouped matmul, mask 0 means one value for each group."""
        return bool(self.case.row_groups and op.operands) and op.operands[0].mask in (0, "common")

    def _operand(self, name: str, given: Mapping[str, Any]) -> Any:
        values = self.tensors[name].load(given[name])
        scale = None if self.case.scales_result else given.get(f"{name}.scale")
        zero_point = given.get(f"{name}.zero_point")
        if scale is None and zero_point is None:
            return values
        return tw.Quantized(values, 1.0 if scale is None else scale, zero_point)


def _derive(parent: Tensor, operand: Operand, fill: Fill, special: Mapping[Mask, int]) -> Tensor:
    mask = special.get(operand.mask, bits_of(operand.mask))
    if any(size % group for size, group in zip(parent.shape[::-1], operand.groups[::-1])):
        raise SkipProblem(f"groups of {operand.groups} do not divide {parent.shape}")
    shape, hidden = parent.along(mask, operand.groups)
    if any(shape[axis] != parent.shape[axis] for axis in hidden):
        raise SkipProblem("groups cannot cut a run-time dimension")
    return Tensor(shape, operand.dtype, operand.tag, fill, operand.strides, hidden, host=operand.mask == "host_scalar")


def _post_op(op: PostOp, other: Any, dst: Any, reaches_store: bool) -> Any:
    if op.kind == "sum":
        scale, zero_point, _ = op.parameters
        if other is None and not zero_point and reaches_store:
            return tw.post.sum(scale)
        return tw.post.binary(tw.Quantized(dst if other is None else other, scale, zero_point), "add")
    if op.kind == "prelu":
        return tw.post.prelu(other)
    if op.operands:
        return tw.post.binary(other, op.kind)
    return tw.post.eltwise(*eltwise_arguments(op.kind, *op.parameters))


def _is_short(number: float) -> bool:
    """Whether it has so few bits that multiplying the data by it is exact."""
    return abs(number) <= 16 and (number * 16).is_integer()

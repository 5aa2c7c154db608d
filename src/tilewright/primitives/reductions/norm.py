"""Layer, RMS, group and batch normalisation."""

from dataclasses import dataclass
from typing import ClassVar

from tilewright.core.dims import Shape
from tilewright.core.dtypes import F32, F64
from tilewright.kernels.formula import Expr, accumulator, const
from tilewright.kernels.plan import Reduction
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Node, Operand, Value
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Gradients, Operation, Tape
from tilewright.primitives.base.space import PendingReduce
from tilewright.primitives.reductions.norm_gradient import NormGradient
from tilewright.primitives.reductions.norm_space import NormSpace, parameter_shape, statistics_shape


@dataclass(eq=False)
class Norm(Operation):
    """Its further results are the mean and the variance, given or computed. An RMS norm has only the second."""

    kind: ClassVar[str]
    operands = ("src", "scale", "shift", "mean", "variance")
    optional = (*Operation.optional, *operands[1:])
    has_float_result = True
    src: Operand
    scale: Operand | None = None
    shift: Operand | None = None
    mean: Operand | None = None
    variance: Operand | None = None
    eps: float = 1e-5
    groups: int = 1

    def check(self, ask: Checker) -> Shape:
        shape = self.src.shape
        if len(shape) < (1 if self.kind in ("layer", "rms") else 2):
            wanted = "at least one axis" if self.kind in ("layer", "rms") else "a shape (batch, channels, *spatial)"
            raise ask.error("src", wanted, shape)
        self.eps, self.groups = ask.number("eps", self.eps), ask.integer("groups", self.groups, 1)
        if self.eps < 0:
            raise ask.error("eps", "a number of at least 0", self.eps)
        if self.kind == "group":
            ask.equal(shape[1] % self.groups, 0, "groups", f"a divisor of the {shape[1]} channels", self.groups)
        if self.kind != "rms" and (self.mean is None) != (self.variance is None):
            raise ask.error("mean" if self.mean is None else "variance", "both mean and variance, or neither", None)
        parameters, statistics = parameter_shape(self.kind, shape), statistics_shape(self.kind, shape, self.groups)
        for name, needed in zip(self.operands[1:], (parameters, parameters, statistics, statistics)):
            if (operand := getattr(self, name)) is not None:
                shown = "mean_square" if (self.kind, name) == ("rms", "variance") else name
                ask.shape(shown, operand.shape, needed, f"shape {needed}")
        return shape

    def extra_results(self, result: Value) -> tuple[Value, ...]:
        shape = statistics_shape(self.kind, result.shape, self.groups)
        dtype = F64 if Node(self, result).has_f64 else F32
        return tuple(Value(shape, dtype) for _ in range(1 if self.kind == "rms" else 2))

    def lower(self, plan: Lowering) -> None:
        norm = NormSpace(plan, self.kind, self.src, self.groups)
        x, last = norm.tensor(self.src), None
        mean = residue = zero = const(0, plan.real)
        if self.variance is not None:
            mean, variance = norm.read(self.mean, norm.statistic), norm.read(self.variance, norm.statistic)
        elif self.kind == "rms":
            last, [squares] = norm.space.reduction(norm.axes, [Reduction("sum", x * x)])
            variance = squares / norm.count
        else:
            last, mean, residue, variance = _moments(norm, x)
        statistics = [variance] if self.kind == "rms" else [mean + residue, variance]
        stores = norm.extras(dict(enumerate(statistics)), norm.statistic)
        if not plan.wants(plan.node.result):
            norm.save_statistics(last, [], stores)
            return

        rstd = 1 / (variance + self.eps).sqrt()
        offset = -(residue * rstd)
        is_fused = norm.can_write(last)
        if not is_fused:
            mean, rstd, offset = norm.save_statistics(last, [mean, rstd, offset], stores)
        scale, shift = norm.read(self.scale, norm.parameter, 1), norm.read(self.shift, norm.parameter)
        if self.kind == "rms":
            value = x * rstd if self.scale is None else x * rstd * scale
        elif norm.is_by_row:
            value = (x - mean).fma(rstd, offset)
            value = value if self.scale is None and self.shift is None else value.fma(scale, shift)
        else:
            line = [mean, rstd * scale, shift if residue is zero else offset.fma(scale, shift)]
            mean, gain, intercept = line if is_fused else norm.by_channel(line)
            value = (x - mean).fma(gain, intercept)
        written = self.finish_at(plan, plan.result(like=[self.src]), value, norm.data)
        if last is not None and is_fused:
            last.store([*written, *stores])
        else:
            plan.add_map(norm.space.shape, *written)

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        mean = self.mean or (None if self.kind == "rms" else tape.extras[0])
        variance, (diff_mean, diff_variance) = self.variance or tape.extras[-1], (None, *tape.extra_diffs)[-2:]
        settings = self.kind, self.eps, self.groups, self.variance is not None
        op = NormGradient(diff, self.src, self.scale, mean, variance, diff_mean, diff_variance, *settings)
        return {name: found for name, found in zip(self.operands, tape.all(op)) if getattr(self, name) is not None}


class LayerNorm(Norm):
    name, kind = "layer_norm", "layer"


class RmsNorm(Norm):
    name, kind = "rms_norm", "rms"


class GroupNorm(Norm):
    name, kind = "group_norm", "group"


class BatchNorm(Norm):
    name, kind = "batch_norm", "batch"


def _moments(norm: NormSpace, x: Expr) -> tuple[PendingReduce, Expr, Expr, Expr]:
    """The last kernel of the reductions, and in it the mean, what rounding took from the mean, and the variance.

    A first pass finds the mean, nearly. A second, over data that is still in the cache, measures from there.
    """
    real = x.dtype

    def two_passes(count: Expr) -> tuple[list[Reduction], list[Expr]]:
        share = 1 / count.to(real)
        mean, residue = accumulator(real, 0) * share, accumulator(real, 1) * share
        reductions = [Reduction("sum", x), Reduction("sum", x - mean), Reduction("sum", (x - mean) * (x - mean))]
        return reductions, [mean, residue, (accumulator(real, 2) * share - residue * residue).maximum(0)]

    def partial(count: Expr) -> tuple[list[Reduction], list[Expr]]:
        reductions, results = two_passes(count)
        return reductions, [count.to(real), *results]

    if (split := norm.space.partials(norm.axes, partial)) is None:
        reductions, [mean, residue, variance] = two_passes(norm.count)
        return PendingReduce(norm.space, norm.axes, reductions), mean, residue, variance
    space, parts = split
    weight, centre, residue, variance = (part.to(F64) for part in parts)
    centre, count = centre + residue, accumulator(F64, 0)
    mean = accumulator(F64, 1) / count
    spread = (centre - mean).fma(centre - mean, variance)
    reductions = [Reduction("sum", weight), Reduction("sum", weight * centre), Reduction("sum", weight * spread)]
    residue = mean - mean.to(real).to(F64)
    variance = accumulator(F64, 2) / count
    return PendingReduce(space, norm.axes, reductions), mean.to(real), residue.to(real), variance.to(real)

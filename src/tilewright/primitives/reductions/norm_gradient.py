"""The backward pass of every normalisation."""

from collections.abc import Collection
from dataclasses import dataclass

from tilewright.core.dims import Shape
from tilewright.core.dtypes import F32, F64, DType
from tilewright.kernels.formula import Expr, const
from tilewright.kernels.functions import FORMATS
from tilewright.kernels.plan import Reduction, Store
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Node, Operand, Value
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Operation, first_type
from tilewright.primitives.base.space import PendingReduce, Space
from tilewright.primitives.reductions.norm_space import NormSpace, parameter_shape

SCALE, SHIFT, MEAN, VARIANCE = range(4)  # the further results


@dataclass(eq=False)
class NormGradient(Operation):
    """Gives the gradients of `src`, scale and shift, and of the statistics if they were given and not computed.

    `diff_mean` and `diff_variance` are the gradients that reach the statistics from their other readers.
    """

    name = "norm_backward"
    operands = ("diff", "src", "scale", "mean", "variance", "diff_mean", "diff_variance")
    optional = (*Operation.optional, "scale", "mean", "diff_mean", "diff_variance")
    diff: Value
    src: Operand
    scale: Operand | None
    mean: Operand | None
    variance: Operand
    diff_mean: Value | None
    diff_variance: Value | None
    kind: str
    eps: float
    groups: int
    is_given: bool

    def check(self, ask: Checker) -> Shape:
        return self.src.shape

    def result_type(self) -> DType:
        return first_type(self.src, self.diff)

    def extra_results(self, result: Value) -> tuple[Value, ...]:
        shapes = [parameter_shape(self.kind, result.shape)] * 2 + [self.variance.shape] * (2 * self.is_given)
        return tuple(Value(shape, F64 if Node(self, result).has_f64 else F32) for shape in shapes)

    def lower(self, plan: Lowering) -> None:
        norm = NormSpace(plan, self.kind, self.src, self.groups)
        diff, x, scale = norm.tensor(self.diff), norm.tensor(self.src), norm.read(self.scale, norm.parameter, 1)
        mean = norm.read(self.mean, norm.statistic)
        rstd = 1 / (norm.read(self.variance, norm.statistic) + self.eps).sqrt()
        centred = x if self.mean is None else x - (norm.by_channel([mean])[0] if self.kind == "group" else mean)
        wants_parameters = any(map(plan.wants, plan.node.extras[:MEAN]))
        wants_statistics = any(map(plan.wants, plan.node.extras[MEAN:]))
        wants_src, is_centred = plan.wants(plan.node.result), self.mean is not None and not self.is_given

        # Sums of the gradient, of its product with the centred source, and of that source.
        space, terms = norm.space, [diff, diff * centred, *[centred] * is_centred]
        if self.kind == "group" and (wants_parameters or wants_statistics or not self.is_given):
            spatial = range(3, len(space.shape))
            kernel, sums = _summed(space, spatial, terms)
            space, terms = space.reduced(spatial), kernel.saved(sums)
        last, sums = None, [const(0, plan.real)] * 3
        if wants_statistics or not self.is_given or (self.kind == "batch" and wants_parameters):
            is_scaled = self.kind != "batch" and self.scale is not None
            last, sums = _summed(space, norm.axes, [t * scale for t in terms[:2]] + terms[2:] if is_scaled else terms)

        # The saved mean was rounded. The data shows by how much, which matters when it lies far from zero.
        slack = abs(mean) * 2.0 ** -FORMATS[plan.real].mantissa
        each = 1 / norm.count  # a row's second pass would wait for each division
        residue = (sums[2] * each).clamp(-slack, slack) if is_centred else const(0, plan.real)
        plain, product = sums[0], (-residue).fma(sums[0], sums[1]) if is_centred else sums[1]
        stores = []
        if self.kind == "batch":
            stores += norm.extras({SCALE: _normalised(norm, product, rstd), SHIFT: plain}, norm.parameter)
            plain, product = plain * scale, product * scale
        diff_mean = norm.read(self.diff_mean, norm.statistic) - rstd * plain
        diff_variance = norm.read(self.diff_variance, norm.statistic) - rstd * product * (rstd * rstd * 0.5)
        if self.is_given:
            stores += norm.extras({MEAN: diff_mean, VARIANCE: diff_variance}, norm.statistic)
        factor = diff_variance * (2 * each)
        intercept = (-residue).fma(factor, diff_mean * each) if is_centred else const(0, plan.real)

        is_fused = wants_src and norm.can_write(last)
        if not is_fused:
            rstd, residue, factor, intercept = norm.save_statistics(last, [rstd, residue, factor, intercept], stores)
        written: list[Store] = []
        if wants_src:
            line = [rstd * scale, *[factor, intercept] * (not self.is_given)]
            gain, *rest = line if is_fused or norm.is_by_row else norm.by_channel(line)
            value = diff * gain if self.is_given else diff.fma(gain, centred.fma(*rest))
            written += self.finish_at(plan, plan.result(like=[self.src]), value, norm.data)

        # Only a batch norm's parameters sum over the same axes as its statistics.
        numbers = [n for n in (SCALE, SHIFT) if self.kind != "batch" and plan.wants(plan.node.extras[n])]

        def shares(rstd: Expr, residue: Expr) -> list[Expr]:
            product = (-residue).fma(terms[0], terms[1]) if is_centred else terms[1]
            return [_normalised(norm, product, rstd) if number == SCALE else terms[0] for number in numbers]

        if last is None or not is_fused:
            parts = shares(rstd, residue)
            if written:
                plan.add_map(norm.space.shape, *written)
        elif numbers and last.has_rows:
            space, parts = last.store_and_sum([*written, *stores], shares(rstd, residue))
        else:
            parts = shares(*last.saved([rstd, residue], [*written, *stores]))
        if numbers:
            kernel, sums = _summed(space, [axis for axis in space.order if axis not in norm.channels], parts)
            kernel.store(norm.extras(dict(zip(numbers, sums)), norm.parameter))


def _normalised(norm: NormSpace, product: Expr, rstd: Expr) -> Expr:
    """An empty set's statistics are NaN, yet it adds nothing to the scale's gradient."""
    return product * rstd if norm.is_by_row else norm.count.eq(0).select(0, product * rstd)


def _summed(space: Space, axes: Collection[int], terms: list[Expr]) -> tuple[PendingReduce, list[Expr]]:
    return space.reduction(axes, [Reduction("sum", term) for term in terms])

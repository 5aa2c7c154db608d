"""The gradient of a convolution's weights."""

import functools
from dataclasses import dataclass

from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Shape, ceil_div, evaluate, product
from tilewright.kernels.formula import Affine, Expr, Load, accumulator, loop, reindex
from tilewright.kernels.plan import Contract, Dot, Reduce, Reduction, Window, WindowAxis, moved
from tilewright.kernels.view import View
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Operand
from tilewright.primitives.base.indices import identity, replaced
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.windows.window import Sliding

_FEW_OUTPUTS = 32


@dataclass(eq=False, kw_only=True)
class ConvWeights(Sliding):
    """Itself a convolution, in which the taps are the results and the pixels of `diff` are the taps."""

    name, operands = "conv weights", ("src", "diff")
    diff: Operand
    taps: Shape
    groups: int

    def check(self, ask: Checker) -> Shape:
        return self.diff.shape[1], self.src.shape[1] // self.groups, *self.taps

    def lower(self, plan: Lowering) -> None:
        """The loops are: image if each is summed apart, group, taps, input channel, output channel, image, pixel.

        Neighbouring pixels meet the padding in different ways, so a dot instruction's words hold neighbouring images.
        Those make a last loop.
        """
        plan.prefer(self.diff, self.channels_last)
        plan.prefer(self.src, self.channels_last)
        shape, count = plan.node.result.shape, len(self.taps)
        dst = plan.result(Desc.dense(shape, plan.node.result.dtype, (*range(2, 2 + count), 1, 0)))
        outputs, inputs, column, images = shape[0] // self.groups, shape[1], count + 3, self.diff.shape[0]
        is_depthwise = inputs == 1 and self.groups > 1 and outputs in (1, 2, 3)
        dot = plan.float_dot(self.fpmath, self.src, self.diff)
        dot = dot if not is_depthwise and images % dot.k_pack == 0 else Dot(plan.real, plan.real, plan.real)
        is_apart, images = self._sums_images_apart(shape, dot), ceil_div(images, dot.k_pack)
        group, image = loop(1) if self.groups > 1 else Affine(), loop(0 if is_apart else column + 1)
        word = [loop(column + 2 + count)] * (dot.k_pack > 1)
        order = -1 if self._pays_to_transpose(plan, inputs, outputs) and not is_depthwise else 1
        own, other = (loop(column - 1), loop(column))[::order]
        channel, source = group * outputs + other, group * inputs + own
        settings = zip(self.dilation, self.stride, (before for before, _ in self.padding), self.spatial)
        window_axes = tuple(WindowAxis(2 + n, column + 2 + n, *setting) for n, setting in enumerate(settings))
        src, diff = self._read_channels_last(plan, self.src, dot), self._read_channels_last(plan, self.diff, dot)
        [a] = reindex([src], [image, source, *(w.position for w in window_axes), *word])
        [b] = reindex([diff], [image, channel, *(loop(w.tap) for w in window_axes), *word])
        at = [channel, own, *(loop(w.axis) for w in window_axes)]
        last = self.finish(plan, dst, accumulator(plan.real))
        parts = View.new(Desc.dense((*shape, images), plan.real, (len(shape), *dst.desc.order)))
        stores = moved([parts.write(accumulator(plan.real))], [*at, image]) if is_apart else moved(last, at)
        outer, inner = (images, 1) if is_apart else (1, images)
        kept = outer, self.groups, *self.taps, *(inputs, outputs)[::order]
        sizes = *kept, inner, *self.diff.shape[2:], *[dot.k_pack] * len(word)
        kind = Window if is_depthwise else functools.partial(Contract, batches=2)
        sums = (Reduction("sum", a * b) if is_depthwise else Reduction.of_products(dot, *(a, b)[::order]),)
        plan.add(
            kind(sizes=sizes, reduced=len(sizes) - column - 1, window_axes=window_axes, reductions=sums, stores=stores)
        )
        if is_apart:
            plan.add(Reduce(sizes=parts.shape, reduced=1, reductions=(Reduction("sum", parts.read()),), stores=last))

    def _pays_to_transpose(self, plan: Lowering, inputs: Dim, outputs: Dim) -> bool:
        """Whether the vectors should run along the input channels. Only a source that meets no padding can be B."""
        is_pointwise = product(self.taps) == 1 and self.diff.shape[2:] == self.spatial
        is_plain = is_pointwise and all(pair == (0, 0) for pair in self.padding)
        return (
            is_plain and evaluate(outputs) <= _FEW_OUTPUTS < evaluate(inputs) and not plan.target_info.reads_any_stride
        )

    def _sums_images_apart(self, shape: Shape, dot: Dot) -> bool:
        """Few weights leave threads little to share, and each would read every image."""
        per_image = evaluate(product(self.diff.shape[1:]) + self.src.shape[1] * product(self.diff.shape[2:]))
        return ceil_div(self.diff.shape[0], dot.k_pack) != 1 and 4 * evaluate(product(shape)) <= per_image

    def _read_channels_last(self, plan: Lowering, operand: Operand, dot: Dot) -> Expr:
        """From a copy, unless it lies so and needs no arithmetic."""
        formula = plan.dot_operand(operand, dot.a)
        if dot.k_pack > 1:
            return self._in_words(plan, formula, operand.shape, dot.k_pack)
        if isinstance(formula, Load) and formula.stride(1) in (0, 1) and all(d == 1 for _, d, _ in formula.terms):
            return formula
        return plan.stash(formula, operand.shape, formula.dtype, self.channels_last).element()

    def _in_words(self, plan: Lowering, formula: Expr, shape: Shape, k_pack: int) -> Expr:
        """From a copy that has a last axis for the images of a word."""
        rank, image = len(shape), loop(0) * k_pack + loop(len(shape))
        [moved] = reindex([formula], replaced(identity(rank), 0, image))
        sizes = ceil_div(shape[0], k_pack), *shape[1:], k_pack
        return plan.stash(moved, sizes, moved.dtype, (*self.channels_last, rank), along=range(rank + 1)).element()

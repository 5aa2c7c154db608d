"""Convolution."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.core.dims import Shape, is_static
from tilewright.kernels.formula import Affine, loop
from tilewright.kernels.plan import Fold, Window
from tilewright.kernels.view import View
from tilewright.primitives.checks import Checker
from tilewright.primitives.contraction import Contraction
from tilewright.primitives.factors import Loops, split
from tilewright.primitives.lowering import Lowering
from tilewright.primitives.window import Sliding


@dataclass(eq=False, kw_only=True)
class Conv(Contraction, Sliding):
    name = "conv"
    groups: int
    algorithm: str

    def check(self, ask: Checker) -> Shape:
        self.check_source(ask)
        ask.choice("algorithm", self.algorithm, ("auto", "direct", "winograd"))
        self.groups = ask.integer("groups", self.groups, 1)
        a, b = self.src.shape, self.weights.shape
        if len(b) != len(a) or not is_static(*b):
            raise ask.error("weights", f"{len(a)} axes of known size (outputs, inputs / groups, taps), like src {a}", b)
        expected = f"a divisor of the {a[1]} input channels and of the {b[0]} output channels"
        for channels in (a[1], b[0]):
            ask.equal(channels % self.groups, 0, "groups", expected, self.groups)
        expected = f"{a[1] // self.groups} input channels, for src {a} and groups={self.groups}"
        ask.equal(b[1] * self.groups, a[1], "weights", expected, b)
        if self.bias is not None:
            ask.shape("bias", self.bias.shape, b[:1], f"shape {b[:1]}, one value per output channel")
        return a[0], b[0], *self.check_window(ask, "weights", b[2:])

    def lower(self, plan: Lowering) -> None:
        if self.algorithm == "winograd":
            plan.notes.append("conv: Winograd was asked for, and direct convolution runs")
        plan.prefer(self.src, self.channels_last)
        dst = plan.result(like=[self.src])
        outputs, inputs, *kernel = self.weights.shape
        outputs //= self.groups
        # The loops: group, image, result pixel, output channel, taps, input channel.
        column = 2 + len(kernel)
        slides = self.slides(2, column + 1)
        depth = loop(column + 1 + len(kernel))
        group = loop(0) if self.groups > 1 else Affine()
        channel = group * outputs + loop(column)
        loops = Loops(
            sizes=(self.groups, dst.shape[0], *dst.shape[2:], outputs, *kernel, inputs),
            batches=1,
            reduced=len(kernel) + 1,
            src=[loop(1), group * inputs + depth, *(loop(slide.axis) for slide in slides)],
            weights=[channel, depth, *(loop(slide.tap) for slide in slides)],
            dst=[loop(1), channel, *(loop(slide.axis) for slide in slides)],
            slides=slides,
        )
        if inputs == 1 and self.groups > 1 and outputs in (1, 2, 3):
            self._depthwise(plan, dst, loops, [channel])
        else:
            self.contract(plan, dst, loops, [channel])

    def _depthwise(self, plan: Lowering, dst: View, loops: Loops, bias_at: Sequence[Affine]) -> None:
        """The vectors run across the groups."""
        plan.prefer(self.weights, (*range(1, dst.desc.ndim), 0))
        factors = split(plan, loops, self.src, self.weights, (), may_round=False)
        x, w = (
            self.across_channels(plan, factor.operand, factor.exact(plan, factors.dot.total), axis, sizes, 0)
            for factor, axis, sizes in ((factors.src, 1, loops.src_sizes), (factors.weights, 0, loops.sizes))
        )
        folds, stores = (Fold("sum", loops.slid(x) * w),), self.stores(plan, dst, loops, factors, bias_at)
        plan.add(Window(sizes=loops.sizes, reduced=loops.reduced, slides=loops.slides, folds=folds, stores=stores))

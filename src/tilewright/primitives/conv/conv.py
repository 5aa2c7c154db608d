"""Convolution, and deconvolution, each of which is the other's gradient."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tilewright.core.dims import Dim, Shape, ceil_div, is_static
from tilewright.core.errors import Unsupported
from tilewright.kernels.formula import loop
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Operand, Value
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Gradients, Tape
from tilewright.primitives.conv import patches, winograd
from tilewright.primitives.conv.backward_weights import ConvWeights
from tilewright.primitives.conv.direct import ConvAxis, Convolution
from tilewright.primitives.reductions.reduce import ReduceOp
from tilewright.primitives.windows.window import read_pair


@dataclass(eq=False, kw_only=True)
class Conv(Convolution):
    name = "conv"
    algorithm: str

    def check(self, ask: Checker) -> Shape:
        a, b = self.src.shape, self.check_weights(ask, "outputs, inputs / groups")
        ask.choice("algorithm", self.algorithm, ("auto", "direct", "winograd"))
        expected = f"a divisor of the {a[1]} input channels and of the {b[0]} output channels"
        for channels in (a[1], b[0]):
            ask.equal(channels % self.groups, 0, "groups", expected, self.groups)
        expected = f"{a[1] // self.groups} input channels, for src {a} and groups={self.groups}"
        ask.equal(b[1] * self.groups, a[1], "weights", expected, b)
        self.check_bias(ask, b[0])
        return a[0], b[0], *self.check_window(ask, "weights", b[2:])

    def lower(self, plan: Lowering) -> None:
        plan.prefer(self.src, self.channels_last)
        dst = plan.result(like=[self.src])
        before = [pair[0] for pair in self.padding]
        if tiling := winograd.tiling_for(self, plan, dst, self.algorithm):
            winograd.convolve(self, plan, dst, tiling, before, plan.read(self.weights))
            return
        if self.algorithm == "winograd":
            plan.notes.append("conv: Winograd was asked for, and direct convolution runs")
        axes = map(ConvAxis, dst.shape[2:], self.weights.shape[2:], self.stride, self.dilation, before)
        self.convolve(plan, dst, [*axes])

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        if not is_static(*itertools.chain(*self.padding)):
            raise Unsupported('vjp: conv: padding: "same" cannot be differentiated with a stride and run-time sizes')
        data = Deconv(src=diff, weights=self.weights, bias=None, size=self.spatial, **_window(self, self.padding))
        data.algorithm = self.algorithm
        return _gradients(self, tape, diff, data, (self.src, diff), self.padding)


@dataclass(eq=False, kw_only=True)
class Deconv(Convolution):
    """`size`, where it is given, is the result's spatial shape, in place of `output_padding`."""

    name = "deconv"
    output_padding: Any = 0
    size: Shape | None = None
    algorithm: str = "direct"  # of the convolution whose gradient it is

    def check(self, ask: Checker) -> Shape:
        a, b = self.src.shape, self.check_weights(ask, "inputs, outputs / groups")
        ask.equal(b[0], a[1], "weights", f"{a[1]} input channels, for src {a}", b)
        ask.equal(b[0] % self.groups, 0, "groups", f"a divisor of the {b[0]} input channels", self.groups)
        self.check_bias(ask, b[1] * self.groups)
        self.check_steps(ask)
        given, sizes = ask.per_axis("padding", self.padding, len(self.spatial)), []
        extras = ask.per_axis("output_padding", self.output_padding, len(self.spatial))
        self.padding, self.output_padding = (), tuple(ask.integer("output_padding", extra, 0) for extra in extras)
        for n, (extent, taps, padding) in enumerate(zip(self.spatial, b[2:], given)):
            ask.at_most(1, taps, "weights", "at least one tap on each axis", b)
            reach = (taps - 1) * self.dilation[n] + 1 + self.output_padding[n]
            self.padding += (pair := read_pair(ask, padding, reach - self.stride[n]),)
            sizes.append((extent - 1) * self.stride[n] + reach - sum(pair))
            if self.size is None:
                expected = f"padding that leaves some of the result, from {self.spatial}"
                ask.at_most(1, sizes[n], "padding", expected, pair)
        return a[0], b[1] * self.groups, *(self.size or sizes)

    def lower(self, plan: Lowering) -> None:
        plan.prefer(self.src, self.channels_last)
        dst = plan.result(like=[self.src])
        if tiling := winograd.tiling_for(self, plan, dst, self.algorithm):
            flipped = plan.read_at(self.weights, [loop(1), loop(0), loop(2) * -1 + 2, loop(3) * -1 + 2])
            winograd.convolve(self, plan, dst, tiling, [2 - before for before, _ in self.padding], flipped)
            return
        if patches.pays(self, plan, dst):
            patches.spread(self, plan, dst)
            return
        for axes in itertools.product(*(self._phases(n, size) for n, size in enumerate(dst.shape[2:]))):
            self.convolve(plan, dst, axes, is_transposed=True)

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        sizes = tape.result.shape[2:]  # `diff` may call them by other run-time names
        extents = zip(self.spatial, sizes, self.weights.shape[2:], self.stride, self.dilation, self.padding)
        padding = tuple((p[0], (n - 1) * s + (k - 1) * d + 1 - p[0] - size) for n, size, k, s, d, p in extents)
        data = Conv(src=diff, weights=self.weights, bias=None, algorithm=self.algorithm, **_window(self, padding))
        return _gradients(self, tape, diff, data, (diff, self.src), padding)

    def _phases(self, axis: int, size: Dim) -> Iterator[ConvAxis]:
        """Results that lie a stride apart meet the same taps, and are a convolution of stride 1 with those.

        It runs backwards through the result and through `src`, so that the weights are read as they lie.
        """
        stride, dilation, before = self.stride[axis], self.dilation[axis], self.padding[axis][0]
        extent, common, kernel = self.spatial[axis], math.gcd(stride, dilation), int(self.weights.shape[2 + axis])
        for phase in range(min(stride, size) if isinstance(size, int) else stride):
            taps = [tap for tap in range(kernel) if (phase + before - tap * dilation) % stride == 0]
            count, first = ceil_div(size - phase, stride), taps[0] if taps else 0
            lead = (phase + before - first * dilation) // stride if taps else 0  # where result 0 reads at the first tap
            if len(taps) <= 1:
                yield ConvAxis(count, len(taps), 1, 1, -lead, (stride, phase), (1, first))
            else:
                dst, weights, src = (-stride, phase + (count - 1) * stride), (stride // common, first), (-1, extent - 1)
                yield ConvAxis(count, len(taps), 1, dilation // common, count + lead - extent, dst, weights, src)


def _window(op: Convolution, padding: Any) -> dict[str, Any]:
    return {"stride": op.stride, "padding": padding, "dilation": op.dilation, "groups": op.groups}


def _gradients(
    op: Convolution, tape: Tape, diff: Value, data: Convolution, pair: tuple[Operand, Operand], padding: Any
) -> Gradients:
    """`pair` has the input and the result's gradient of the convolution whose weights these are."""
    weights = ConvWeights(src=pair[0], diff=pair[1], taps=op.weights.shape[2:], **_window(op, padding))
    data.fpmath = weights.fpmath = op.fpmath
    bias = ReduceOp(diff, "sum", (0, *range(2, len(diff.shape))), False)
    return op.recorded(tape, src=data, weights=weights, bias=bias)

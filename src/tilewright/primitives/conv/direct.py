"""What convolution and deconvolution share: the direct algorithm, a sum over a window's taps and the channels."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.core.dims import Dim, Shape, evaluate, is_static, product
from tilewright.kernels.formula import Affine, Expr, loop
from tilewright.kernels.loops import flattened
from tilewright.kernels.plan import Reduction, Window, WindowAxis
from tilewright.kernels.view import View
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import stored
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.matmul.contraction import Contraction
from tilewright.primitives.matmul.dot_operands import DotOperand, Loops, choose_dot
from tilewright.primitives.windows.window import Sliding, add_window, has_channels_last

SHORT_SUM = 32  # products, which cost less than setting up a Contract's tile for them


@dataclass(frozen=True)
class ConvAxis:
    """One spatial axis of one kernel: `count` results of `taps` taps each, and where those lie in the tensors.

    `dst`, `weights` and `src` are each a step and a start, from the result, the tap and the window's position.
    """

    count: Dim
    taps: Dim
    stride: Dim
    dilation: Dim
    padding: Dim
    dst: tuple[int, Dim] = (1, 0)
    weights: tuple[int, Dim] = (1, 0)
    src: tuple[int, Dim] = (1, 0)


@dataclass(eq=False, kw_only=True)
class Convolution(Contraction, Sliding):
    groups: int

    def check_weights(self, ask: Checker, layout: str) -> Shape:
        self.check_source(ask)
        self.groups = ask.integer("groups", self.groups, 1)
        a, b = self.src.shape, self.weights.shape
        if len(b) != len(a) or not is_static(*b):
            raise ask.error("weights", f"{len(a)} axes of known size ({layout}, taps), like src {a}", b)
        return b

    def check_bias(self, ask: Checker, outputs: Dim) -> None:
        if self.bias is not None:
            ask.shape("bias", self.bias.shape, (outputs,), f"shape {(outputs,)}, one value per output channel")

    def convolve(self, plan: Lowering, dst: View, axes: Sequence[ConvAxis], is_transposed: bool = False) -> None:
        """The loops are: group, image, result pixel, output channel, taps, input channel."""
        outputs, inputs = self.weights.shape[0] // self.groups, self.weights.shape[1]
        outputs, inputs = (inputs, outputs) if is_transposed else (outputs, inputs)
        column, group = 2 + len(axes), loop(0) if self.groups > 1 else Affine()
        k = loop(column + 1 + len(axes))
        channel, source = group * outputs + loop(column), group * inputs + k
        window_axes = tuple(
            WindowAxis(2 + n, column + 1 + n, axis.stride, axis.dilation, axis.padding, extent)
            for n, (axis, extent) in enumerate(zip(axes, self.spatial))
        )
        pairs = list(zip(window_axes, axes))
        loops = Loops(
            sizes=(self.groups, dst.shape[0], *(a.count for a in axes), outputs, *(a.taps for a in axes), inputs),
            batches=1,
            reduced=len(axes) + 1,
            src=[loop(1), source, *(loop(along.axis) * axis.src[0] + axis.src[1] for along, axis in pairs)],
            weights=[
                *((source, loop(column)) if is_transposed else (channel, k)),
                *(loop(along.tap) * axis.weights[0] + axis.weights[1] for along, axis in pairs),
            ],
            dst=[loop(1), channel, *(loop(along.axis) * axis.dst[0] + axis.dst[1] for along, axis in pairs)],
            window_axes=window_axes,
        )
        is_short = self.groups == 1 and outputs != 1 and evaluate(product(a.taps for a in axes)) <= SHORT_SUM
        is_depthwise = (self.groups > 1 and outputs in (1, 2, 3)) or (is_short and has_channels_last(dst))
        if (inputs == 1 and is_depthwise) or self._has_small_groups(plan, dst, inputs, outputs):
            self._depthwise(plan, dst, loops, [channel])
        else:
            self.contract(plan, dst, loops, [channel])

    def _has_small_groups(self, plan: Lowering, dst: View, inputs: Dim, outputs: Dim) -> bool:
        """Whether several groups should share a vector, as they do in a Window.

        A Contract would have to multiply by zeros between them, which lets a NaN into other groups.
        """
        if self.groups == 1 or outputs not in (2, 4, 8) or evaluate(inputs) > 2 * evaluate(outputs):
            return False
        if plan.target_info.reads_any_stride or not (stored(self.src).dtype.is_float and has_channels_last(dst)):
            return False
        k_pack = plan.float_dot(self.fpmath, self.src, self.weights).k_pack
        return evaluate(outputs) * k_pack < plan.target_info.width(plan.real, evaluate(outputs))

    def _depthwise(self, plan: Lowering, dst: View, loops: Loops, bias_at: Sequence[Affine]) -> None:
        """For one input channel in each group, or a few. The vectors run across the result's channels."""
        plan.prefer(self.weights, (*range(1, dst.desc.ndim), 0))
        chosen = choose_dot(plan, loops, self.src, self.weights, (), None, self.wraps(dst.dtype))
        across = 0 if self.groups > 1 else loops.n_axis
        is_shared = self._has_small_groups(plan, dst, loops.sizes[-1], loops.sizes[loops.n_axis])

        def read(x: DotOperand, channels: int, sizes: Shape, inner: int) -> Expr:
            formula = x.exact(plan, chosen.dot.acc)
            if has_channels_last(plan.view(stored(x.operand)), channels):
                return formula
            order = [axis for axis in range(len(sizes)) if axis not in (across, inner)]
            order += [across, inner] if is_shared else [inner, across][inner == across :]
            return plan.stash(formula, sizes, formula.dtype, order).read()

        term = loops.through_window(read(chosen.src, 1, loops.src_sizes, loops.k_axis))
        term *= read(chosen.weights, 0, loops.sizes, loops.n_axis)
        sums, stores = (Reduction("sum", term),), self.stores(plan, dst, loops, chosen, bias_at)
        kernel = Window(
            sizes=loops.sizes, reduced=loops.reduced, window_axes=loops.window_axes, reductions=sums, stores=stores
        )
        add_window(plan, flattened(kernel, [0, loops.n_axis]) if is_shared else kernel, dst, across)

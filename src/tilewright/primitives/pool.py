"""Max and average pooling."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.core.dims import Shape, Symbolic
from tilewright.core.dtypes import F64, S64
from tilewright.kernels.conversion import LARGEST
from tilewright.kernels.formula import Expr, loop, reindex, total
from tilewright.kernels.plan import Fold, Slide, Window
from tilewright.primitives.checks import Checker
from tilewright.primitives.graph import Value, stored
from tilewright.primitives.lowering import Lowering
from tilewright.primitives.window import Sliding

ALGORITHMS = ("max", "avg_include_padding", "avg_exclude_padding")


@dataclass(eq=False, kw_only=True)
class Pool(Sliding):
    """A window that holds only padding gives the lowest finite value of `src`'s type for max, and 0 for averages."""

    name, operands = "pool", ("src",)
    algorithm: str
    kernel: Any
    ceil_mode: bool

    def check(self, ask: Checker) -> Shape:
        self.check_source(ask)
        ask.choice("algorithm", self.algorithm, ALGORITHMS)
        self.ceil_mode = ask.flag("ceil_mode", self.ceil_mode)
        given = ask.per_axis("kernel", self.kernel, len(self.spatial))
        self.kernel = tuple(taps if isinstance(taps, Symbolic) else ask.integer("kernel", taps, 1) for taps in given)
        if self.stride is None:  # a window over a whole run-time axis takes no second step
            self.stride = tuple(
                1 if isinstance(taps, Symbolic) and taps == n else taps for taps, n in zip(self.kernel, self.spatial)
            )
        return (*self.src.shape[:2], *self.check_window(ask, "kernel", self.kernel, self.ceil_mode))

    def lower(self, plan: Lowering) -> None:
        plan.prefer(self.src, self.channels_last)
        dst = plan.result(like=[self.src])
        slides = self.slides(2, dst.desc.ndim)
        source = self.across_channels(plan, self.src, plan.read(self.src), 1, self.src.shape, 1)
        [x] = reindex([source], [loop(0), loop(1), *(slide.position for slide in slides)])
        if self.algorithm == "max":
            fold, value = Fold("max", x), total(x.dtype)
            dtype = self.src.dtype.logical if isinstance(self.src, Value) else plan.real
            value = self._count(slides).eq(0).select(-LARGEST[dtype] if dtype.is_float else dtype.limits[0], value)
        else:
            if self.algorithm == "avg_include_padding":  # the overhang of ceil_mode is not padding, and does not count
                counted = [s._replace(padding=0, extent=s.extent + sum(pair)) for s, pair in zip(slides, self.padding)]
            else:
                counted = list(slides)
            wide = not x.dtype.is_float and stored(self.src).dtype.bits > 8
            fold = Fold("sum", x.to(S64) if wide else x)
            real = F64 if wide else plan.real
            value = total(fold.term.dtype).to(real) / self._count(counted).maximum(1).to(real)
        stores = self.finish(plan, dst, value)
        plan.add(
            Window(sizes=dst.shape + self.kernel, reduced=len(slides), slides=slides, folds=(fold,), stores=stores)
        )

    def _count(self, slides: Sequence[Slide]) -> Expr:
        """How many taps of this window lie inside."""
        ranges = (slide.taps(taps) for slide, taps in zip(slides, self.kernel))
        return functools.reduce(Expr.__mul__, (last - first for first, last in ranges))

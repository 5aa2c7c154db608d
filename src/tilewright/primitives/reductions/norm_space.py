"""How each normalisation sees its tensors, forward and backward."""

from collections.abc import Sequence

from tilewright.core.dims import Shape, evaluate, product
from tilewright.kernels.formula import Affine, Expr, const, loop, reindex, size
from tilewright.kernels.plan import Store
from tilewright.primitives.base.graph import Operand
from tilewright.primitives.base.indices import element_at, identity
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.space import SHORT, PendingReduce, Space


def statistics_shape(kind: str, shape: Shape, groups: int) -> Shape:
    return {"batch": shape[1:2], "group": (shape[0], groups)}.get(kind, shape[:-1])


def parameter_shape(kind: str, shape: Shape) -> Shape:
    return shape[1:2] if kind in ("batch", "group") else shape[-1:]


class NormSpace:
    """The source's axes, with a group norm's channels as two: which group, and where in it.

    `data`, `statistic` and `parameter` say where each kind of tensor's own axes lie among them.
    """

    def __init__(self, plan: Lowering, kind: str, src: Operand, groups: int) -> None:
        self.plan, self._own = plan, Space.of(plan, src)
        self.space, rank = self._own, len(src.shape)
        self.data: Sequence[Affine] = identity(rank)
        self.channels: Sequence[int] = [1] if kind == "batch" else [rank - 1]
        self.apart: Sequence[int] = [1] if kind == "batch" else range(rank - 1)  # what has statistics of its own
        self.parameter = [loop(self.channels[0])]
        if kind == "group":
            batch, channels, *spatial = src.shape
            order = [new for old in self._own.order for new in ([0], [1, 2], [old + 1])[min(old, 2)]]
            self.space = Space(plan, (batch, groups, channels // groups, *spatial), order)
            self.channels, self.apart, self.parameter = [1, 2], [0, 1], [loop(1) * (channels // groups) + loop(2)]
            self.data = [loop(0), *self.parameter, *map(loop, range(3, rank + 1))]
        self.statistic = [loop(axis) for axis in self.apart]
        self.axes = [axis for axis in self.space.order if axis not in self.apart]
        self.is_by_row = kind in ("layer", "rms")  # each element of a row has a scale of its own
        self.count = size(self.space.count(self.axes)).to(plan.real)

    def tensor(self, operand: Operand) -> Expr:
        return reindex([self._own.read(operand)], self.data)[0].to(self.plan.real)

    def read(self, operand: Operand | None, at: Sequence[Affine], default: float = 0) -> Expr:
        real = self.plan.real
        return const(default, real) if operand is None else self.plan.read_at(operand, at).to(real)

    def extras(self, values: dict[int, Expr], at: Sequence[Affine]) -> list[Store]:
        """Stores for those of the further results that are wanted, by number."""
        places = {n: element_at(self.plan.extra(n), at) for n in values if self.plan.wants(self.plan.node.extras[n])}
        return [Store(place, values[number].to(place.dtype)) for number, place in places.items()]

    def can_write(self, last: PendingReduce | None) -> bool:
        """Whether the kernel that ends the reductions should write the result too, while its data is in the cache."""
        # A scale for each channel keeps a group's channels and pixels from being one loop, which small images need.
        has_short_loops = len(self.channels) > 1 and 1 < evaluate(product(self.space.shape[3:])) < SHORT
        return last is not None and last.space is self.space and not has_short_loops

    def save_statistics(
        self, last: PendingReduce | None, formulas: Sequence[Expr], stores: Sequence[Store]
    ) -> list[Expr]:
        """Ends the reductions, if any, and saves `formulas` of their accumulators for a pass over the whole tensor."""
        if last is not None:
            return last.saved(formulas, stores)
        if stores:
            self.plan.add_map(self.space.reduced(self.axes).shape, *stores)
        return list(formulas)

    def by_channel(self, formulas: Sequence[Expr]) -> list[Expr]:
        """Laid out as the channels are, so that vectors may run across several groups."""
        return self.space.saved(formulas, self.channels)

"""How the log spells tensors, sizes and attributes."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Shape, Sizes, evaluate
from tilewright.core.dtypes import F32, S32, DType
from tilewright.core.quantized import Quantized
from tilewright.core.tags import format_tag
from tilewright.kernels.view import View
from tilewright.primitives.base.graph import Operand, Value, stored
from tilewright.primitives.base.post import PostBinary, PostEltwise, PostOp, PostPrelu, PostSelect, PostSum


@dataclass(frozen=True)
class Speller:
    views: Mapping[Value, View]
    chosen: Collection[Value]  # those whose layout was the library's to choose
    read: Collection[Value]
    sizes: Sizes | None  # None before a call, when a run-time dimension is written as "*"

    def size(self, dim: Dim) -> str:
        return "*" if self.sizes is None and not isinstance(dim, int) else str(evaluate(dim, self.sizes))

    def dims(self, *shapes: Shape) -> str:
        return ":".join("x".join(map(self.size, shape or (1,))) for shape in shapes)

    def keys(self, **sizes: Dim) -> str:
        return "".join(key + self.size(dim) for key, dim in sizes.items())

    def axes(self, **sizes: Sequence[Dim]) -> list[str]:
        """For each spatial axis, its sizes under their letters: `ih7oh5`."""
        columns = list(zip(*sizes.values()))
        names = "dhw"[3 - len(columns) :]
        return [self.keys(**{key + name: n for key, n in zip(sizes, row)}) for name, row in zip(names, columns)]

    def image(self, shape: Shape) -> str:
        if not 2 <= len(shape) <= 5:
            return self.dims(shape)
        return self.keys(mb=shape[0], ic=shape[1]) + "".join(self.axes(i=shape[2:]))

    def desc(self, operand: Operand) -> Desc:
        value = stored(operand)
        view = self.views.get(value)
        desc = Desc.dense(value.shape, value.dtype) if view is None or view.desc.is_any else view.desc
        return (desc if self.sizes is None else desc.at(self.sizes)).retyped(type_of(value))

    def tensor(self, name: str, operand: Operand | None, desc: Desc | None = None, rank: int = 1) -> str:
        """`desc` is its layout, where oneDNN's axes are not ours."""
        if operand is None:
            return f"{name}:undef::undef:::"
        return spelled(name, widened(desc or self.desc(operand), rank), stored(operand) in self.chosen)

    def tensors(self, rank: int = 1, **operands: Operand | None) -> list[str]:
        return [self.tensor(name, operand, rank=rank) for name, operand in operands.items() if operand is not None]

    def post_op(self, step: PostOp, rank: int, axes: Sequence[int | None]) -> str:
        """`rank` is the result's, and `axes` are its axes as oneDNN has them."""
        match step:
            case PostEltwise():
                return _with_numbers(f"eltwise_{step.algorithm}", (step.alpha, 0), (step.beta, 0))
            case PostSum():
                return _with_numbers("sum", (step.scale, 1), (step.zero_point, 0))
        assert isinstance(step, PostBinary | PostSelect | PostPrelu)
        desc = with_axes(widened(self.desc(step.weights if isinstance(step, PostPrelu) else step.other), rank), axes)
        mask = mask_of(desc.shape, len(axes))
        if isinstance(step, PostPrelu):
            return f"prelu:{mask}"
        tag = f":{format_tag(desc.order, desc.blocks)}" if mask.bit_count() > 1 else ""
        return f"binary_{getattr(step, 'algorithm', 'select')}:{type_name(desc.dtype)}:{mask}{tag}"


def spelled(name: str, desc: Desc, is_chosen: bool = False) -> str:
    properties = "a" * is_chosen + "p" * (desc.padded_shape != desc.shape)
    strides = "" if not desc.is_static or desc.is_dense else "x".join(map(str, desc.strides))
    return f"{name}:{type_name(desc.dtype)}:{properties}:blocked:{format_tag(desc.order, desc.blocks)}:{strides}:f0"


def type_of(value: Value) -> DType:
    """A Python number counts as the type that it is computed in."""
    return value.dtype if not value.is_weak else F32 if value.dtype.is_float else S32


def type_name(dtype: DType) -> str:
    return "boolean" if dtype == "bool" else str(dtype.logical)


def widened(desc: Desc, rank: int) -> Desc:
    """With leading axes of size 1, since oneDNN broadcasts only between equal ranks."""
    return with_axes(desc, [None] * (rank - desc.ndim) + [*range(desc.ndim)])


def with_axes(desc: Desc, axes: Sequence[int | None]) -> Desc:
    """`axes` has the old axis for each new one, or None for one of size 1, which goes first or last."""
    shape = tuple(1 if axis is None else desc.shape[axis] for axis in axes)
    outer = next((place for place, axis in enumerate(axes) if axis is not None), len(axes))
    span = 1 if 0 in desc.shape else desc.span
    strides = tuple((span if n < outer else 1) if axis is None else desc.strides[axis] for n, axis in enumerate(axes))
    return Desc.of(shape, desc.dtype, strides, tuple((axes.index(axis), size) for axis, size in desc.blocks))


def mask_of(shape: Shape, rank: int) -> int:
    return sum(1 << axis for axis, size in enumerate(shape, max(rank - len(shape), 0)) if size != 1)


def quantization(operands: Mapping[str, Any], rank: int, masks: Mapping[str, int]) -> Iterable[str]:
    """`masks` has the mask of each argument whose axes are not oneDNN's, for a part that varies at all."""
    for attribute, field in ("scales", "scale"), ("zero-points", "zero_point"):
        entries = []
        for name, operand in operands.items():
            if isinstance(operand, Quantized) and (part := getattr(operand, field)) is not None:
                mask, shared = mask_of(part.shape, rank), (1, 1, *operand.sharing(part))[-2:]
                groups = f":{shared[0] or 1}x{shared[1] or 1}" if max(shared) > 1 and name not in masks else ""
                entries.append(f"{name}:{mask and masks.get(name, mask)}:{type_name(type_of(part))}{groups}")
        if entries:
            yield f"attr-{attribute}:{'+'.join(entries)}"


def _with_numbers(name: str, *pairs: tuple[float, float]) -> str:
    """Each is a number and its default. Defaults at the end are left out."""
    count = max((place for place, (number, default) in enumerate(pairs, 1) if number != default), default=0)
    return ":".join([name, *(f"{number:g}" for number, _ in pairs[:count])])

"""Broadcasting as ONNX does it: of two run-time sizes that meet, either may be 1."""

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.compiler.tracing.equalities import Equalities
from tilewright.core.dims import Dim, Shape, is_static, may_be_one, minimum
from tilewright.core.tree import map_leaves
from tilewright.primitives.attention.attention import Attention
from tilewright.primitives.base.graph import Value
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.elementwise.broadcast import Broadcast
from tilewright.primitives.elementwise.eltwise import Binary, Select
from tilewright.primitives.matmul.matmul import Matmul
from tilewright.primitives.movement.strided import Expand, Stretch


def stretch_operands(op: Any, equalities: Equalities, record: Callable[[Operation], Value]) -> None:
    """Gives an unchecked op views of its operands, in which the sizes that meet are equal."""

    def stretch(name: str, shape: Sequence[Dim], skipped: int = 0) -> None:
        """To `shape`, but for its last `skipped` axes."""
        if (operand := getattr(op, name)) is None:
            return
        own, wanted = operand.shape, [*operand.shape]
        for axis, size in zip(range(len(own) - skipped)[::-1], shape[::-1]):
            if not is_static(own[axis]) and _may_stretch(equalities, own[axis], size):
                wanted[axis] = size

        def stretched(part: Value, _: str) -> Value:
            sizes = tuple(new if n == old else n for n, old, new in zip(part.shape, own, wanted))
            return part if len(part.shape) != len(own) or sizes == part.shape else record(Stretch(part, sizes))

        setattr(op, name, map_leaves(stretched, operand))

    def meet(names: Sequence[str], skipped: int = 0) -> Shape:
        shapes = [shape[: max(len(shape) - skipped, 0)] for shape in (getattr(op, name).shape for name in names)]
        axes = range(-max(map(len, shapes)), 0)
        shape = tuple(met(equalities, [each[axis] for each in shapes if len(each) >= -axis]) for axis in axes)
        for name in names:
            stretch(name, shape, skipped)
        return shape

    if isinstance(op, Binary | Select):
        meet(op.operands)
    elif type(op) in (Broadcast, Expand) and isinstance(op.shape, tuple | list):
        stretch("src", op.shape)
    elif type(op) is Matmul:
        stretch("bias", (*meet(("src", "weights"), 2), *op.src.shape[-2:-1], *op.weights.shape[1:][-1:]))
    elif isinstance(op, Attention) and len(op.key.shape) >= 2:
        stretch("mask", (*op.query.shape[:-1], op.key.shape[-2]))


def met(equalities: Equalities, sizes: list[Dim]) -> Dim:
    """What they broadcast to. It requires that they can, unless all are fixed, which leaves the error to the op."""
    distinct = [size for size in dict.fromkeys(sizes) if size != 1]
    if len(distinct) <= 1 or is_static(*distinct):
        return distinct[-1] if distinct else 1
    equalities.update()
    result = equalities.broadcast(distinct)
    for size in distinct:
        _may_stretch(equalities, size, result, f"sizes that are equal or 1, got {' and '.join(map(str, distinct))}")
    return result


def _may_stretch(equalities: Equalities, own: Dim, size: Dim, expected: str = "") -> bool:
    """It requires that `own` is `size` or 1, and says whether a stretch must join the two."""
    if own == size:
        return False
    equalities.update()
    known, whole = equalities.simplified(own), equalities.simplified(size)
    if known == whole:  # one that only renames it, so that later sizes stay simple
        return True
    message = f"broadcast: expected {expected or f'the size {size} or 1, got {own}'}"
    if may_be_one(known):
        equalities.require(minimum(abs(known - 1), abs(known - whole)), 0, message)
        return True
    equalities.require_equal(own, size, message)
    return False

"""Whether a sum of products of integers stays within 32 bits. Only its result must: the steps on the way may wrap."""

import math

from tilewright.core.dims import Dim
from tilewright.core.dtypes import F64, S32
from tilewright.core.quantized import Quantized
from tilewright.kernels.formula import size
from tilewright.primitives.base.graph import Operand, Requirement, Value, stored
from tilewright.primitives.base.lowering import Lowering

MOST = S32.limits[1]
LEAST_K = 1 << 14  # what a run-time number of products must be allowed, for 32 bits to be worth a limit


def sums_in_32_bits(plan: Lowering, count: Dim, src: Operand, weights: Operand) -> bool:
    """Of `count` products of the values less their zero points. What only a call can tell, each call checks."""
    name, operands = plan.node.operation.name, {"src": src, "weights": weights}
    largest = math.prod(_magnitude(plan, x, _limits(x)) for x in operands.values())
    if not isinstance(count, int):
        if largest * LEAST_K > MOST:
            return False
        most = MOST // max(largest, 1)
        expected = f"at most {most} products in a sum of run-time length, which 32 bits hold, got {count}"
        plan.requirements.append(Requirement(count, most, f"{name}: src: expected {expected}"))
    elif count * largest > MOST:
        largest = math.prod(_magnitude(plan, x, plan.extremes(stored(x)) or _limits(x)) for x in operands.values())
        if count * largest > MOST:
            return False

    # The room that is left is shared evenly between the zero points that may lie anywhere.
    unbounded = {argument: x for argument, x in operands.items() if isinstance(x, Quantized) and _is_unbounded(plan, x)}
    for argument, operand in unbounded.items():
        (low, high), zero = _limits(operand), plan.read(operand.zero_point).to(F64)
        excess = (zero - low).maximum(high - zero) / (high - low)
        growth = excess * excess if len(unbounded) == 2 else excess
        expected = "one near enough to the values for the sum to fit in 32 bits, got one further off"
        message = f"{name}: {argument}.zero_point: expected {expected}"
        plan.refuse(growth * size(count).to(F64) * largest > MOST, operand.zero_point.shape, message)
    return True


def _limits(operand: Operand) -> tuple[int, int]:
    return stored(operand).dtype.limits


def _is_unbounded(plan: Lowering, operand: Quantized) -> bool:
    """Whether its zero point comes at run time, in a type that says nothing of where it lies."""
    zero_point = operand.zero_point
    return zero_point is not None and zero_point.dtype.bits > 8 and plan.extremes(zero_point) is None


def _magnitude(plan: Lowering, operand: Operand, values: tuple[int, int]) -> int:
    """How far values within these limits may lie from their zero point. An unbounded one counts as among them."""
    if isinstance(operand, Value) or operand.zero_point is None:
        return max(map(abs, values))
    if _is_unbounded(plan, operand):
        values = zeros = _limits(operand)
    else:
        zeros = plan.extremes(operand.zero_point) or _limits(operand.zero_point)
    return max(values[1] - zeros[0], zeros[1] - values[0])

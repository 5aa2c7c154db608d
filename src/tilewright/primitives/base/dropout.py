"""Dropout, with the masks that oneDNN's 64-bit stream gives."""

from dataclasses import dataclass
from typing import Any

from tilewright.core.dims import Shape
from tilewright.core.dtypes import BOOL, F32, F64, S8, S32, S64, U8
from tilewright.core.errors import invalid
from tilewright.core.memory import is_number
from tilewright.core.tree import Composite
from tilewright.kernels.formula import Expr
from tilewright.kernels.plan import Store
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Value
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.stochastic import pair_of, row_major_index

PROBABILITY = "a probability from 0 to 1"


@dataclass(frozen=True, eq=False)
class Dropout(Composite):
    """Zeroes each element with probability `p`, and divides the others by `1 - p`.

    Args:
        p: from 0 to 1. Like `seed` and `offset`, it may be a number, an array of one element or a run-time scalar.
        seed, offset: integers. Each `offset` is an independent stream.
        mask: an array of bool, u8 or s8 with the result's shape, which is filled with 1 where an element is kept.
    """

    p: Any
    seed: Any
    offset: Any = 0
    mask: Any = None

    parts = ("p", "seed", "offset", "mask")
    optional = ("mask",)

    def __post_init__(self) -> None:
        if is_number(self.p) and not 0 <= self.p <= 1:
            raise invalid("Dropout: p", PROBABILITY, self.p)


def check(dropout: Dropout, ask: Checker, shape: Shape) -> None:
    ask.scalar("dropout.p", dropout.p)
    ask.scalar("dropout.seed", dropout.seed, whole=True)
    ask.scalar("dropout.offset", dropout.offset, whole=True)
    if (mask := dropout.mask) is not None:
        if not isinstance(mask, Value) or mask.dtype not in (BOOL, U8, S8):
            raise ask.error("dropout.mask", "an array of bool, u8 or s8", getattr(mask, "dtype", "Quantized"))
        ask.shape("dropout.mask", mask.shape, shape, f"the result's shape, {shape}")


def apply(dropout: Dropout, plan: Lowering, value: Expr, shape: Shape | None = None) -> tuple[Expr, tuple[Store, ...]]:
    """What is left of a formula of the result's axes, or those of `shape`, and the store of the mask."""
    p = plan.read(dropout.p).to(F32)
    message = f"{plan.node.operation.name}: dropout.p: expected {PROBABILITY}, got another number"
    plan.refuse(~((p >= 0) & (p <= 1)), (), message)

    number = row_major_index(plan.node.result.shape if shape is None else shape)
    word = (number & 1).eq(0).select(*pair_of(number, plan.read(dropout.seed), plan.read(dropout.offset)))
    keeps = word > (p.to(F64) * (2.0**32 - 1)).to(S64)
    stores = () if dropout.mask is None else (plan.further_result(dropout.mask).write(keeps.to(S32)),)
    return keeps.select(value.to(plan.real) * (1 / (1 - p.to(plan.real))), 0), stores

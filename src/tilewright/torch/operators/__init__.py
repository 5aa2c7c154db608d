"""A rule for each of ATen's operators that we have. Importing a file registers its rules."""

from tilewright.torch.operators import (  # noqa: F401
    arithmetic,
    filling,
    functions,
    indexing,
    layers,
    losses,
    movement,
    norms,
    reductions,
    windows,
)
from tilewright.torch.operators.rule import AtenContext, rule_for

__all__ = ["AtenContext", "rule_for"]

"""A rule for each of ATen's operators that we have. Importing a file registers its rules."""

from tilewright.torch.operators import layers, movement, norms, pointwise, reductions, windows  # noqa: F401
from tilewright.torch.operators.rule import Call, rule_for

__all__ = ["Call", "rule_for"]

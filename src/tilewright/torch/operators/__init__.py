"""A rule for each of ATen's operators that we have.

Of `torch/`, they may import only `sizes`.
"""

import importlib
import pkgutil

from tilewright.torch.operators.rule import AtenContext, has_rule, rule_for

__all__ = ["AtenContext", "has_rule", "rule_for"]

for _module in pkgutil.iter_modules(__path__):  # each registers its rules
    importlib.import_module(f"{__name__}.{_module.name}")

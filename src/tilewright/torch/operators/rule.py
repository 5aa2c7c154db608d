"""What every rule is given, and torch's conversions between types."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

import tilewright.api.operations as tw
from tilewright.compiler.traced import Traced
from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Shape
from tilewright.core.dtypes import BOOL, F32, F64, S64, DType, as_dtype
from tilewright.core.errors import Unsupported
from tilewright.primitives.indexing import Inside
from tilewright.torch.sizes import Sizes


@dataclass
class Call:
    """Torch has worked out each result's shape and type, with its own promotion, and a rule only reads them."""

    node: Node
    sizes: Sizes

    @property
    def results(self) -> list[torch.Tensor]:
        return [value for value in tree_leaves(self.node.meta["val"]) if value is not None]

    @property
    def dtype(self) -> DType:
        return type_of(self.results[0])

    @property
    def shape(self) -> Shape:
        return self.shape_of(0)

    def shape_of(self, number: int) -> Shape:
        return self.sizes.shape(self.results[number].shape)


Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[str, Callable[..., Any]] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """For the operators of these names, or for one overload, as in "max.dim". It takes a Call and their arguments."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def rule_for(target: Any) -> Callable[..., Any]:
    if isinstance(target, torch._ops.OpOverload):
        if torch.Tag.nondeterministic_seeded in target.tags and "attention" not in str(target):
            raise Unsupported("random numbers come from torch's generator, so that they are eager mode's")
        name = str(target).removeprefix("aten.")
        if found := RULES.get(name) or RULES.get(name.rpartition(".")[0]):
            return found
        if "empty" in name:
            raise Unsupported("it only allocates memory")
    raise Unsupported("tilewright has no such operation")


def need(condition: bool, what: str) -> None:
    if not condition:
        raise Unsupported(f"only {what} is translated")


def type_of(x: Any) -> DType:
    return as_dtype(x.dtype, "torch.compile: tensor")


def wide(dtype: DType) -> DType:
    """The type in which torch keeps the steps towards a result."""
    return F64 if dtype is F64 else F32 if dtype.is_float else S64


def cast(x: Any, dtype: DType) -> Any:
    """Torch truncates floats, and wraps integers around, where our conversions round and saturate."""
    own = type_of(x)
    if own is dtype:
        return x
    if dtype is BOOL:
        return tw.binary(x, 0, "ne", dtype=BOOL)
    if not dtype.is_float and own is not BOOL:
        x = tw.eltwise(x, "trunc", dtype=S64) if own.is_float else x
        (low, high), (own_low, own_high) = dtype.limits, type_of(x).limits
        if own_low < low or own_high > high:
            x = tw.binary(tw.binary(tw.binary(x, low, "sub", dtype=S64), high - low, "and"), low, "add")
    return tw.reorder(x, dtype=dtype)


def promoted(x: Any, dtype: DType) -> Any:
    """As an operand towards a result of this type. Numbers stay as they are, and floats are computed in f32 anyway."""
    if not isinstance(x, Traced) or (dtype.is_float and type_of(x).is_float and type_of(x) is not F64):
        return x
    return cast(x, wide(dtype) if dtype.is_float and type_of(x) is F64 else dtype)


def stored(dtype: DType, operation: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """An operation's result in this type, where an integer that does not fit wraps around."""
    return cast(operation(*arguments, **keywords, dtype=dtype if dtype.is_float else S64), dtype)


def described(x: Any) -> Desc:
    return Desc(x.shape, x.dtype)


def along(axis: int, entry: Dim | slice | None, rank: int) -> tuple[Any, ...]:
    """An index that touches one axis alone. Torch has clamped a slice already."""
    return (*[slice(None)] * (axis % rank), Inside(entry) if isinstance(entry, slice) else entry)

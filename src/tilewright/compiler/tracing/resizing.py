"""Copying part of a graph with other sizes."""

from collections.abc import Callable, Mapping
from typing import Any

from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Symbolic, substitute
from tilewright.core.tree import Composite
from tilewright.primitives.base.graph import Value


def resized(item: Any, sizes: Mapping[Any, Dim] | Callable[[Dim], Dim], values: dict[Value, Value]) -> Any:
    """`sizes` is for `substitute`, or does its work. `values` has each value's copy, and gains those it lacks."""
    if isinstance(item, Value):
        if item not in values:
            values[item] = Value(resized(item.shape, sizes, values), item.dtype, item.is_weak)
        return values[item]
    if isinstance(item, Symbolic):
        return sizes(item) if callable(sizes) else substitute(item, sizes)
    if isinstance(item, tuple | list):
        return getattr(item, "_make", type(item))(resized(part, sizes, values) for part in item)
    if not isinstance(item, Composite | Desc):
        return item
    copy = object.__new__(type(item))
    vars(copy).update({name: resized(field, sizes, values) for name, field in vars(item).items()})
    return copy

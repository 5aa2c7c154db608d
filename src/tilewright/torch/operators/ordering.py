"""Sorting, and what is found by sorting or in a sorted table. Of equal values, the earlier one comes first."""

from typing import Any

import numpy as np

import tilewright as tw
from tilewright.api.submit import submit
from tilewright.core.dims import Dim, evaluate
from tilewright.core.dtypes import BOOL, S64
from tilewright.ops.numpy.order.searching import searchsorted
from tilewright.ops.numpy.shapes import at_least
from tilewright.ops.shapes import flattened, indexed, reshaped
from tilewright.primitives.serial.sort import Sort
from tilewright.torch.operators.promotion import as_tensor, cast, common_type, rounded
from tilewright.torch.operators.rule import AtenContext, need, need_cpu, rule, type_of


def _shaped(ctx: AtenContext, results: Any) -> list[Any]:
    return [reshaped(x, ctx.shape) for x in results]


def _keys(ctx: AtenContext, x: Any) -> Any:
    need_cpu(ctx)
    return at_least(1, rounded(x))


@rule("sort.default sort.stable", ignores="stable")
def _sort(ctx: AtenContext, x: Any, /, dim: int, descending: bool) -> Any:
    return _shaped(ctx, submit(Sort(_keys(ctx, x), dim, descending), {}))


@rule("topk", ignores="sorted")
def _top_k(ctx: AtenContext, x: Any, /, k: Dim, dim: int, largest: bool) -> Any:
    need(ctx.dtype is not BOOL and (x.ndim > 0 or k == 1), "a choice among numbers")
    return _shaped(ctx, tw.top_k(_keys(ctx, x), k, dim, largest=largest))


@rule("kthvalue", ignores="keepdim")
def _kth_value(ctx: AtenContext, x: Any, /, k: Dim, dim: int) -> Any:
    """Without its index, since which of equal values torch names follows from its algorithm."""
    need(ctx.dtype is not BOOL and isinstance(k, int) and k > 0, "a fixed place among numbers")
    return reshaped(indexed(tw.top_k(_keys(ctx, x), k, dim, largest=False)[0], dim, k - 1), ctx.shape), None


@rule("median", ignores="keepdim", skips_nan=False)
@rule("nanmedian", ignores="keepdim", skips_nan=True)
def _median(ctx: AtenContext, x: Any, /, dim: int | None = None, *, skips_nan: bool) -> Any:
    """The lower of two middle values. NaNs are sorted to the end."""
    x, axis = _keys(ctx, flattened(x) if dim is None else x), dim or 0
    need(ctx.dtype is not BOOL and evaluate(x.shape[axis]) > 0, "a median of some numbers")
    numbers = tw.reduce(x == x, "sum", axis, keepdims=True, dtype=S64)
    middle = np.maximum(numbers - 1, 0) >> 1
    place = middle if skips_nan else np.where(numbers == x.shape[axis], middle, numbers)
    found = _shaped(ctx, (tw.gather_elements(each, place, axis) for each in submit(Sort(x, axis, False), {})))
    return found[0] if dim is None else found


@rule("cummax", function=np.maximum)
@rule("cummin", function=np.minimum)
def _running_extreme(ctx: AtenContext, x: Any, /, dim: int, *, function: np.ufunc) -> Any:
    """Here the last of equal values counts, and so does the last NaN."""
    x = _keys(ctx, x)
    leads = (x == function.accumulate(x, dim)) | (x != x)
    places = np.maximum.accumulate(tw.select(leads, tw.iota(x.shape, dim, dtype=S64), 0), dim)
    return _shaped(ctx, (tw.gather_elements(x, places, dim), places))


def _in_common(ctx: AtenContext, a: Any, b: Any) -> list[Any]:
    need_cpu(ctx)
    common = common_type(ctx.example(0), ctx.example(1))
    need(common is not BOOL, "a search among numbers")
    return [as_tensor(a, common), as_tensor(b, common)]


@rule("searchsorted", ignores="out_int32")
def _search(ctx: AtenContext, table: Any, x: Any, /, right: bool, side: str | None = None, sorter: Any = None) -> Any:
    need(side in (None, "right") or (side == "left" and not right), "one side")
    need(table.ndim == 1 and (sorter is None or type_of(sorter) is S64), "a search in one table")
    table, x = _in_common(ctx, table, x)
    return cast(searchsorted(table, x, "right" if right else side or "left", sorter), ctx.dtype)


@rule("bucketize", ignores="out_int32")
def _bucketize(ctx: AtenContext, x: Any, table: Any, /, right: bool) -> Any:
    return _search(ctx, table, x, right)


@rule("isin")
def _is_in(ctx: AtenContext, x: Any, table: Any, /, assume_unique: bool, invert: bool) -> Any:
    x, table = _in_common(ctx, x, table)
    return np.isin(x, table, assume_unique, invert)

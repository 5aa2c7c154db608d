"""Two ways to go on, of which each call takes one."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.compiler.tracing import control
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.dims import Shape, Symbolic, is_static, maximum
from tilewright.onnx import values
from tilewright.onnx.control import ragged
from tilewright.onnx.dependence import Undetermined, undetermined
from tilewright.onnx.limits import MAX_SIZES
from tilewright.onnx.sizes import chosen
from tilewright.onnx.values import Ragged, Tensor
from tilewright.ops.tracing import current_trace, require

Way = Callable[[], Sequence[Any]]
_LARGE = 2**31  # arithmetic on a greater number, such as a slice's "end", might overflow


def branched(flag: Any, ways: Sequence[Way]) -> list[Any]:
    """`flag` is a traced bool, or a size of 1 or 0. A way that cannot be translated fails the calls that take it."""
    trace, drafts, results, errors = current_trace(), [], [], {}
    for number, way in enumerate(ways):
        drafts.append(draft := control.Draft(trace, "If: a branch's result"))
        try:
            with draft.recording():
                results.append(list(way()))
        except tw.InvalidArgument as error:
            errors[number] = error
    if len(errors) == 2:
        raise errors[0]
    for number, cause in errors.items():
        require(1, _as_size(flag) if number else 1 - _as_size(flag), str(cause))
        drafts[1 - number].inline()
        return results[0]

    for place, pair in enumerate(zip(*results)):
        if pair[0] is not pair[1] and all(x and values.is_sequence(x) for x in pair) and not _are_lists(*pair):
            for draft, own, other in zip(drafts, results, pair[::-1]):
                with draft.recording(), contextlib.suppress(Undetermined):
                    own[place] = ragged.ragged(own[place], other)
    pending: list[tuple[Tensor, Tensor]] = []  # those that go through the `cond`
    merged = _merged(flag, results[0], results[1], pending)
    shapes = [_common_shape(flag, a.data.shape, b.data.shape) for a, b in pending]
    for number, draft in enumerate(drafts):
        draft.finish(functools.partial(_shaped, [pair[number] for pair in pending], shapes))
    made = control.joined(trace, trace.value(flag, "If"), drafts, any_sizes=True)
    return _filled(merged, [Tensor(Traced(trace, value), a.dtype) for value, (a, _) in zip(made, pending)])


def _as_size(flag: Any) -> Any:
    if isinstance(flag, Symbolic):
        return flag
    return current_trace().remembered("flag", [flag._value], lambda: tw.iota(1)[: flag.astype(np.int64)].shape[0])


def _common_shape(flag: Any, first: Shape, second: Shape) -> Shape | None:
    """One that is right in either branch, if the inputs' sizes give both. Otherwise, the results are padded to meet."""
    if first == second or current_trace().depends_on_data([*first, *second]):
        return None
    truth = _as_size(flag)
    return tuple(a if a == b else maximum(truth * a, (1 - truth) * b) for a, b in zip(first, second))


def _shaped(tensors: Sequence[Tensor], shapes: Sequence[Shape | None]) -> list[Any]:
    return [x if shape is None else x.reshape(shape) for x, shape in zip(map(values.traced, tensors), shapes)]


def _merged(flag: Any, first: Sequence[Any], second: Sequence[Any], pending: list[tuple[Tensor, Tensor]]) -> list[Any]:
    """With the number among `pending` in place of each tensor that kernels must choose. A `Ragged` is its parts."""
    if len(first) != len(second):
        raise undetermined(flag=flag)
    found: list[Any] = []
    for a, b in zip(first, second):
        if a is b:
            found.append(a)
        elif _are_lists(a, b):
            found.append(Tensor(_merged(flag, a.data, b.data, pending), a.dtype))
        elif all(x and isinstance(x.data, Ragged) for x in (a, b)):
            found.append(_merged(flag, ragged.parts(a), ragged.parts(b), pending))
        elif not (a and b) or any(map(values.is_sequence, (a, b))) or a.data.ndim != b.data.ndim:
            raise undetermined(flag=flag)
        elif isinstance(flag, Symbolic) and all(map(_holds_sizes, (a, b))) and a.data.shape == b.data.shape:
            sizes = np.frompyfunc(lambda m, n: chosen(flag, m, n), 2, 1)(a.data.astype(object), b.data.astype(object))
            found.append(values.simplified(np.asarray(sizes, object), a.dtype))
        else:
            found.append(len(pending))
            pending.append((a, b))
    return found


def _are_lists(a: Any, b: Any) -> bool:
    """Of one length."""
    return all(x and isinstance(x.data, list) for x in (a, b)) and len(a.data) == len(b.data)


def _holds_sizes(x: Tensor) -> bool:
    is_small = isinstance(x.data, np.ndarray) and x.dtype.kind in "ib" and x.data.size <= MAX_SIZES
    if not is_small or any(abs(int(n)) > _LARGE for n in x.data.flat if is_static(n)):
        return False
    return current_trace().knows([*x.data.flat])


def _filled(merged: Sequence[Any], made: Sequence[Tensor]) -> list[Any]:
    def filled(item: Any) -> Any:
        if isinstance(item, int):
            return made[item]
        if isinstance(item, list):
            return ragged.of_parts(*_filled(item, made))
        return item._replace(data=_filled(item.data, made)) if item and isinstance(item.data, list) else item

    return [*map(filled, merged)]

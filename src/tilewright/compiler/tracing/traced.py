"""What a traced function computes with. It reads like a NumPy array."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from tilewright.compiler.tracing import arithmetic
from tilewright.compiler.tracing.active import Handle
from tilewright.compiler.tracing.methods import Methods
from tilewright.compiler.tracing.operators import Operators, composites, listed
from tilewright.compiler.tracing.unrounded import pair, twin_of, unrounded
from tilewright.core.callers import is_user_asking
from tilewright.core.clamps import unclamped
from tilewright.core.dims import Dim, Shape, TracedShape, is_static, product
from tilewright.core.dtypes import BOOL, F64, S64, DType
from tilewright.core.errors import InvalidArgument, invalid
from tilewright.core.undecided import FOR_ARRAYS, FOR_LOOPS
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.elementwise.reorder import Reorder
from tilewright.primitives.movement.indexing import Inside
from tilewright.primitives.movement.views import Reshape, Slice, Transpose


def _has_arrays(index: tuple[Any, ...]) -> bool:
    """Whether NumPy calls it an advanced index. A run-time integer among the inputs is a position, as a number is."""
    return any(
        entry._dim is None
        if isinstance(entry, Handle)
        else isinstance(entry, Sequence | bool | np.bool_) or bool(getattr(entry, "ndim", 0))
        for entry in index
    )


def _source(x: Any, dtype: DType) -> Any:
    """What is converted to that type. A narrower float has no use for the twin."""
    return unrounded(x) if dtype is F64 or not dtype.is_float else x


class Traced(Methods, Operators):
    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return composites("dispatch").call(function, f"{function.__module__}.{function.__name__}", args, kwargs)

    @property
    def shape(self) -> Shape:
        shape = self._value.shape
        return shape if is_static(*shape) else TracedShape(shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._value.dtype.numpy

    @property
    def T(self) -> "Traced":
        return self.transpose()

    def transpose(self, *axes: Any) -> "Traced":
        """Returns a view with its axes in the order `axes`, by default reversed."""
        return self._record(Transpose, axes)

    def reshape(self, *shape: Any, **keywords: Any) -> "Traced":
        """Returns the same elements in `shape`, as NumPy does."""
        is_packed = len(shape) == 1 and (isinstance(shape[0], Sequence) or getattr(shape[0], "ndim", 0) == 1)
        sizes = tuple(map(self._trace.bound, shape[0] if is_packed else shape))
        return cast(Traced, np.reshape(self, sizes, **keywords)) if keywords else self._record(Reshape, sizes)

    def astype(
        self, dtype: object, order: str = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
    ) -> "Traced":
        """Returns the values converted to `dtype` as NumPy does: floats truncate and integers wrap."""
        dtype = arithmetic.named_type(dtype, "astype: dtype")
        if casting != "unsafe" and not np.can_cast(self.dtype, dtype.numpy, casting):
            raise invalid("astype: dtype", f"a type that {self.dtype} casts to by the rule {casting!r}", dtype)
        if not copy and order == "K" and dtype is self._value.dtype and not (self._value.is_weak or twin_of(self)):
            return self
        trace = self._tracing("astype")
        result = Traced(trace, arithmetic.cast(trace, _source(self, dtype)._value, dtype))
        result = result if order == "K" else cast(Traced, np.copy(result, cast(Any, order)))
        result._is_array = not self._is_scalar
        return result

    def item(self) -> "Traced":
        """Returns the only element, which is then like a Python number: it never widens an array."""
        dtype = F64 if self._value.dtype.is_float else BOOL if self._value.dtype is BOOL else S64
        source = Reorder(unrounded(self).reshape(())._value)
        return Traced(self._trace, arithmetic.record(self._tracing("item"), source, dtype, is_weak=True))

    def __getitem__(self, index: Any) -> "Traced":
        entries = index if isinstance(index, tuple) else (index,)
        is_advanced = _has_arrays(entries)
        result: Traced = composites("indexing").read(unrounded(self), entries) if is_advanced else self._view(entries)
        if result._value.shape or any(entry is ... for entry in entries) or not (entries or is_user_asking()):
            return result
        scalar = result._copy()  # which does not see later writes
        scalar._element, scalar._is_array = None if is_advanced else result._value, False
        self._trace.forbid_writes(scalar._value)
        return scalar

    def _copy(self) -> "Traced":
        result = self.astype(self._value.dtype)
        if twin := twin_of(self):
            pair(self._trace, result._value, twin)
        return result

    def _view(self, entries: tuple[Any, ...]) -> "Traced":
        def sized(entry: Any) -> Any:
            if isinstance(entry, Inside):
                return Inside(sized(entry.entry))
            is_slice = isinstance(entry, slice)
            return slice(sized(entry.start), sized(entry.stop), entry.step) if is_slice else self._trace.bound(entry)

        return self._record(Slice, tuple(map(sized, entries)))

    def __setitem__(self, index: Any, values: Any) -> None:
        self._about_to_be_written()
        if _has_arrays(entries := index if isinstance(index, tuple) else (index,)):
            composites("indexing").write(self, entries, _source(values, self._value.dtype))
            return
        target = self if index is ... else self._view(entries)
        extra = getattr(values, "ndim", 0) - target.ndim
        if extra > 0 and isinstance(values, Traced | np.ndarray) and {*map(unclamped, values.shape[:extra])} == {1}:
            values = values[(0,) * extra + (...,)]  # NumPy drops leading axes of size 1
        trace, out = self._tracing("x[...] = value"), target._value
        arithmetic.cast(
            trace, arithmetic.operand(trace, _source(listed(values), out.dtype), "reorder: src"), out.dtype, out
        )

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a traced value with no axes")
        size = self.shape[0]
        if isinstance(whole := unclamped(size), int):  # of x[:4], which Python can count only if x has that many
            Checker("len", self._trace.graph.requirements).equal(size, whole, "axis 0", f"size {whole}", size)
            return whole
        return cast(int, self._undecided(f"write x.shape[0] for len(x); {FOR_LOOPS}", str(whole)))

    def __iter__(self) -> Iterator["Traced"]:
        return map(self.__getitem__, range(len(self)))

    def _undecided(self, advice: str, subject: str = "") -> Any:
        problem = f"{subject or self} is known only at run time, so Python cannot branch on it or read it"
        raise InvalidArgument(f"compile: {problem}; {advice}")

    def __bool__(self) -> Any:
        """`np.arange(n)` asks this of a number too."""
        advice = "use np.where, tw.cond or tw.while_loop, and np.maximum and np.minimum for max and min"
        return self._undecided(advice + f"; {FOR_ARRAYS}" * self._value.is_weak)

    def __float__(self) -> Any:
        return self._undecided(f"use NumPy's functions for those of math, and .astype for int and float; {FOR_ARRAYS}")

    __int__ = __float__

    def __index__(self) -> Any:
        if not is_user_asking():
            raise TypeError(f"{self} is known only at run time")
        return self._undecided(f"{FOR_LOOPS}; {FOR_ARRAYS}")

    def __array__(self, *_: object, **__: object) -> Any:
        return self._undecided(
            "np.asarray and np.array need like=x, a list of traced values needs np.stack, "
            "np.float32(x) is x.astype(np.float32), and array[x] is tw.gather(array, x)"
        )

    def __repr__(self) -> str:
        return f"Traced({self.shape}, {self._value.dtype!r})"

    def _record(self, kind: Callable[..., Operation], *fields: Any) -> "Traced":
        """A view, which has the same view of the twin."""
        operation = kind(self, *fields)
        view = (trace := self._tracing(operation.name)).record(operation)
        if (twin := twin_of(self)) and (exact := trace.record(kind(twin.value, *fields))).shape == view.shape:
            pair(trace, view, twin._replace(value=exact))
        return Traced(trace, view)

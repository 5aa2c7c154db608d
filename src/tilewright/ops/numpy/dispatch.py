"""Where NumPy hands a call over, when one of its operands is traced. The keywords that all share are honoured here."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilewright.compiler.tracing import arithmetic
from tilewright.compiler.tracing.active import active
from tilewright.compiler.tracing.operators import is_complex_constant, size_from
from tilewright.compiler.tracing.trace import leaked
from tilewright.compiler.tracing.traced import Traced
from tilewright.compiler.tracing.unrounded import unrounded
from tilewright.core.dtypes import F64
from tilewright.core.errors import Unsupported
from tilewright.ops import numpy as composites
from tilewright.ops.numpy.complex import Complex, parts
from tilewright.ops.numpy.operands import array, cast, is_weak, loop_types, traced, type_of
from tilewright.ops.numpy.registry import COVERED
from tilewright.ops.numpy.special import special_function
from tilewright.primitives.base.checks import Checker

for _module in pkgutil.walk_packages(composites.__path__, f"{composites.__name__}."):  # they register their functions
    importlib.import_module(_module.name)

# Where other functions give a scalar, these give an array with no axes.
_MAKE_ARRAYS = {np.array, np.asarray, np.asanyarray, np.copy, np.zeros, np.ones, np.empty, np.full}
_MAKE_ARRAYS |= {np.zeros_like, np.ones_like, np.empty_like, np.full_like}


def call(original: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A composite need not name `out`, nor an argument that it honours only at NumPy's default."""
    composite = _composite(original, name)
    own, numpys = _parameters(composite), _parameters(original)
    kinds = [parameter.kind for parameter in own.values()]
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        count = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
        if len(args) > max(count, len(numpys)):
            raise Unsupported(f"compile: {name}: traced values take at most {count} arguments by position")
        args, kwargs = args[:count], dict(zip([*numpys][count:], args[count:])) | kwargs
    out = None if "out" in own else kwargs.pop("out", None)
    for keyword in [] if inspect.Parameter.VAR_KEYWORD in kinds else sorted(kwargs.keys() - own.keys()):
        given, default = kwargs.pop(keyword), numpys[keyword].default if keyword in numpys else None
        if given is not default and not (type(given) is type(default) and given == default):
            raise _unsupported(name, keyword)
    result = _from_twins(composite, args, kwargs)
    if isinstance(result, Traced) and not result._value.shape and not _shares([result], _traced_in(args)):
        result._is_array = original in _MAKE_ARRAYS
    if out is None:
        return result
    ask = Checker(name, _target(name, out)._trace.graph.requirements)
    ask.shape("out", out.shape, result.shape, f"shape {result.shape}")
    return _written(name, out, result)


def call_ufunc(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = f"numpy.{ufunc.__name__}" if hasattr(np, ufunc.__name__) else ufunc.__name__
    if any(map(is_complex_constant, inputs)):
        return getattr(ufunc, method)(*map(_beside_complex, inputs), **kwargs)
    if method == "outer":
        a, b = (array(x, name) for x in inputs)
        return _pointwise(ufunc, name, (a[(..., *[None] * b.ndim)], b), **kwargs)
    if method == "__call__" and ufunc.signature is None:
        return _pointwise(ufunc, name, inputs, **kwargs)
    if "out" in kwargs:
        [kwargs["out"]] = kwargs["out"]
    if method == "__call__":
        return call(ufunc, name, inputs, kwargs)
    if method == "reduce":  # which shares its composite with a function such as `np.sum`, but not its default
        kwargs.setdefault("axis", 0)
    return call((ufunc, method), f"{name}.{method}", inputs, kwargs)


def _beside_complex(x: Any) -> Any:
    """An operand of a ufunc that has a complex constant, as in `1j * phase`."""
    if is_complex_constant(x):
        return Complex(*map(traced, parts(x)))
    return unrounded(x) if type_of(x).is_float or is_weak(x) else cast(x, F64)


def _pointwise(
    ufunc: np.ufunc,
    name: str,
    inputs: tuple[Any, ...],
    out: tuple[Any, ...] = (),
    where: Any = True,
    dtype: Any = None,
    casting: str = "same_kind",
    **others: Any,
) -> Any:
    composite = _composite(ufunc, name)
    for keyword, given in others.items():
        if (keyword, given) not in (("order", "K"), ("subok", True)):
            raise _unsupported(name, keyword)
    inputs = tuple(map(unrounded, inputs))
    size = None if dtype is not None else size_from(arithmetic.ALGORITHMS.get(ufunc, ""), inputs)
    if dtype is not None or casting != "same_kind":
        inputs = tuple(map(cast, inputs, loop_types(ufunc, inputs, dtype, casting)))
    elif all(map(is_weak, inputs)):
        inputs = tuple(map(array, inputs))
    computed = composite(*inputs)
    if size is not None:
        computed._dim = size
    results = list(computed) if ufunc.nout > 1 else [computed]
    if where is not True:  # without `out`, NumPy leaves the other elements undefined
        kept = [result if old is None else old for result, old in zip(results, out or results)]
        results = [_chosen(name, where, *pair, casting) for pair in zip(results, kept)]
    for place, target in enumerate(out):
        if target is not None:
            results[place] = _written(name, target, results[place], casting)
    return tuple(results) if ufunc.nout > 1 else results[0]


def _from_twins(composite: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """From the unrounded operands, unless it turns out to write one of them or to give a view of one."""
    given = [*args, *kwargs.values()]
    exact = _unrounded(given)
    if twins := [twin for x, twin in zip(_traced_in(given), _traced_in(exact)) if twin is not x]:
        result = composite(*exact[: len(args)], **dict(zip(kwargs, exact[len(args) :])))
        if not _shares(_traced_in(result), twins) and not any(x._trace.may_be_written(x._value) for x in twins):
            return result
    return composite(*args, **kwargs)


def _unrounded(nest: Any) -> Any:
    return type(nest)(map(_unrounded, nest)) if type(nest) in (list, tuple) else unrounded(nest)


def _traced_in(nest: Any) -> list[Traced]:
    if type(nest) in (list, tuple):
        return [x for item in nest for x in _traced_in(item)]
    return [nest] if isinstance(nest, Traced) else []


def _shares(some: list[Traced], others: list[Traced]) -> bool:
    return any(x._trace.base(x._value) is y._trace.base(y._value) for x in some for y in others)


def _composite(original: Any, name: str) -> Callable[..., Any]:
    if not (composite := COVERED.get(original) or special_function(original)):
        raise Unsupported(f"compile: {name} does not take traced values")
    if active.get() is None:
        raise leaked(name)
    return composite


def _unsupported(name: str, keyword: str) -> Unsupported:
    return Unsupported(f"compile: {name}: {keyword} is not supported for traced values")


@functools.cache
def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(getattr(*function) if isinstance(function, tuple) else function).parameters
    except ValueError:  # before NumPy 2.4, its functions in C have none
        return {}


def _target(name: str, out: Any) -> Traced:
    if not isinstance(out, Traced):
        raise Unsupported(
            f"compile: {name}: out: a NumPy array cannot hold traced values; "
            "write `a = a + x` for `a += x`, or make `a` with np.zeros_like(x)"
        )
    return out


def _chosen(name: str, where: Any, result: Any, old: Any, casting: str) -> Any:
    return np.where(where, _fitted(name, result, _target(name, old), casting), old)


def _fitted(name: str, result: Any, out: Traced, casting: Any) -> Any:
    if casting == "same_kind":
        arithmetic.check_in_place(name, type_of(result), out._value)
    elif not np.can_cast(result.dtype, out.dtype, casting):
        raise Checker(name, []).error("out", f"a type that {result.dtype} casts to by the rule {casting!r}", out.dtype)
    return cast(result, type_of(out))


def _written(name: str, out: Any, result: Any, casting: str = "same_kind") -> Any:
    result = _fitted(name, result, _target(name, out), casting)
    out._about_to_be_written()
    arithmetic.cast(out._trace, result._value, type_of(out), out._value)
    return out

"""NumPy's operators and casts, as ops.

They give NumPy's types and values. The operators *narrow*: integers bring f32 where NumPy's bring f64, in a division,
beside a Python float, and in a product with floats.
"""

import contextlib
import math
import numbers
from typing import Any

import numpy as np

from tilewright.compiler.tracing.trace import Trace
from tilewright.core.desc import Desc
from tilewright.core.dtypes import BOOL, E8M0, F16, F32, F64, PUBLIC, S32, S64, DType, as_dtype
from tilewright.core.errors import InvalidArgument, invalid
from tilewright.core.memory import as_float, is_number
from tilewright.core.quantized import Quantized
from tilewright.core.sparse import Sparse, take_sparse
from tilewright.core.tree import map_leaves
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Value
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.base.pointwise import COMPARISONS, OF_INTEGERS
from tilewright.primitives.base.post import PostBinary
from tilewright.primitives.elementwise.eltwise import Binary, Eltwise
from tilewright.primitives.elementwise.guard import Guard
from tilewright.primitives.elementwise.reorder import Reorder
from tilewright.primitives.matmul.dispatch import matrix_product
from tilewright.primitives.reductions.reduce import ReduceOp

# NumPy is asked only what types they give, and where f32 would do.
BINARY: dict[str, np.ufunc] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
BINARY |= {"floor_div": np.floor_divide, "mod": np.remainder, "fmod": np.fmod, "pow": np.power}
BINARY |= {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
BINARY |= {"eq": np.equal, "ne": np.not_equal, "min": np.minimum, "max": np.maximum}
BINARY |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
BINARY |= {"shl": np.left_shift, "shr": np.right_shift}
ALGORITHMS = {ufunc: algorithm for algorithm, ufunc in BINARY.items()}
_UFUNCS = BINARY | {"neg": np.negative, "pos": np.positive, "abs": np.abs, "square": np.square, "matmul": np.matmul}
_ON_BOOLEANS = {"and": "min", "or": "max", "xor": "ne"}  # the forms in which masks are recognised
_AMBIGUOUS = {"u8": "uint8", "u4": "uint4", "f16": "float16"}  # to NumPy, their digits count bytes
_NEGATIVE_POWER = "0 or more, or a float, since the base is integers"
_KINDS = "bool", "unsigned", "signed", "float"  # an operator in place may cast only towards the end


def operand(trace: Trace, given: Any, where: str) -> Any:
    """A Value, a Quantized or a Python number. NumPy's scalars count as arrays, though its float64 is a float too."""
    if isinstance(given, np.generic):
        return trace.value(np.asarray(given), where)
    return given if is_number(given) or isinstance(given, Quantized) else trace.value(given, where)


def described(x: Any) -> Value:
    """With an operand's type."""
    if is_number(x):
        return Value((), BOOL if isinstance(x, bool) else S64 if isinstance(x, int) else F64, is_weak=True)
    value: Value = Value((), F32) if isinstance(x, Quantized) else x.values if isinstance(x, Sparse) else x
    return value


def named_type(dtype: Any, where: str) -> DType:
    """A `dtype` argument of NumPy's."""
    if type(dtype) is str and dtype in _AMBIGUOUS:
        raise invalid(where, f'"{_AMBIGUOUS[dtype]}", since NumPy reads the short name differently', dtype)
    if type(dtype) is str and dtype not in PUBLIC:
        with contextlib.suppress(TypeError):
            dtype = np.dtype(dtype)
    return as_dtype(dtype, where)


def promoted_type(*operands: Any) -> DType:
    """As `np.result_type`."""
    values = [*map(described, operands)]
    arrays = [value.dtype for value in values if not value.is_weak]
    highest = max((value.dtype for value in values), key=lambda dtype: (dtype.is_float, dtype is not BOOL))
    if any(dtype.is_float if highest.is_float else dtype is not BOOL for dtype in arrays):
        return _holding(arrays)
    return highest


def binary(trace: Trace, algorithm: str, a: Any, b: Any, out: Value | None = None, narrows: bool = True) -> Value:
    if described(a).dtype is described(b).dtype is BOOL:
        algorithm = _ON_BOOLEANS.get(algorithm, algorithm)
    common = _common_type(algorithm, a, b)
    dtype = BOOL if algorithm in COMPARISONS else _result_type(common, a, b) if narrows else common
    is_weak = described(a).is_weak and described(b).is_weak
    if out is not None:
        check_in_place(algorithm, dtype, out)
    a, b = (converted(trace, x, common, algorithm) for x in (a, b))
    operation = Binary(a, b, algorithm)
    if common is F64 and not is_weak:
        stored = dtype if out is None else out.dtype
        quicker = None if dtype is F64 else _in_f32(algorithm, a, b)
        operation = quicker or Binary(*_in_f64(trace, a, b, stored), algorithm)
    return record(trace, operation, dtype, out, is_weak)


def unary(trace: Trace, algorithm: str, x: Value) -> Value:
    """`algorithm` is "neg", "pos" or "abs"."""
    factor: Any = -1 if algorithm == "neg" else 1
    operation = Eltwise(x, "abs") if algorithm == "abs" else Binary(x, factor, "mul")
    return record(trace, operation, _common_type(algorithm, x), is_weak=x.is_weak)


def power(trace: Trace, x: Any, given: Any, narrows: bool = True) -> Value:
    is_scalar = isinstance(given, np.ndarray | np.generic) and not given.shape
    if isinstance(x, Value) and (is_scalar or isinstance(given, numbers.Real)):
        return _fixed_power(trace, x, given, narrows)
    exponent = operand(trace, given, "**: exponent")
    if not _common_type("pow", x, exponent).is_float and described(exponent).dtype.kind == "signed":
        fault = binary(trace, "lt", exponent, 0)
        message = f"**: exponent: expected {_NEGATIVE_POWER}, got a negative integer"
        exponent = trace.record(Guard(exponent, fault, message), is_weak=described(exponent).is_weak)
    return binary(trace, "pow", x, exponent, narrows=narrows)


def _fixed_power(trace: Trace, x: Value, given: Any, narrows: bool) -> Value:
    given = given if isinstance(given, int | np.generic | np.ndarray) else as_float(given, "**: exponent")
    exponent = operand(trace, given, "**: exponent")
    number = given if is_number(exponent) else given.item()
    if x.is_weak and is_number(exponent) and number < 0:  # as in Python
        exponent = as_float(number, "**: exponent")
    is_square = narrows and type(exponent) is int and exponent == 2
    common = _common_type("square", x) if is_square else _common_type("pow", x, exponent)
    dtype, is_weak = _result_type(common, x, exponent) if narrows else common, x.is_weak and is_number(exponent)
    if not common.is_float:
        if number < 0:
            raise invalid("**: exponent", _NEGATIVE_POWER, number)
        whole = Binary(x, x, "mul") if number == 2 else Binary(x, converted(trace, int(number), common, "pow"), "pow")
        return record(trace, whole, dtype, is_weak=is_weak)
    x, number = converted(trace, x, common, "pow"), _rounded(number, common, "**: exponent")
    if common is F64 and dtype is not F64 and x.dtype.bits > 8:
        x = cast(trace, x, F64)
    if not math.isfinite(number):
        return record(trace, Binary(x, trace.value(number, "**: exponent"), "pow"), dtype, is_weak=is_weak)
    operation = Eltwise(x, "square") if number == 2 and x.dtype.is_float else Eltwise(x, "pow", 1, number)
    if number == 0.5 and common in (F16, F32, F64):  # NumPy takes a root, which differs at -0 and -inf
        operation = Eltwise(x, "sqrt")
    return record(trace, operation, dtype, is_weak=is_weak)


def product(trace: Trace, src: Any, weights: Any) -> Value:
    def taken(given: Any, where: str) -> Any:
        given = take_sparse(given, where)
        return map_leaves(trace.value, given, where) if isinstance(given, Sparse) else operand(trace, given, where)

    a, b = taken(src, "matmul: src"), taken(weights, "matmul: weights")
    if isinstance(a, Quantized) or isinstance(b, Quantized):  # which NumPy lacks
        return trace.record(matrix_product(a, b))
    dtype = _common_type("matmul", a, b)
    if dtype is F64 and F64 not in (described(a).dtype, described(b).dtype):
        dtype = F32
    are_vectors = all(isinstance(x, Value) and len(x.shape) == 1 for x in (a, b))
    if are_vectors and dtype in (F32, F64):  # a GEMM would use one lane of its tile
        Checker("matmul", trace.graph.requirements).shape("weights", b.shape, a.shape, f"shape {a.shape}")
        return record(trace, ReduceOp(record(trace, Binary(a, b, "mul"), dtype), "sum"), dtype)
    return record(trace, matrix_product(a, b), dtype)


def cast(trace: Trace, x: Any, dtype: DType, out: Value | None = None) -> Value:
    """`x.astype(dtype)`, or `out[...] = x`."""
    where = "x[...] = value"
    if is_number(x):
        x = bool(x) if dtype is BOOL else _rounded(x, dtype, where) if dtype.is_float else fitted(x, dtype, where)
    elif isinstance(x, Value) and x.is_weak and x.dtype is F64 and dtype not in (F32, F64):
        x = trace.record(Reorder(x), F64)  # or else it would pass through f32
    return record(trace, Reorder(x, None if out is None else Desc(out.shape, dtype, "any")), dtype, out)


def check_in_place(name: str, dtype: DType, out: Value) -> None:
    if _KINDS.index(dtype.kind) > _KINDS.index(out.dtype.kind):
        raise InvalidArgument(
            f"{name} in place: expected a result of the same kind as the array's {out.dtype}, got {dtype}; "
            "write x[...] = result to cast it"
        )


def record(trace: Trace, operation: Operation, dtype: DType, out: Value | None = None, is_weak: bool = False) -> Value:
    dtype = dtype if out is None else out.dtype
    if dtype is E8M0 or dtype.kind in ("signed", "unsigned"):  # any other type is converted to in one way only
        operation.casts_as_numpy = True
    return trace.record(operation, dtype, out, is_weak)


def _common_type(algorithm: str, *operands: Any) -> DType:
    """The one that NumPy computes in."""
    values = [*map(described, operands)]
    arrays = [value.dtype for value in values if not value.is_weak]
    if algorithm in OF_INTEGERS and any(value.dtype.is_float for value in values):
        raise invalid("&, |, ^, ~, << and >>: operands", "integers or booleans", [value.dtype for value in values])
    if algorithm == "div" or any(value.dtype.is_float for value in values):
        return _holding(arrays) if any(dtype.is_float for dtype in arrays) else F64
    if not arrays:
        return BOOL if algorithm in ("min", "max") and all(value.dtype is BOOL for value in values) else S64
    types = (int if value.is_weak and value.dtype is S64 else value.dtype.numpy for value in values)
    try:
        return public(_UFUNCS[algorithm].resolve_dtypes((*types, None))[0])
    except TypeError:
        raise invalid(f"{algorithm}: operands", "numbers (booleans have ~, &, | and ^)", arrays) from None


def _holding(types: list[DType]) -> DType:
    try:
        return public(np.result_type(*(dtype.numpy for dtype in types)))
    except TypeError:  # no type of ml_dtypes holds both
        return F64 if {S32, S64, F64}.intersection(types) else F32


def public(dtype: np.dtype[Any]) -> DType:
    """s32 stands in for the 16-bit integers."""
    return next((own for own in PUBLIC if own.long_name == dtype.name), S32)


def _result_type(common: DType, *operands: Any) -> DType:
    arrays = [value.dtype for value in map(described, operands) if not value.is_weak]
    return F32 if common is F64 and arrays and not any(dtype.is_float for dtype in arrays) else common


def converted(trace: Trace, x: Any, common: DType, algorithm: str) -> Any:
    """As the common type holds it, where a kernel would see more."""
    where = f"{algorithm}: operand"
    if not is_number(x):
        is_rounded = described(x).dtype is not common and common.bits < (32 if described(x).is_weak else 16)
        return cast(trace, x, common) if common.is_float and is_rounded else x
    if common.is_float:
        is_held = isinstance(x, float) or abs(x) <= 1 << 24
        return x if is_held and common.bits >= 32 else _rounded(x, common, where)
    if algorithm in COMPARISONS:
        return x if S64.limits[0] <= x <= S64.limits[1] else math.inf if x > 0 else -math.inf
    return x if common is BOOL else fitted(x, common, where)


def _rounded(number: Any, dtype: DType, where: str) -> float:
    with np.errstate(all="ignore"):
        return float(np.array(as_float(number, where)).astype(dtype.numpy))


def fitted(number: Any, dtype: DType, where: str) -> int:
    low, high = dtype.limits
    if not low - 1 < number < high + 1:
        raise invalid(where, f"a number that {dtype} holds, from {low} to {high}", number)
    return int(number)


def _in_f32(algorithm: str, a: Any, b: Any) -> Binary | None:
    """For integers of at most 8 bits: a quicker way to the f64 result, rounded, if there is one."""
    if any(isinstance(x, Value) and x.dtype.bits > 8 for x in (a, b)):
        return None
    if not is_number(a) and not is_number(b):
        return Binary(a, b, algorithm)
    x, number = (b, a) if is_number(a) else (a, b)
    every = np.arange(x.dtype.limits[0], x.dtype.limits[1] + 1, dtype=np.float32)

    def beside(values: Any, constant: Any) -> tuple[Any, Any]:
        return (constant, values) if is_number(a) else (values, constant)

    with np.errstate(all="ignore"):
        wanted = _UFUNCS[algorithm](*beside(every, np.float64(number))).astype(np.float32)
        if np.array_equal(_UFUNCS[algorithm](*beside(every, np.float32(number))), wanted, equal_nan=True):
            return Binary(a, b, algorithm)
        if algorithm not in ("add", "sub", "mul"):
            return None
        # The number's leading bits meet a byte without any rounding, and the rest of it is added to that.
        leading = float((np.float32(number).view(np.int32) & -1 << 12).view(np.float32))
        rest = leading - number if algorithm == "sub" and is_number(b) else number - leading
        head = _UFUNCS[algorithm](*beside(every, leading))
        if not np.array_equal(head + (every * rest if algorithm == "mul" else rest), wanted):
            return None
    operation = Binary(*beside(x, leading), algorithm)
    operation.post = (PostBinary(Quantized(x, rest) if algorithm == "mul" else rest, "add"),)
    return operation


def _in_f64(trace: Trace, a: Any, b: Any, dtype: DType) -> tuple[Any, Any]:
    """An operation computes in f64 if one of its arrays has that type."""
    if F64 in (dtype, *(value.dtype for value in map(described, (a, b)) if not value.is_weak)):
        return a, b

    def widened(x: Any) -> Any:
        return np.array(float(x)) if is_number(x) else cast(trace, x, F64)

    return (widened(a), b) if described(a).is_weak else (a, widened(b))

"""oneDNN's BLAS-like functions, with its arguments. They are deprecated there, and `tw.matmul` replaces them here.

Matrices are row-major, and lie in contiguous arrays of any shape, which stand for oneDNN's pointers.
"""

from typing import Any

import numpy as np

from tilewright.api.norms import reduce
from tilewright.api.operations import matmul, reorder
from tilewright.api.post import binary
from tilewright.api.submit import run_traced
from tilewright.compiler.tracing.trace import Trace
from tilewright.core import verbose
from tilewright.core.arrays import Array, as_numpy, strided
from tilewright.core.desc import Desc
from tilewright.core.dims import is_integer
from tilewright.core.dtypes import F32, S8, S32, S64, U8, DType
from tilewright.core.memory import announce_writes
from tilewright.core.quantized import Quantized
from tilewright.primitives.base.checks import Checker

__all__ = ["gemm_s8s8s32", "gemm_u8s8s32", "sgemm"]


@verbose.called_as("gemm_api")
def sgemm(
    transa: str, transb: str, M: int, N: int, K: int,
    alpha: float, A: Any, lda: int, B: Any, ldb: int, beta: float, C: Any, ldc: int,
) -> None:  # fmt: skip
    """Computes `C = alpha * op(A) @ op(B) + beta * C` in f32, and writes it to `C`.

    Args:
        transa, transb: "N" for `op(X) = X`, or "T" for its transpose.
        M, N, K: op(A) is (M, K), op(B) is (K, N), and C is (M, N).
        alpha, beta: numbers. A factor of 0 keeps its term from being read.
        A, B, C: contiguous f32 arrays of any shape, which hold the matrices row by row.
        lda, ldb, ldc: the number of elements from one stored row to the next.
    """
    ask = Checker("sgemm", [])
    a, b, c = _matrices(ask, (M, N, K), (A, F32, transa, lda), (B, F32, transb, ldb), (C, F32, "N", ldc))
    alpha, beta = ask.number("alpha", alpha), ask.number("beta", beta)
    if not alpha:
        a, b = a[:, :0], b[:0]
    post = [binary(alpha, "mul")] * (alpha != 1) + [binary(Quantized(c, beta), "add")] * (beta != 0)
    matmul(a, b, post=post, out=c)


def gemm_u8s8s32(
    transa: str, transb: str, offsetc: str, M: int, N: int, K: int,
    alpha: float, A: Any, lda: int, ao: int, B: Any, ldb: int, bo: int, beta: float, C: Any, ldc: int, co: Any,
) -> None:  # fmt: skip
    """Computes `C = alpha * (op(A) - ao) @ (op(B) - bo) + beta * C + co`, and writes it to `C`, rounded and saturated.

    Args:
        transa, transb, M, N, K, alpha, beta, lda, ldb, ldc: as in `sgemm`.
        A, B, C: contiguous arrays of u8, s8 and s32.
        ao, bo: the zero points of `A` and `B`, each within its type's range.
        offsetc, co: `co` is an s32 array with one value for "F", one for each row for "C", and for each column for "R".
    """
    ask = Checker("gemm_u8s8s32", [])
    a, b, c = _matrices(ask, (M, N, K), (A, U8, transa, lda), (B, S8, transb, ldb), (C, S32, "N", ldc))
    _integer_gemm(ask, offsetc, alpha, a, ao, b, bo, beta, c, co)


def gemm_s8s8s32(
    transa: str, transb: str, offsetc: str, M: int, N: int, K: int,
    alpha: float, A: Any, lda: int, ao: int, B: Any, ldb: int, bo: int, beta: float, C: Any, ldc: int, co: Any,
) -> None:  # fmt: skip
    """Computes what `gemm_u8s8s32` does, for an `A` of s8, and writes it to `C`.

    Args:
        transa, transb, offsetc, M, N, K, alpha, A, lda, ao, B, ldb, bo, beta, C, ldc, co: as in `gemm_u8s8s32`.
    """
    ask = Checker("gemm_s8s8s32", [])
    a, b, c = _matrices(ask, (M, N, K), (A, S8, transa, lda), (B, S8, transb, ldb), (C, S32, "N", ldc))
    _integer_gemm(ask, offsetc, alpha, a, ao, b, bo, beta, c, co)


@verbose.called_as("gemm_api")
def _integer_gemm(
    ask: Checker, offsetc: str, alpha: float, a: Array, ao: int, b: Array, bo: int, beta: float, c: Array, co: Any
) -> None:
    for name, zero, matrix in ("ao", ao, a), ("bo", bo, b):
        limits = np.iinfo(matrix.dtype)
        if not is_integer(zero) or not limits.min <= zero <= limits.max:
            raise ask.error(name, f"an integer from {limits.min} to {limits.max}", zero)
    shape = {"F": (1, 1), "C": (len(c), 1), "R": (1, c.shape[1])}[_letter(ask, "offsetc", offsetc, "FCR")]
    offsets = _view(ask, "co", co, Desc(shape, S32))
    numbers = {"alpha": ask.number("alpha", alpha), "beta": ask.number("beta", beta), "ao": ao, "bo": bo}
    scalars = {name: np.array(float(value)) for name, value in numbers.items() if value or name == "alpha"}
    run_traced(_integer_product, ask.operation, a=a, b=b, c=c, co=offsets, **scalars)


def _integer_product(
    _: Trace, a: Any, b: Any, c: Any, co: Any, alpha: Any, beta: Any = None, ao: Any = None, bo: Any = None
) -> Any:
    """What follows the products is in f64, which holds every s32. A `Quantized` would round them to f32."""
    total = matmul(a, b, dtype=S64).astype("float64")
    if ao is not None:
        total = total - ao * reduce(b, "sum", 0, keepdims=True, dtype=S64)
    if bo is not None:
        sums = reduce(a, "sum", 1, keepdims=True, dtype=S64)
        total = total - bo * (sums if ao is None else sums - ao * a.shape[1])
    return reorder(alpha * total + co if beta is None else alpha * total + beta * c + co, out=c)


def _matrices(ask: Checker, sizes: tuple[int, int, int], *given: tuple[Any, DType, str, int]) -> list[Array]:
    """op(A), op(B) and C, each from its data, its type, its letter and its leading dimension."""
    m, n, k = (ask.integer(name, size, 0) for name, size in zip("MNK", sizes))
    views = []
    for name, shape, (data, dtype, letter, step) in zip("ABC", ((m, k), (k, n), (m, n)), given):
        order = -1 if _letter(ask, f"trans{name.lower()}", letter, "NT") == "T" else 1
        strides = ask.integer(f"ld{name.lower()}", step, shape[::order][1]), 1
        views.append(_view(ask, name, data, Desc(shape, dtype, strides=strides[::order])))
    if not views[-1].flags.writeable:
        raise ask.error("C", "an array that can be written", "a read-only one")
    announce_writes([(f"{ask.operation}: C", given[-1][0])])
    return views


def _letter(ask: Checker, name: str, letter: str, choices: str) -> str:
    return ask.choice(name, letter.upper() if isinstance(letter, str) else letter, [*choices])


def _view(ask: Checker, name: str, data: Any, desc: Desc) -> Array:
    array = as_numpy(data, f"{ask.operation}: {name}")
    if array.dtype != desc.dtype.numpy:
        raise ask.error(name, f"type {desc.dtype}", str(array.dtype))
    if not array.flags.forc:
        raise ask.error(name, "a contiguous array, which the leading dimension steps through", array.strides)
    if array.nbytes < desc.nbytes:
        raise ask.error(name, f"at least {desc.span} elements", array.size)
    return strided(array.ravel("K"), desc)

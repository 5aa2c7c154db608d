"""brgemm, the batch-reduce GEMM of `tw.ukernel`."""

from dataclasses import replace
from typing import Any

import tilewright as tw
from tilewright.bench import values
from tilewright.bench.attributes import Mask
from tilewright.bench.check import EPSILON, Tolerance
from tilewright.bench.data import Tensor, expand_tag
from tilewright.bench.drivers import common
from tilewright.bench.problem import Case, Driver, Option, Problem, SkipProblem
from tilewright.bench.shapes import dims
from tilewright.bench.values import Shape

# benchdnn's masks are of a matrix, and the operands here have the batch before it.
_BLOCK_MASKS: dict[Mask, int] = {1: 2, 2: 4, 3: 6, "per_dim_0": 2, "per_tensor": 6, "per_dim_01": 6, "per_ocic": 6}
_BLOCK_MASKS |= {"per_oc": 4, "per_dim_1": 4}


def _parse(text: str) -> Shape:
    src, weights = dims(text, 2)
    if len(src) != 2 or src[1] != weights[0]:
        raise ValueError("expected MxK:KxN, as in 8x16:16x4")
    return *src, weights[1]


def _leading(text: str) -> int:
    return values.natural(text) if text else 0


def _hint(text: str) -> int:
    return values.boolean(text) if text.isalpha() else values.integer(text)


def _hints(text: str) -> dict[str, int]:
    return dict(values.fields(entry, (str, ...), (_hint, ...)) for entry in values.words(text.replace("+", ",")))


def _tensors(problem: Problem) -> list[Tensor]:
    """As in benchdnn, the blocks of `a` lie side by side, and those of `b` one after another."""
    (m, k, n), batch, (a_type, b_type, _) = problem.shape, problem["bs"], problem["dt"]
    lda, ldb, ldd = (known or late for known, late in zip(problem["ld"], problem["runtime-ld"]))
    if 0 < lda < k or 0 < ldb < n or 0 < ldd < n:
        raise SkipProblem("a leading dimension is shorter than its rows")
    if any(problem["strides"][::2]):
        raise SkipProblem("only the weights take --strides; src and dst take --ld")
    a_strides = (k, lda or batch * k, 1) if not 0 < lda < batch * k else (m * lda, lda, 1)
    b_strides, b_tag = problem["strides"][1] or (ldb and (ldb, 1)), expand_tag(problem["wtag"], 2)
    if b_strides:
        b_strides, b_tag = (max(k * b_strides[0], n * b_strides[-1]), *b_strides), "any"
    elif b_tag in ("ab", "any"):
        b_tag = tw.ukernel.packed_desc(tw.Desc((batch, k, n), b_type), a_type).layout or "abx"
    else:
        b_tag = "a" + b_tag.translate(str.maketrans("abAB", "bcBC"))
    layouts = {"stag": "any", "wtag": b_tag, "dtag": "any", "strides": (a_strides, b_strides or None, (ldd or n, 1))}
    shapes = (batch, m, k), (batch, k, n), (m, n)
    return common.product_tensors(replace(problem, options={**problem.options, **layouts}), shapes, batch * k)


def _case(problem: Problem) -> Case:
    (m, k, n), alpha, beta = problem.shape, problem["alpha"], problem["beta"]
    src, weights, dst = _tensors(problem)
    inputs = {"src": src, "wei": weights}
    if problem["bia-dt"]:
        inputs["bias"] = Tensor((n,), problem["bia-dt"])
    if beta:
        inputs["acc"] = Tensor((m, n), "s32" if {src.dtype, weights.dtype} <= {"s8", "u8"} else "f32")
    if problem["brgemm-attr"].get("generate_skip_accumulation"):
        alpha = 0

    def call(a: Any, b: Any, *others: Any, **keywords: Any) -> Any:
        given = dict(zip([*inputs][2:], others))
        c = _earlier_sum(given["acc"], beta, a, b) if beta else None
        return tw.ukernel.brgemm(a, b, c, alpha=alpha, bias=given.get("bias"), **keywords)

    rounds = alpha not in (0, 0.5, 1, 2, -1) or beta not in (0, 0.5, 1, 2, -1)
    tolerance = Tolerance(of_largest=4 * EPSILON * rounds, zeros=0.9 if alpha else 1)
    masks = {"src": _BLOCK_MASKS, "wei": _BLOCK_MASKS}
    return Case(call, inputs, dst, tolerance, 2 * problem["bs"] * m * k * n, masks)


def _earlier_sum(acc: Any, beta: float, a: Any, b: Any) -> Any:
    """oneDNN scales it along with the products."""
    scale = beta
    for operand, k_axis in (a, 2), (b, 1):
        if isinstance(operand, tw.Quantized):
            shape: Shape = getattr(operand.scale, "shape", ())
            if shape and shape[k_axis] != 1:
                raise SkipProblem("an earlier sum has no scale where the scales change along K")
            scale = scale * (operand.scale[0].astype("float32") if shape else operand.scale)
    return acc if isinstance(scale, float) and scale == 1 else tw.Quantized(acc, scale)


_LEADING = Option(values.several(_leading, 3, shared=False), "::")
_OPTIONS = common.PRODUCT_TYPES | {
    "wtag": common.PLAIN_TAG,
    "strides": common.strides_option(3),
    "ld": _LEADING,
    "runtime-ld": _LEADING,  # strides always reach a kernel at run time
    "bs": Option(values.positive, "1"),
    "alpha": Option(values.real, "1"),
    "beta": Option(values.real, "0"),
    "batch-kind": Option(values.choice("addr offs"), "addr"),  # both are strides here
    "brgemm-attr": Option(_hints),
}
BRGEMM = Driver("brgemm", _OPTIONS, _parse, _case)

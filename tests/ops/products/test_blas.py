"""`tw.blas` and `tw.ukernel`, against NumPy in wider types."""

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, integers, no_new_code, numpy_type, refused
from tilewright.bench.runner import Status, run
from tilewright.bench.script import Script

pytestmark = pytest.mark.cpu


def stored(matrix, letter, gap):
    """Flat, with `gap` unused elements after each row but the last, and the leading dimension."""
    rows = matrix.T if letter in "Tt" else matrix
    flat = np.pad(rows, ((0, 0), (0, gap)), constant_values=99).ravel()
    return flat[: flat.size - gap * bool(flat.size)].copy(), rows.shape[1] + gap


@pytest.mark.parametrize("letters, alpha, beta", [("NN", 1, 0), ("tN", 2, 1), ("nT", -0.5, 3), ("TT", 1, -2)])
def test_sgemm(letters, alpha, beta, isa):
    a, b, c = integers(7, 19), integers(19, 18), integers(7, 18)
    flat, ldc = stored(c, "N", 3)
    tw.blas.sgemm(*letters, 7, 18, 19, alpha, *stored(a, letters[0], 2), *stored(b, letters[1], 0), beta, flat, ldc)
    assert_same(flat, stored(alpha * a @ b + beta * c, "N", 3)[0])


def test_a_factor_of_zero_keeps_its_term_from_being_read():
    a, nans = integers(3, 3), np.full((3, 3), np.nan, np.float32)
    tw.blas.sgemm("N", "N", 3, 3, 3, 1, a, 3, a, 3, 0, c := nans.copy(), 3)
    assert_same(c, a @ a)
    tw.blas.sgemm("N", "N", 3, 3, 3, 0, nans, 3, nans, 3, 2, c, 3)
    tw.blas.sgemm("N", "N", 3, 3, 0, 1, nans[:0], 1, nans[:0], 3, 2, c, 3)
    assert_same(c, 4 * a @ a)


@pytest.mark.parametrize(
    "dtype, letters, alpha, beta, ao, bo",
    [
        ("u8", "NNF", 1, 0, 0, 0),
        ("u8", "TNc", 1, 1, 3, -7),
        ("s8", "NTR", 0.75, -1.5, -128, 0),
        ("s8", "NNF", 1e3, 0, 0, 9),
    ],
)
def test_integer_gemm_is_exact_and_saturates(dtype, letters, alpha, beta, ao, bo, isa):
    rng, (m, n, k) = np.random.default_rng(0), (5, 17, 2001)  # the sums pass 2**24
    a, b = rng.integers(100, 128, (m, k)).astype(numpy_type(dtype)), rng.integers(100, 128, (k, n)).astype(np.int8)
    c = rng.integers(-(2**28), 2**28, (m, n), np.int32)
    co = rng.integers(-99, 99, {"F": (1, 1), "c": (m, 1), "R": (1, n)}[letters[2]], np.int32)
    exact = alpha * ((a.astype(float) - ao) @ (b.astype(float) - bo)) + beta * c.astype(float) + co
    operands = *stored(a, letters[0], 1), ao, *stored(b, letters[1], 2), bo
    getattr(tw.blas, f"gemm_{dtype}s8s32")(*letters, m, n, k, alpha, *operands, beta, c, n, co)
    assert_same(c, np.clip(exact.round(), -(2**31), 2**31 - 1).astype(np.int32))


def test_new_factors_compile_nothing():
    a, c = integers(4, 4), np.zeros((4, 4), np.float32)
    tw.blas.sgemm("N", "N", 4, 4, 4, 2, a, 4, a, 4, 2, c, 4)
    with no_new_code():
        tw.blas.sgemm("N", "N", 4, 4, 4, 3, a, 4, a, 4, 0.5, c, 4)
    assert_same(c, 4 * a @ a)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"transa": "C"}, "transa: expected one of N, T"),
        ({"M": -1}, "M: expected an integer from 0"),
        ({"lda": 3}, "lda: expected an integer from 4"),
        ({"ldb": 5}, "B: expected at least 19 elements, got 16"),
        ({"A": np.zeros(16)}, "A: expected type f32"),
        ({"A": np.zeros(32, np.float32)[::2]}, "A: expected a contiguous array"),
        ({"C": np.frombuffer(bytes(64), np.float32)}, "C: expected an array that can be written"),
        ({"beta": "1"}, "beta: expected a number"),
    ],
)
def test_sgemm_refuses(changes, message):
    a, c = integers(4, 4), np.ones((4, 4), np.float32)
    sizes = {"M": 4, "N": 4, "K": 4, "lda": 4, "ldb": 4, "ldc": 4}
    with refused(f"sgemm: {message}"):
        tw.blas.sgemm(**{"transa": "N", "transb": "N", "alpha": 1, "beta": 0, "A": a, "B": a, "C": c} | sizes | changes)
    assert (c == 1).all()


def test_integer_gemm_refuses():
    a, c = np.ones(16, np.int8), np.ones(16, np.int32)
    with refused("gemm_s8s8s32: ao: expected an integer from -128 to 127"):
        tw.blas.gemm_s8s8s32("N", "N", "F", 4, 4, 4, 1, a, 4, 128, a, 4, 0, 0, c, 4, c)
    with refused("gemm_s8s8s32: co: expected at least 4 elements"):
        tw.blas.gemm_s8s8s32("N", "N", "R", 4, 4, 4, 1, a, 4, 0, a, 4, 0, 0, c, 4, c[:3])


@pytest.mark.parametrize("types", ["f32 f32 f32", "bf16 bf16 f32", "u8 s8 s32"])
def test_brgemm_reads_packed_blocks_in_place_and_accumulates(types, isa):
    a, b, c = (
        x.astype(numpy_type(t))
        for x, t in zip((abs(integers(3, 7, 8)), integers(3, 8, 16), integers(7, 16)), types.split())
    )
    c += 2**30 * (c.dtype == np.int32)  # beyond what f32 holds
    packed, expected = tw.ukernel.pack(b, a.dtype), c + np.einsum("imk,ikn->mn", a.astype(float), b.astype(float))
    assert_same(packed, b)
    kernel = tw.compile(lambda a, b, c: tw.ukernel.brgemm(a, b, c, out=c), a, tw.ukernel.packed_desc(b, a.dtype), c)
    if types.startswith("f32") or isa == "avx512_bf16":  # without a dot instruction for its type, `a` is widened first
        assert [info.name for info in kernel.kernels] == ["contract"]
    assert kernel(a, packed, c) is c
    assert_same(c, expected.astype(c.dtype))


def test_brgemm_takes_pairs_scales_and_post_ops():
    a, b, c, bias = integers(4, 5, 6).astype(np.int8), integers(2, 6, 9).astype(np.int8), integers(5, 9), integers(9)
    pairs, scale = np.array([[3, 0], [0, 1], [3, 1]]), 2.0 ** integers(1, 1, 9)
    weights = tw.ukernel.pack(tw.Quantized(b, scale), "s8")
    assert tw.ukernel.packed_desc(tw.Quantized(b, scale), "s8") == tw.ukernel.packed_desc(b, "s8")
    got = tw.ukernel.brgemm(tw.Quantized(a, 0.5, 1), weights, c, alpha=2, bias=bias, pairs=pairs, post=["relu"])
    assert_same(got, np.maximum(sum((a[i] - 1) @ (b[j] * scale[0]) for i, j in pairs) + c + bias, 0))


def test_brgemm_refuses():
    a = integers(2, 3, 3)
    with refused("brgemm: a: expected a shape (batch, M, K), got (3, 3)"):
        tw.ukernel.brgemm(a[0], a)
    with refused("brgemm: b: expected 2 blocks"):
        tw.ukernel.brgemm(a, a[:1])
    with refused("brgemm: b: expected 3 rows"):
        tw.ukernel.brgemm(a, a[:, :2])
    with refused("gather: indices"):
        tw.ukernel.brgemm(a, a, pairs=np.array([[0, 2]]))
    with refused("brgemm: pairs: expected an array, got Desc"):
        tw.ukernel.brgemm(a, a, pairs=tw.Desc((1, 2), "s32"))
    with refused("inner_product: src: expected an array, got Desc"):
        tw.ukernel.brgemm(tw.Desc(a.shape, "f32"), a)
    with refused("inner_product: post: expected"):
        tw.ukernel.brgemm(a, a, alpha=2, post=a)
    with refused("pack: fpmath: expected"):
        tw.ukernel.pack(a, fpmath=["bf16"])


@pytest.mark.parametrize(
    "line",
    [
        "--bs=3 --alpha=0.3 --beta=2 --bia_dt=f32 --ld=40:32:24 --attr-post-ops=sum:2+relu 5x7:7x19",
        "--dt=bf16:bf16:f32 --bs=2 --wtag=ba --ld=8:: --batch-kind=offs --brgemm-attr=use_uker:1 5x7:7x3",
        "--dt=u8:s8:u8 --beta=1 --attr-scales=src:common:0.5+wei:per_oc --attr-zero-points=src:common:3 5x9:9x7",
        "--beta=1 --brgemm-attr=generate_skip_accumulation:1 --strides=:1x9: 5x7:7x3",
    ],
)
def test_the_driver(line):
    [(_, problem)] = Script(["--brgemm", *line.split()])
    assert (result := run(problem)).status is Status.PASSED, result

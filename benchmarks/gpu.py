"""Race the GPU engine against torch on cuBLAS, cuDNN and FlashAttention. `--write` puts the figures in its page."""

import argparse
import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewright as tw
from benchmarks.harness import report
from tilewright.bench.resnet import LAYERS

PAGE = Path(__file__).parent.parent / "docs" / "guide" / "gpu.md"
BURST, ROUNDS = 0.01, 5  # seconds that one side runs before the other has its turn
TRANSFORMER = (8192, 4096, 4096), (8192, 4096, 14336), (8192, 14336, 4096), (16384, 768, 3072), (16384, 3072, 768)


class Problem(NamedTuple):
    group: str
    name: str
    ours: Callable[[], torch.Tensor]
    theirs: Callable[[], torch.Tensor]
    work: float  # operations, or bytes
    unit: str = "TFLOP/s"
    expected: Callable[[], torch.Tensor] | None = None  # if the peer computes something else


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def images(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return normal(*shape, dtype=dtype).contiguous(memory_format=torch.channels_last)


def compiled(function: Callable, *arrays: torch.Tensor) -> Callable[[], torch.Tensor]:
    return partial(tw.compile(function, *arrays), *arrays)


def matmul() -> Iterator[Problem]:
    for m, k, n in ((4096,) * 3, (8192,) * 3, *TRANSFORMER):
        x, w, bias, name = normal(m, k), normal(n, k) / k**0.5, normal(n), f"{m}x{k}x{n}"
        yield Problem(
            "bf16 matmul, against cuBLAS",
            name,
            compiled(tw.matmul, x, w.T),
            partial(torch.matmul, x, w.T),
            2 * m * k * n,
        )
        ours = compiled(partial(tw.matmul, post=["gelu_erf"]), x, w.T, bias)
        theirs = partial(lambda *operands: functional.gelu(functional.linear(*operands)), x, w, bias)
        yield Problem("With bias and GELU, against torch", name, ours, theirs, 2 * m * k * n)


def conv() -> Iterator[Problem]:
    torch.backends.cudnn.benchmark = True
    for layer in LAYERS:
        x, bias = images(128, layer.in_channels, layer.size, layer.size), normal(layer.out_channels)
        w = images(layer.out_channels, layer.in_channels, layer.kernel, layer.kernel)
        window = {"stride": layer.stride, "padding": layer.padding}
        ours = compiled(partial(tw.conv, weights=w, bias=bias, post=["relu"], **window), x)
        theirs = partial(
            lambda *operands, **window: functional.conv2d(*operands, **window).relu_(), x, w, bias, **window
        )
        work = 2 * 128 * w.numel() * (layer.out_size) ** 2
        yield Problem("ResNet-50's layers, bf16, batch 128, against torch on cuDNN", layer.name, ours, theirs, work)


def attention() -> Iterator[Problem]:
    q, k, v, diff = (normal(4, heads, 4096, 128) for heads in (32, 8, 8, 32))
    name, work, causal = "4x32/8x4096x128", 2 * 4 * 32 * 4096**2 * 128, partial(tw.attention, causal=True)
    y, stats = causal(q, k, v, return_stats=True)
    forward = compiled(causal, q, k, v)
    backward = compiled(
        lambda d, q, k, v, y, s: tw.backward.attention(d, q, k, v, causal=True, dst=y, stats=s), diff, q, k, v, y, stats
    )
    for peer, backend in ("FlashAttention", SDPBackend.FLASH_ATTENTION), ("cuDNN", SDPBackend.CUDNN_ATTENTION):
        with sdpa_kernel(backend):
            theirs = partial(functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
            yield Problem(f"Causal GQA, against {peer}", name, forward, partial(theirs, q, k, v), work)
            leaves = [x.clone().requires_grad_() for x in (q, k, v)]
            gradients = partial(torch.autograd.grad, theirs(*leaves), leaves, diff, retain_graph=True)
            yield Problem(f"Its gradients, against {peer}", name, backward, gradients, 2.5 * work)


def compressed() -> Iterator[Problem]:
    for k, n in (8192, 28672), (28672, 8192):
        packed = tw.quantize(normal(k, n), "u4", group=(128, 1), symmetric=False, scale_dtype="bf16")
        w = tw.dequantize(packed, "bf16").T.contiguous()
        for m in (1, 4, 16):
            x, group = normal(m, k), "u4 weights in groups of 128, against bf16 cuBLAS"
            ours = compiled(partial(tw.matmul, weights=packed), x)
            yield Problem(group, f"{m}x{k}x{n}", ours, partial(functional.linear, x, w), k * n / 2, "TB/s")


def memory() -> Iterator[Problem]:
    """The CPU's class, with larger batches. The peer copies half as many bytes as are read and written."""
    f32 = partial(normal, dtype=torch.float32)
    x, nchw, cube = images(256, 64, 56, 56, dtype=torch.float32), f32(256, 64, 56, 56), f32(1024, 256, 256)
    last = partial(torch.Tensor.contiguous, memory_format=torch.channels_last)
    cases = {
        "softmax": (tw.softmax, partial(torch.softmax, dim=-1), f32(147456, 384)),
        "gelu": (tw.gelu, functional.gelu, f32(16384, 3072)),
        "batch_norm": (tw.batch_norm, lambda x: functional.batch_norm(x, None, None, training=True), x),
        "group_norm": (lambda x: tw.group_norm(x, 32), lambda x: functional.group_norm(x, 32), nchw),
        "add": (lambda a, b: a + b, torch.add, x, x + 1),
        "resample": (
            lambda x: tw.resample(x, 112, "linear"),
            partial(functional.interpolate, size=112, mode="bilinear"),
            x,
        ),
        "nchw to nhwc": (lambda x: tw.reorder(x, tw.Desc(x.shape, "f32", "nhwc")), last, nchw),
    }
    for shape in (65536, 768), (16384, 4096):
        for name in "layer_norm", "rms_norm":
            cases[f"{name} {shape[0]}x{shape[1]}"] = (
                getattr(tw, name),
                partial(getattr(functional, name), normalized_shape=shape[1:], eps=1e-5),
                f32(*shape),
            )
    for name, algorithm, theirs in (
        ("max", "max", functional.max_pool2d),
        ("avg", "avg_include_padding", functional.avg_pool2d),
    ):
        window = {"stride": 2, "padding": 1}
        cases[f"pool {name}"] = (
            partial(tw.pool, algorithm=algorithm, kernel=3, **window),
            partial(theirs, kernel_size=3, **window),
            x,
        )
    for axis in range(3):
        cases[f"reduce axis {axis}"] = (
            partial(tw.reduce, algorithm="sum", axis=axis),
            partial(torch.sum, dim=axis),
            cube,
        )
    for name, (function, oracle, *arrays) in cases.items():
        ours = compiled(function, *arrays)
        nbytes = sum(array.nbytes for array in (*arrays, ours()))
        source, target = (f32(nbytes // 8) for _ in range(2))
        yield Problem(
            "Memory-bound, against a copy",
            name,
            ours,
            partial(target.copy_, source),
            nbytes,
            "TB/s",
            partial(oracle, *arrays),
        )


SUITES = {suite.__name__: suite for suite in (matmul, conv, attention, compressed, memory)}


def burst(call: Callable[[], object], count: int) -> float:
    """Seconds for each call. They queue up behind a wait, so that neither side's Python counts."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(count * 200_000)
    start.record()
    for _ in range(count):
        call()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3 / count


def race(problem: Problem) -> tuple[float, float]:
    results = problem.ours(), (problem.expected or problem.theirs)()
    for got, expected in zip(*(result if isinstance(result, tuple) else [result] for result in results)):
        tolerance = 2e-2 if got.dtype is torch.bfloat16 else 1e-4
        if not (got - expected).abs().max() <= tolerance * expected.abs().max():
            raise SystemExit(f"Wrong result: {problem.group}: {problem.name}")
    count = min(math.ceil(BURST / burst(problem.ours, 2)), 100)
    times = [(burst(problem.ours, count), burst(problem.theirs, count)) for _ in range(ROUNDS)]
    return tuple(map(min, zip(*times)))


def row(problem: Problem, ours: float, theirs: float) -> report.Row:
    return {
        "Class": problem.group.split(",")[0],
        "Problem": problem.name,
        "Ours, µs": f"{ours * 1e6:.1f}",
        "Theirs, µs": f"{theirs * 1e6:.1f}",
        "Our speed": f"{problem.work / ours / 1e12:.3g} {problem.unit}",
        "Ratio": f"{theirs / ours:.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("suites", nargs="*", choices=[*SUITES, []], metavar="SUITE", help=f"of {', '.join(SUITES)}")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    if options.write and options.suites:
        parser.error("--write is for a whole run")
    rows, ratios = [], {}
    for problem in (problem for name in options.suites or SUITES for problem in SUITES[name]()):
        ours, theirs = race(problem)
        ratios.setdefault(problem.group, []).append((theirs / ours, problem.name))
        rows.append(row(problem, ours, theirs))
        print(*rows[-1].values(), sep="  ", flush=True)
    summary = [
        {
            "Class": group,
            "Problems": str(len(own)),
            "Mean ratio": f"{statistics.geometric_mean(r for r, _ in own):.2f}",
            "Worst": f"{min(own)[0]:.2f}",
            "Worst problem": min(own)[1],
        }
        for group, own in ratios.items()
    ]
    versions = f"torch {torch.__version__} and Triton {triton.__version__}"
    setting = f"Measured by `python -m benchmarks.gpu` on one {torch.cuda.get_device_name()}, with {versions}."
    print(f"\n{setting}\n\n{report.table(summary)}")
    if options.write:
        details = f"<details><summary>Each problem</summary>\n\n{report.table(rows)}\n\n</details>"
        report.write(PAGE, f"{setting}\n\n{report.table(summary)}\n\n{details}")


if __name__ == "__main__":
    main()

"""Programs that sort, index and loop, and NumPy functions, each with operands of any size."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import tilewright as tw
from benchmarks.problems import functions
from benchmarks.problems.tensors import aligned

OVERLAP = 0.45  # above which a box is suppressed
FRAME = 400
WINDOW = np.hanning(FRAME + 1)[:-1].astype(np.float32)

Rng = np.random.Generator


@dataclass(frozen=True)
class Task:
    """`draw(rng, size)` gives the operands of `function`. The work is in proportion to `size`."""

    title: str  # with a place for the size
    function: Callable[..., Any]
    draw: Callable[[Rng, int], list[Any]]
    size: int
    tolerance: float = 0

    @property
    def name(self) -> str:
        return self.title.format(f"{self.size:,}")

    def operands(self) -> list[Any]:
        drawn = self.draw(np.random.default_rng(0), self.size)
        return [_aligned(x) if isinstance(x, np.ndarray) else x for x in drawn]

    def times(self, factor: int) -> "Task":
        return replace(self, size=self.size * factor)


def _aligned(values: np.ndarray) -> np.ndarray:
    copy = aligned(values.shape, values.dtype)
    copy[...] = values
    return copy


def _normal(rng: Rng, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def _distinct(rng: Rng, count: int) -> np.ndarray:
    """Scores with no ties, which the peers break in their own ways."""
    return (rng.permutation(count) / count).astype(np.float32)


def _corners(centres: np.ndarray, sides: np.ndarray) -> np.ndarray:
    return np.hstack([centres - sides / 2, centres + sides / 2]).astype(np.float32)


def _clustered(rng: Rng, count: int) -> list[np.ndarray]:
    """As a detector leaves them: around a few objects in an image of 640x640."""
    centres, sides, which = rng.uniform(0, 640, (40, 2)), rng.uniform(30, 200, (40, 2)), rng.integers(40, size=count)
    moved, stretched = rng.normal(0, 0.08, (2, count, 2)) * sides[which]
    return [_corners(centres[which] + moved, sides[which] + stretched), _distinct(rng, count)]


def _scattered(rng: Rng, count: int) -> list[np.ndarray]:
    """Most are kept. The image grows with their number, so that the share stays the same."""
    centres = rng.uniform(0, 14 * count**0.5, (count, 2))
    return [_corners(centres, rng.uniform(10, 100, (count, 2))), _distinct(rng, count)]


def _boxes(rng: Rng, count: int) -> np.ndarray:
    return _corners(rng.uniform(0, 640, (count, 2)), rng.uniform(10, 200, (count, 2)))


def _top(k: int) -> Callable[[Any], Any]:
    return lambda x: tw.top_k(x, k)


def _argsort(x: Any) -> Any:
    return np.argsort(x, kind="stable")


def _suppress(boxes: Any, scores: Any) -> Any:
    return tw.non_max_suppression(boxes, scores, OVERLAP)


def _spectra(frames: Any) -> Any:
    spectra = np.fft.rfft(frames * WINDOW)
    return spectra.real, spectra.imag


def _magnitudes(frames: Any) -> Any:
    return np.abs(np.fft.rfft(frames * WINDOW))


def _write(cache: Any, slots: Any, rows: Any) -> None:
    cache[slots] = rows


def _cache(rng: Rng, megabytes: int) -> list[np.ndarray]:
    cache = np.zeros((megabytes * 10**6 // 4096, 8, 128), np.float32)
    return [cache, rng.choice(len(cache), 8, replace=False), _normal(rng, 8, 8, 128)]


def _count_to(turns: Any) -> Any:
    return tw.while_loop(lambda turn: turn < turns, lambda turn: turn + 1, np.int64(0))


TOP_K = {
    50: Task("top 50 of {}", _top(50), lambda rng, n: [_normal(rng, 1, n)], 128_000),
    300: Task("top 300 of {}", _top(300), lambda rng, n: [_distinct(rng, n)[None]], 24_000),
    8: Task("top 8 of 64 in {} rows", _top(8), lambda rng, n: [_distinct(rng, 64 * n).reshape(n, 64)], 4096),
}
ARGSORT = [
    Task("argsort of {}", _argsort, lambda rng, n: [_normal(rng, n)], 1_000_000),
    Task("argsort of {} rows of 256", _argsort, lambda rng, n: [_normal(rng, n, 256)], 4096),
]
SUPPRESSION = [
    Task("suppression of {} clustered boxes", _suppress, _clustered, 8400),
    Task("suppression of {} scattered boxes", _suppress, _scattered, 8400),
]
SPECTRA = Task("FFT of {} frames of 400", _spectra, lambda rng, n: [_normal(rng, n, FRAME)], 3000, 1e-5)
MAGNITUDES = replace(SPECTRA, title="FFT of {} frames of 400, magnitudes", function=_magnitudes)
WRITE = Task("writing 8 rows into a cache of {} MB", _write, _cache, 68)
LOOP = Task("loop of {} empty turns", _count_to, lambda rng, n: [np.array(n)], 10_000)


def _numpy(function: Any, operands: str, size: int, draw: Callable[[Rng, int], list[Any]]) -> Task:
    return Task(f"{function.__name__} {operands}", function, draw, size, 1e-5 if "f32" in operands else 1e-10)


FUNCTIONS = [
    _numpy(
        functions.black_scholes,
        "{} f64",
        1_000_000,
        lambda rng, n: [rng.uniform(5, 30, n), rng.uniform(1, 100, n), rng.uniform(0.25, 10, n)],
    ),
    _numpy(
        functions.pairwise_distance, "{} x 1,000 x 3 f64", 1000, lambda rng, n: [rng.random((m, 3)) for m in (n, 1000)]
    ),
    _numpy(functions.haversine, "{} f64", 1_000_000, lambda rng, n: [rng.uniform(-x, x, n) for x in (90, 180) * 2]),
    _numpy(
        functions.cross_entropy,
        "{} x 1,000 f32",
        1024,
        lambda rng, n: [_normal(rng, n, 1000), rng.integers(1000, size=n)],
    ),
    _numpy(functions.heat_step, "{} x 1,000 f64", 1000, lambda rng, n: [rng.random((n, 1000))]),
    _numpy(
        functions.gravity,
        "{} x 1,000 f64",
        1000,
        lambda rng, n: [rng.normal(size=(n, 3)), rng.normal(size=(1000, 3)), rng.random(1000)],
    ),
    _numpy(
        functions.k_means_step, "{} x 16 x 8 f64", 20_000, lambda rng, n: [rng.normal(size=(m, 8)) for m in (n, 16)]
    ),
    _numpy(functions.box_iou, "{} x 300 f32", 2000, lambda rng, n: [_boxes(rng, n), _boxes(rng, 300)]),
    _numpy(functions.layer_norm, "{} x 768 f32", 1024, lambda rng, n: [_normal(rng, n, 768), *_normal(rng, 2, 768)]),
    _numpy(functions.rosenbrock_gradient, "{} f64", 1_000_000, lambda rng, n: [rng.uniform(-2, 2, n)]),
]

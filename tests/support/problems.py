"""Random problems for each operation, with the error that the arithmetic allows.

A result may be off by `roundings` half-ulps of `magnitude`, which bounds every intermediate value. A post-op f with
slope at most s and |f(0)| at most c keeps that true of the magnitude `s * magnitude + c`.
"""

import functools
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import tilewright as tw
from tests.support import reference
from tests.support.draw import Draw

FUNCTION_ROUNDINGS = 16  # for exp, tanh and their kin; test_accuracy.py holds each to its own bound

# Each algorithm with values for alpha and beta. The gentle ones have a slope of at most 1.5, and |f(0)| of at most 1.
GENTLE = [
    ("abs",),
    ("clip", -0.5, 0.75),
    ("clip_v2", 0.0, 6.0),
    ("elu", 0.5),
    ("gelu_erf",),
    ("gelu_tanh",),
    ("hardsigmoid", 0.25, 0.5),
    ("hardswish", 0.25, 0.5),
    ("linear", -1.25, 0.5),
    ("logistic",),
    ("mish",),
    ("relu", 0.0),
    ("relu", 0.125),
    ("soft_relu", 1.0),
    ("soft_relu", -2.0),
    ("swish", 1.5),
    ("tanh",),
]
OF_POSITIVES = [("log",), ("sqrt",), ("pow", 0.5, 1.5), ("pow", 1.0, -0.375)]
ELTWISE = [*GENTLE, *OF_POSITIVES, ("exp",), ("round",), ("square",), ("pow", 2.0, 3.0)]
COMPARISONS = ["ge", "gt", "le", "lt", "eq", "ne"]
BINARY = ["add", "sub", "mul", "div", "max", "min", *COMPARISONS]


class Step(NamedTuple):
    """`tw.post.<kind>(*operands, *settings)`."""

    kind: str
    operands: tuple
    settings: tuple


@dataclass
class Problem:
    """`tw.<name>(*operands, **settings)`, followed by `steps`, into an array that holds `held`, if there is one."""

    name: str
    operands: list
    settings: dict
    roundings: float = 0
    magnitude: Any = None  # by default, the result's
    fixed_axes: tuple = ()  # those of the first operand that cannot be run-time dimensions
    steps: list = field(default_factory=list)
    held: Any = None

    @property
    def arrays(self):
        """The arguments of `__call__`, apart from `out`."""
        return [*self.operands, *(operand for step in self.steps for operand in step.operands)]

    def __call__(self, arrays, out=None):
        rest = iter(arrays)
        operands = [next(rest) for _ in self.operands]
        post = [getattr(tw.post, s.kind)(*(next(rest) for _ in s.operands), *s.settings) for s in self.steps]
        keywords = ({"post": post} if post else {}) | ({} if out is None else {"out": out})
        return getattr(tw, self.name)(*operands, **self.settings, **keywords)

    def expected(self):
        return np.asarray(reference(self, self.arrays, *([] if self.held is None else [self.held.copy()])))

    def check(self, result, expected):
        result = np.asarray(result)
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype), self
        half_ulp = float(ml_dtypes.finfo(result.dtype).eps) / 2
        allowed = (self.roundings + 1) * half_ulp * self.magnitude if self.roundings else 0
        wrong = ~(abs(result.astype(np.float64) - expected) <= allowed)
        assert not wrong.any(), f"{self}: {result[wrong]} for {expected[wrong]} at {np.argwhere(wrong).tolist()[:8]}"

    def __repr__(self):
        steps = [(step.kind, *(operand.shape for operand in step.operands), *step.settings) for step in self.steps]
        return f"{self.name}({[operand.shape for operand in self.operands]}, {self.settings}, post={steps})"


def _sum_of(terms, name, operands, settings, fixed_axes=()):
    magnitude = Problem(name, [np.asarray(abs(operand)) for operand in operands], settings).expected()
    return Problem(name, operands, settings, terms + 2, magnitude, fixed_axes)


def _maybe(draw, shape):
    return [draw.values(shape)] if draw.chance(0.5) else []


def matmul(draw):
    batch = tuple(draw.randint(1, 3) for _ in range(draw.choice([0, 0, 1, 2])))
    rows, columns, k = draw.sizes(512, 1024, 2048, budget=8_000_000 // math.prod(batch))
    src = draw.values((k,) if draw.chance(0.1) else (*draw.stretching(batch), rows, k))
    weights = draw.values((k,) if draw.chance(0.1) else (*draw.stretching(batch), k, columns))
    return _sum_of(k, "matmul", [src, weights, *_maybe(draw, draw.stretching(np.shape(src @ weights)))], {})


def inner_product(draw):
    batch, outputs, *summed = draw.sizes(64, 256, 512, *[4] * draw.randint(0, 3), budget=2_000_000)
    operands = [draw.values((batch, *summed)), draw.values((outputs, *summed)), *_maybe(draw, (outputs,))]
    return _sum_of(math.prod(summed), "inner_product", operands, {}, fixed_axes=(1, 2, 3, 4))


def _window(draw, padding_of):
    """Spatial sizes, a kernel and settings under which a window fits. `padding_of` takes the window's reach."""
    rank = draw.choice([1, 2, 2, 3])
    spatial, pointwise, axes = draw.sizes(*[[96, 24, 8][rank - 1]] * rank, budget=500), draw.chance(0.15), []
    for extent in spatial:
        while True:
            taps = 1 if pointwise else draw.choice([1, 2, 3, 3, 3, 5, 7][: 9 - 2 * rank + 1])
            dilation = min(draw.choice([1, 1, 1, 2, 3]), extent)
            reach = (taps - 1) * dilation + 1
            padding = padding_of(reach), padding_of(reach)
            if extent + sum(padding) >= reach and extent + min(padding) > 0:
                break
        axes.append((taps, draw.choice([1, 1, 2, 3]), dilation, padding))
    kernel, stride, dilation, padding = zip(*axes)
    return spatial, kernel, {"stride": stride, "dilation": dilation, "padding": "same" if draw.chance(0.1) else padding}


def conv(draw, channels=None):
    """`channels` is (groups, inputs of a group, outputs of a group)."""
    spatial, kernel, settings = _window(draw, lambda reach: draw.choice([0, reach // 2, draw.randint(-1, reach)]))
    groups, inputs, outputs = channels or (draw.choice([1, 1, 1, 2, 3]), *draw.sizes(512, 256, budget=10_000))
    src = draw.values((draw.randint(1, 3), groups * inputs, *spatial))
    operands = [src, draw.values((groups * outputs, inputs, *kernel)), *_maybe(draw, (groups * outputs,))]
    settings |= {"groups": groups, "algorithm": "direct"}
    return _sum_of(inputs * math.prod(kernel), "conv", operands, settings, fixed_axes=(1,))


def depthwise(draw):
    return conv(draw, (draw.size(96), 1, draw.choice([1, 1, 1, 2, 3, 4])))


def pool(draw):
    spatial, kernel, settings = _window(draw, draw.randrange)
    algorithm = draw.choice(["max", "avg_include_padding", "avg_exclude_padding"])
    if draw.chance(0.3):  # within what PyTorch accepts, since ceil_mode is PyTorch's
        kernel = tuple(map(min, kernel, spatial))
        settings |= {"ceil_mode": True, "dilation": 1, "padding": tuple(draw.randint(0, n // 2) for n in kernel)}
    settings |= {"algorithm": algorithm, "kernel": kernel}
    operands = [draw.values((draw.randint(1, 3), draw.size(96), *spatial))]
    if algorithm == "max":
        return Problem("pool", operands, settings, fixed_axes=(1,))
    return _sum_of(math.prod(kernel), "pool", operands, settings, fixed_axes=(1,))


def eltwise(draw, algorithm=None):
    algorithm = algorithm or draw.choice(ELTWISE)
    src = draw.values(draw.shape())
    src = np.asarray(abs(src)) if algorithm in OF_POSITIVES else src
    problem = Problem("eltwise", [src], dict(zip(["algorithm", "alpha", "beta"], algorithm)), FUNCTION_ROUNDINGS)
    problem.magnitude = abs(problem.expected()) + abs(src) + 1
    return problem


def _broadcasting(draw, count):
    shape = draw.shape()
    return draw.sample([shape, *(draw.stretching(shape) for _ in range(count - 1))], count)


def binary(draw, algorithm=None):
    algorithm = algorithm or draw.choice(BINARY)
    make = functools.partial(draw.whole, low=-2, high=2) if algorithm in COMPARISONS else draw.values
    return Problem("binary", [*map(make, _broadcasting(draw, 2))], {"algorithm": algorithm})


def select(draw):
    condition, *others = _broadcasting(draw, 3)
    return Problem("select", [draw.whole(condition, 0, 1, bool), *map(draw.values, others)], {})


def prelu(draw):
    return Problem("prelu", [*map(draw.values, _broadcasting(draw, 2))], {})


def softmax(draw, name="softmax"):
    src = draw.values(draw.shape(least_rank=1))
    axis = draw.randrange(-src.ndim, src.ndim)
    # Subtracting the maximum rounds, and exp turns that absolute error into a relative one.
    problem = Problem(name, [src], {"axis": axis}, src.shape[axis] + 2 * (float(np.ptp(src)) + FUNCTION_ROUNDINGS))
    problem.magnitude = abs(problem.expected()) + (name == "log_softmax")
    return problem


def log_softmax(draw):
    return softmax(draw, "log_softmax")


def reorder(draw):
    src = draw.values(draw.shape(least_rank=1))
    return Problem("reorder", [src], {"desc": tw.Desc(src.shape, src.dtype, draw.tag(src.ndim, draw.chance(0.5)))})


def gather(draw):
    src = draw.values(draw.sizes(*[96] * draw.randint(1, 3), budget=5000))
    axis = draw.randrange(-src.ndim, src.ndim)
    shape, extent = draw.sizes(*[24] * draw.randint(0, 2), budget=100), src.shape[axis]
    indices = draw.whole(shape, -extent, extent - 1, draw.choice([np.int32, np.int64]))
    return Problem("gather", [src, indices], {"axis": axis})


def _add_step(draw, problem, shape):
    other = draw.values(draw.stretching(shape))
    slope, offset, roundings = 1, 0, 2
    match draw.choice(["eltwise", "eltwise", "additive", "mul", "div", "prelu", "sum"]):
        case "eltwise":
            step, slope, offset, roundings = Step("eltwise", (), draw.choice(GENTLE)), 1.5, 1, FUNCTION_ROUNDINGS
        case "additive":
            step, offset = Step("binary", (other,), (draw.choice(["add", "sub", "max", "min"]),)), abs(other)
        case "mul":
            step, slope = Step("binary", (other,), ("mul",)), abs(other)
        case "div":
            step, slope = Step("binary", (other,), ("div",)), 1 / abs(other)
        case "prelu":
            step, slope = Step("prelu", (other,), ()), np.maximum(abs(other), 1)
        case "sum":
            problem.held = draw.values(shape).copy() if problem.held is None else problem.held
            step, offset, roundings = Step("sum", (), (draw.choice([1.0, -0.75]),)), abs(problem.held), 3
    problem.steps.append(step)
    problem.magnitude = slope * problem.magnitude + offset
    problem.roundings += roundings


GENERATORS = {
    generator.__name__: generator
    for generator in [
        *(matmul, inner_product, conv, depthwise, pool),
        *(eltwise, binary, select, prelu, softmax, log_softmax, reorder, gather),
    ]
}


def generate(kind, seed, dtype="f32", **choices):
    """A problem, and the source of further choices about it."""
    draw = Draw(f"{kind} {seed}", dtype)
    problem = GENERATORS[kind](draw, **choices)
    plain = problem.expected()
    problem.magnitude = np.asarray(abs(plain) if problem.magnitude is None else problem.magnitude, np.float64)
    if draw.chance(0.4):
        problem.held = draw.values(plain.shape).copy()
    for _ in range(draw.choice([0, 0, 1, 2, 3])):
        _add_step(draw, problem, plain.shape)
    return problem, draw

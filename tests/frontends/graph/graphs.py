"""Seeded random graphs. Their values are whole numbers that every type on the way holds, so results are exact."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import tilewright as tw
from tests.support.draw import Draw

LARGEST = {"float32": 1 << 20, "float64": 1 << 20, "int32": 1 << 20, "bfloat16": 256, "float16": 2048}
TYPES = "float32", "float32", "float32", "bfloat16", "float16", "int32", "float64"


@dataclass
class Item:
    value: Any
    cell: list  # holds a bound on its magnitude, shared by all views of it
    is_writable: bool = True

    @property
    def bound(self):
        return self.cell[0]

    @property
    def shape(self):
        return self.value.shape


def spelled(shape):
    """`==` on run-time sizes is an error where they may differ, so they are compared as text."""
    return [*map(str, shape)]


class RandomGraph:
    """`descs` are its inputs. Calling it traces the same graph each time."""

    def __init__(self, seed, steps=14):
        self.seed, self.steps, draw = seed, steps, Draw(seed)
        shape = [draw.choice([1, 2, 3, 4, 6, 16, 17, 32]) for _ in range(draw.choice([1, 2, 3, 4, 4]))]
        while math.prod(shape) > 5000:
            shape[draw.randrange(len(shape))] = 3
        for name in "nm"[: draw.choice([0, 0, 1, 2])]:
            shape[draw.choice([0, draw.randrange(len(shape))])] = name
        layouts = [draw.tag(len(shape), blocked=False) if draw.chance(0.3) else None for _ in range(draw.randint(1, 3))]
        self.descs = [tw.Desc(shape, draw.choice(TYPES), layout) for layout in layouts]

    def arrays(self, **sizes):
        draw = Draw(self.seed)
        shapes = [[sizes.get(str(size), size) for size in desc.shape] for desc in self.descs]
        return [
            draw.whole(shape, -4, 4, desc.dtype.numpy).transpose(desc.order).copy().transpose(np.argsort(desc.order))
            for shape, desc in zip(shapes, self.descs)
        ]

    def __call__(self, *inputs):
        """The exact results, and those that went through a rounding function."""
        self.draw = draw = Draw(self.seed + 1)
        self.items, self.rounded = [Item(x, [4]) for x in inputs], []
        kinds = [self.binary] * 5 + [self.unary, self.view] * 3 + [self.product, self.window, self.cast] * 2
        kinds += [self.reduce, self.concat, self.write, self.rounding, self.quantized, self.repeat, self.gather]
        self.again = None
        for _ in range(draw.randint(2, self.steps)):
            x = self.items[-1] if draw.chance(0.6) else draw.choice(self.items)
            if x.bound > 500:
                x = self.new(tw.eltwise(x.value, "clip", -7, 9), 9)
            draw.choice(kinds)(x)
        return [item.value for item in self.items if item is self.items[-1] or draw.chance(0.12)], self.rounded

    def new(self, value, bound):
        self.items.append(Item(value, [bound]))
        return self.items[-1]

    def holding(self, x, bound):
        """The keywords for a result of this size."""
        return {} if bound <= LARGEST.get(x.value.dtype.name, 0) else {"dtype": "f32"}

    def constant(self, shape, dtype="float32"):
        return self.draw.whole(
            [size if isinstance(size, int) else 1 for size in shape], -2, 2, tw.Desc((), dtype).dtype.numpy
        )

    def partner(self, x):
        def stretches(shape):
            pairs = zip(spelled(shape)[::-1], spelled(x.shape)[::-1])
            return len(shape) <= len(x.shape) and all(a in ("1", b) for a, b in pairs)

        if self.draw.chance(0.3):
            return self.constant(self.draw.stretching(x.shape)), 2
        other = self.draw.choice([item for item in self.items if stretches(item.shape) and item.bound <= 500])
        return other.value, other.bound

    def binary(self, x):
        (other, size), algorithm = self.partner(x), self.draw.choice(["add", "sub", "mul", "max", "lt"])
        bound = x.bound * size if algorithm == "mul" else x.bound + size
        pair = (x.value, other) if self.draw.chance(0.7) else (other, x.value)
        keywords = self.holding(x, bound) if pair[0] is x.value and x.value.dtype.name != "int32" else {"dtype": "f32"}
        self.again = x.value, other
        self.new(tw.binary(*pair, algorithm, **keywords), bound)

    def repeat(self, _):
        if self.again:
            twins = (tw.binary(*self.again, "min", dtype="f32") for _ in range(2))
            self.new(tw.eltwise(next(twins) + next(twins), "clip", -50, 50), 50)

    def unary(self, x):
        settings = self.draw.choice([("relu",), ("abs",), ("linear", -1, 1), ("clip", -3, 5)])
        self.new(tw.eltwise(x.value, *settings, **self.holding(x, x.bound + 1)), x.bound + 1)

    def cast(self, x):
        """It may well round or saturate, and fusion must keep that."""
        wide = tw.eltwise(x.value, "linear", 67, 0, dtype="f32")
        narrow = wide.astype(self.draw.choice(["bfloat16", "float16", "int8"]))
        self.new(tw.binary(narrow, wide, "sub", dtype="f32"), x.bound * 67)
        if x.bound <= 256 and self.draw.chance(0.5):
            self.new(x.value.astype(self.draw.choice(TYPES)), x.bound)

    def view(self, x):
        draw, shape, kind = self.draw, x.shape, self.draw.randrange(4)
        axis = draw.randrange(len(shape))
        if kind == 0:
            value = x.value.transpose(draw.permutation(len(shape)))
        elif kind == 1 and isinstance(shape[axis], int) and shape[axis] > 1:
            part = draw.choice([slice(1, None), slice(shape[axis] // 2), slice(None, None, 2), slice(None, None, -1)])
            value = x.value[(*[slice(None)] * axis, part)]
        elif kind == 1 and not isinstance(shape[axis], int):
            part = draw.choice([slice(3), slice(-2, None), slice(-1, None), slice(6, None, -2)])
            value = x.value[(*[slice(None)] * axis, part)]
        else:
            if kind == 2 and isinstance(shape[axis], int) and len(shape) < 5:
                factor = draw.choice([n for n in (1, 2, 3, 4, 16) if shape[axis] % n == 0])
                value = x.value.reshape(*shape[:axis], shape[axis] // factor, factor, *shape[axis + 1 :])
            else:
                value = x.value.reshape(*shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :])
            for item in self.items:  # whether a reshape sees later writes depends on layouts
                item.is_writable &= item.cell is not x.cell
        self.items.append(Item(value, x.cell, x.is_writable))

    def product(self, x):
        depth = x.shape[-1]
        if isinstance(depth, int) and depth <= 512 and x.value.dtype.name != "int32":
            weights = self.constant((depth, self.draw.choice([depth, 5, 16, 48])), x.value.dtype)
            bound = 2 * depth * x.bound
            self.new(tw.matmul(x.value, weights, **self.holding(x, bound)), bound)

    def window(self, x):
        draw, channels = self.draw, x.shape[1:2]
        if not 3 <= len(x.shape) <= 4 or not isinstance(channels[0], int) or x.value.dtype.name == "int32":
            return
        if channels[0] > 32 or draw.chance(0.3):
            self.new(tw.pool(x.value, "max", 3, stride=draw.choice([1, 2]), padding=1), x.bound)
            return
        taps, groups = draw.choice([1, 3]), draw.choice([1, 1, *channels])
        outputs = channels[0] if groups > 1 or draw.chance(0.5) else 16
        weights = self.constant((outputs, channels[0] // groups, *[taps] * (len(x.shape) - 2)), x.value.dtype)
        bound = 2 * weights[0].size * x.bound
        is_small = math.prod(size for size in x.shape if isinstance(size, int)) < 3000
        is_transposed = is_small and outputs == channels[0] and draw.chance(0.3)
        layer = functools.partial(tw.deconv, stride=draw.choice([1, 2])) if is_transposed else tw.conv
        y = self.new(layer(x.value, weights, padding=taps // 2, groups=groups, **self.holding(x, bound)), bound)
        if draw.chance(0.4):
            scale, shift, mean = (self.constant((outputs,)) for _ in range(3))
            statistics = {"mean": mean, "variance": np.full(outputs, 0.25, np.float32), "eps": 0}
            bound = 4 * bound + 10
            self.new(tw.batch_norm(y.value, scale, shift, **statistics, **self.holding(y, bound)), bound)

    def quantized(self, x):
        q = tw.quantize(x.value, self.draw.choice(["u8", "s8"]), scale=2.0, zero_point=self.draw.choice([None, 3]))
        y = self.new(tw.dequantize(q), min(x.bound + 2, 510))
        if isinstance(depth := x.shape[-1], int) and depth <= 512:
            weights = tw.quantize(self.constant((16, depth)), "s8", scale=np.full((16, 1), 0.5, np.float32))
            self.new(y.value @ tw.dequantize(weights).T, 2 * depth * y.bound)

    def reduce(self, x):
        axis, keepdims = self.draw.randrange(len(x.shape)), len(x.shape) == 1 or self.draw.chance(0.6)
        is_short = isinstance(x.shape[axis], int) and x.shape[axis] <= 512
        algorithm, bound = ("sum", x.bound * x.shape[axis]) if is_short else ("max", x.bound)
        y = self.new(tw.reduce(x.value, algorithm, axis, keepdims=keepdims, **self.holding(x, bound)), bound)
        if keepdims and self.draw.chance(0.5):
            centred = self.new(tw.binary(x.value, y.value, "sub", dtype="f32"), bound + x.bound)
            if self.draw.chance(0.5):
                other = self.draw.choice([axis, axis, self.draw.randrange(len(x.shape))])
                self.new(centred.value - tw.reduce(centred.value, "max", other, keepdims=True), 2 * centred.bound)

    def concat(self, x):
        others = [item for item in self.items if spelled(item.shape) == spelled(x.shape) and item.bound <= 500]
        parts = [x, *self.draw.choices(others, k=self.draw.randint(1, 2))]
        if math.prod(size for size in x.shape if isinstance(size, int)) < 5000:
            bound = max(part.bound for part in parts)
            self.new(tw.concat([part.value for part in parts], self.draw.randrange(len(x.shape)), dtype="f32"), bound)

    def gather(self, x):
        if isinstance(size := x.shape[-1], int):
            indices = tw.eltwise(self.items[0].value[(0,) * (len(self.items[0].shape) - 1)], "clip", -size, size - 1)
            if len(indices.shape) == 1:
                self.new(tw.gather(x.value, indices.astype("int32"), -1), x.bound)

    def write(self, x):
        targets = [item for item in self.items if item.is_writable and spelled(item.shape) == spelled(x.shape)]
        if targets and (target := self.draw.choice(targets)).bound + x.bound <= min(
            LARGEST[target.value.dtype.name], 500
        ):
            if self.draw.chance(0.5):
                target.value[...] = x.value
            else:
                tw.binary(target.value, x.value, "add", out=target.value)
            target.cell[0] += x.bound

    def rounding(self, x):
        small = tw.eltwise(x.value, "clip", -4, 4, dtype="f32") if self.draw.chance(0.5) or x.bound > 50 else x.value
        function = self.draw.choice([tw.softmax, tw.rms_norm, tw.layer_norm, tw.gelu])
        other = self.partner(x)[0]
        self.rounded.append(tw.binary(function(small, dtype="f32"), other, "max", dtype="f32"))


def check(seed):
    graph = RandomGraph(seed)
    programs = [tw.compile(graph, *graph.descs, engine=engine) for engine in ("cpu", "reference")]
    for sizes in ({"n": 5, "m": 18}, {"n": 1, "m": 2})[: 1 + any(not desc.is_static for desc in graph.descs)]:
        inputs = [graph.arrays(**sizes) for _ in programs]
        (exact, rounded), (expected, near) = (program(*arrays) for program, arrays in zip(programs, inputs))
        for got, wanted in zip([*exact, *inputs[0]], [*expected, *inputs[1]], strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True, err_msg=programs[0].explain())
        for got, wanted in zip(rounded, near, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5, err_msg=programs[0].explain())
    return programs[0]

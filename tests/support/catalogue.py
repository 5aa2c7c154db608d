"""Random problems of every primitive, forward and backward, for tests of where kernels read and write.

Their tolerance is wide. A stray read meets NaN, zero or a fence, and accuracy has tests of its own.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

import tilewright as tw
from tests.support import numpy_type, problems, reference
from tests.support.draw import Draw
from tilewright.core.tree import leaves, map_leaves


class Case(NamedTuple):
    """`function(*operands, out=None)`."""

    function: Any
    operands: list
    free: tuple = ()  # the axes of the first operand that may be run-time dimensions
    takes_out: bool = True
    is_numpy: bool = False  # so that, called directly, it would not reach us
    is_measured: bool = False  # whether the size of a result depends on the data


def _case(function, *operands, free=(0,), **settings):
    return Case(functools.partial(function, **settings), [*operands], free)


def _of_problem(generator):
    def case(draw):
        problem = generator(draw)
        free = tuple(axis for axis in range(problem.operands[0].ndim) if axis not in problem.fixed_axes)
        return Case(lambda *arrays, out=None: problem(arrays, out), problem.arrays, free)

    return case


def _image(draw, channels=None):
    spatial = draw.sizes(*draw.choice([[96], [24, 24], [24, 24], [8, 8, 8]]), budget=400)
    return draw.values((draw.randint(1, 3), channels or draw.size(64), *spatial))


def _some_shape(draw):
    return draw.sizes(*[96] * draw.randint(1, 3), budget=8000)


def deconv(draw):
    groups, inputs, outputs = draw.choice([(1, *draw.sizes(48, 48, budget=999)), (2, 3, 17), (draw.size(32), 1, 1)])
    src = _image(draw, groups * inputs)
    kernel, stride = ([draw.randint(1, 3) for _ in src.shape[2:]] for _ in range(2))
    settings = {
        "stride": stride,
        "padding": [draw.randint(0, (taps - 1) // 2) for taps in kernel],
        "output_padding": [draw.randrange(step) for step in stride],
        "dilation": draw.choice([1, 1, 2]),
    }
    weights = draw.values((groups * inputs, outputs, *kernel))
    return _case(tw.deconv, src, weights, draw.values((groups * outputs,)), groups=groups, **settings)


def winograd(draw):
    inputs, outputs, height, width = (draw.size(limit) + 2 for limit in (48, 48, 24, 24))
    arrays = map(draw.values, [(draw.randint(1, 2), inputs, height, width), (outputs, inputs, 3, 3), (outputs,)])
    return _case(tw.conv, *arrays, free=(0, 2, 3), padding=draw.randint(0, 2), algorithm="winograd")


def _quantized(draw, shape, name, axis=None):
    """With a scale for the whole, or for groups along `axis`, whose last may be short."""
    low, high = (0, 7) if name[0] == "u" else (-4, 4)
    values, group, counts = draw.whole(shape, low, high, numpy_type(name)), None, ()
    if axis is not None:
        group = tuple(draw.choice([8, 16, 32, 128]) if place == axis else 1 for place in range(len(shape)))
        counts = tuple(-(-size // share) for size, share in zip(shape, group))
    has_zero_point = name[0] in "su" and draw.chance(0.5)
    zero_point = draw.whole(counts, 0, 3, "u1" if name[0] == "u" else "i1") if has_zero_point else None
    return tw.Quantized(values, np.asarray(draw.whole(counts, 1, 4, "f4") / 4), zero_point, group=group)


def compressed_weights(draw):
    rows, (columns, k) = draw.choice([1, 1, 3, draw.size(64)]), draw.sizes(128, 512, budget=30_000)
    name = draw.choice(["s4", "u4", "u4", "f4_e2m1", "s8", "u8", "f8_e4m3", "f8_e5m2"])
    src = _quantized(draw, (rows, k), "s8") if draw.chance(0.2) else draw.values((rows, k))
    return _case(tw.matmul, src, _quantized(draw, (k, columns), name, 0))


def integer_product(draw):
    problem = draw.choice([problems.matmul, problems.conv, problems.depthwise, problems.inner_product])(draw)
    names = draw.choice(["u8", "s8"]), "s8"
    operands = (_quantized(draw, array.shape, name) for array, name in zip(problem.operands, names))
    return _case(getattr(tw, problem.name), *operands, free=(), **problem.settings)


def quantize(draw):
    src = draw.whole(_some_shape(draw), -3, 3)
    name = draw.choice(["s4", "f4_e2m1", "s8", "f8_e4m3"])
    group = (*[1] * (src.ndim - 1), draw.choice([8, 32, -1]))
    return Case(lambda x: tw.quantize(x, name, group=group), [src], takes_out=False)


def dequantize(draw):
    shape = _some_shape(draw)
    operand = _quantized(draw, shape, draw.choice(["s4", "u4", "f4_e2m1", "u8"]), draw.randrange(len(shape)))
    return Case(tw.dequantize, [operand], takes_out=False)


def grouped(draw):
    groups, (rows, columns, k) = draw.randint(1, 5), draw.sizes(96, 96, 96, budget=100_000)
    of_rows = draw.chance(0.5)
    ends = np.sort(draw.whole((groups,), 0, extent := rows if of_rows else k, "i4"))
    ends[-1] = extent
    arrays = draw.values((rows, k)), draw.values((groups, k, columns)[not of_rows :])
    return _case(lambda x, w, ends, **out: tw.matmul(x, w, group_ends=ends, **out), *arrays, ends, free=())


def sparse_product(draw):
    rows, columns, others = draw.sizes(96, 96, 96, budget=100_000)
    count = draw.choice([0, 1, draw.size(256)])
    places = (draw.whole((count,), 0, size - 1, "i4") for size in (rows, columns))
    matrix = sparse.coo_array((draw.whole((count,), -4, 4, "f4"), tuple(places)), (rows, columns))
    matrix = matrix.asformat(draw.choice(["csr", "coo"]))
    pair = draw.choice([(matrix, draw.values((columns, others))), (draw.values((others, rows)), matrix)])
    return _case(tw.matmul, *pair, free=())


def attention(draw):
    batch, heads, sharing = draw.randint(1, 2), draw.randint(1, 2), draw.choice([1, 1, 3])
    queries, keys = draw.choice([1, draw.size(96)]), draw.size(1024 if draw.chance(0.4) else 64)
    head_dim, width = draw.sizes(128, 128, budget=5000)
    shapes = (heads * sharing, queries, head_dim), (heads, keys, head_dim), (heads, keys, width)
    arrays = [draw.values((batch, *shape)) for shape in shapes]
    masks = draw.choice([[], [draw.values((queries, keys))], [draw.whole((batch, 1, 1, keys), 0, 1, bool)]])
    causal = draw.choice([False, True, "bottom_right"])

    def function(query, key, value, mask=None, **out):
        return tw.attention(query, key, value, mask=mask, causal=causal, **out)

    return _case(function, *arrays, *masks, free=(2,))


def rnn(draw):
    cell = draw.choice(["vanilla", "lstm", "lstm", "gru", "lbr_gru", "augru", "lbr_augru"])
    direction = draw.choice(["left2right", "right2left", "concat", "sum"])
    stack = draw.randint(1, 2), 1 + (direction in ("concat", "sum"))
    steps, batch, hidden = draw.randint(1, 4), draw.size(12), draw.size(32)
    gates, channels = {"vanilla": 1, "lstm": 4}.get(cell, 3), hidden if stack[0] > 1 else draw.size(32)
    weights = [(draw.values((*stack, n, gates, hidden)) / n).astype(draw.dtype) for n in (channels, hidden)]
    bias = draw.values((*stack, gates + cell.startswith("lbr"), hidden))
    states = [draw.values((*stack, batch, hidden)) for _ in range(1 + (cell == "lstm"))]
    shapes = {"attention": (steps, batch, 1)} if "augru" in cell else {}
    shapes |= {"peephole": (*stack, 3, hidden), "projection": (*stack, hidden, hidden)} if len(states) == 2 else {}
    extras = {name: (draw.values(shape) / 4).astype(draw.dtype) for name, shape in shapes.items()}

    def function(src, weights_layer, weights_iter, bias, states, extras, **out):
        settings = {"state": tuple(states), "direction": direction, **extras}
        return tw.rnn(src, cell, weights_layer, weights_iter, bias, **settings, **out)

    return _case(function, draw.values((steps, batch, channels)), *weights, bias, states, extras)


def norm(draw):
    groups = draw.randint(1, 3)
    src = _image(draw, groups * draw.size(24))
    name = draw.choice(["layer_norm", "rms_norm", "group_norm", "batch_norm"])
    scale, shift = (draw.values((src.shape[1 if name[0] in "gb" else -1],)) for _ in range(2))
    function = functools.partial(getattr(tw, name), eps=0.25)
    if name == "group_norm":
        return _case(lambda x, *others, **out: function(x, groups, *others, **out), src, scale, shift)
    return _case(function, src, scale, *[shift] * (name != "rms_norm"))


def lrn(draw):
    settings = {"alpha": 0.5, "beta": 0.75, "k": 1, "across_channels": draw.chance(0.5)}
    return _case(tw.lrn, _image(draw), size=draw.choice([1, 3, 4, 5]), **settings)


def reduce(draw):
    src = draw.values(draw.shape(least_rank=1))
    algorithm = draw.choice(["sum", "mean", "max", "min", "norm_lp_sum", "argmax"])
    axes = draw.sample(range(src.ndim), 1 if algorithm == "argmax" else draw.randint(1, src.ndim))
    return _case(tw.reduce, src, algorithm=algorithm, axis=axes)


def resample(draw):
    src = _image(draw)
    size = [draw.randint(1, 2 * extent) for extent in src.shape[2:]]
    settings = {"algorithm": draw.choice(["nearest", "linear"]), "align_corners": draw.chance(0.3)}
    return _case(tw.resample, src, free=(0, 2), size=size, **settings)


def shuffle(draw):
    groups = draw.randint(1, 4)
    return _case(tw.shuffle, _image(draw, groups * draw.size(24)), groups=groups)


def concat(draw):
    shape = _some_shape(draw)
    axis = draw.randrange(len(shape))
    parts = [draw.values((*shape[:axis], draw.randint(0, 40), *shape[axis + 1 :])) for _ in range(2)]
    return _case(lambda *parts, **out: tw.concat(parts, axis, **out), draw.values(shape), *parts, free=(axis,))


def sum_of_arrays(draw):
    shape = _some_shape(draw)
    return _case(lambda *parts, **out: tw.sum(parts, [1, 2, -1], **out), *(draw.values(shape) for _ in range(3)))


def pad(draw):
    shape = _some_shape(draw)
    padding = [(draw.randint(0, min(n - 1, 9)), draw.randint(0, min(n - 1, 9))) for n in shape]
    return _case(tw.pad, draw.values(shape), padding=padding, mode=draw.choice(["constant", "edge", "reflect", "wrap"]))


def cumsum(draw):
    src = draw.values(_some_shape(draw))
    return _case(tw.cumsum, src, axis=draw.randrange(src.ndim), reverse=draw.chance(0.5))


def broadcast(draw):
    shape = _some_shape(draw)
    return _case(tw.broadcast_to, draw.values(draw.stretching(shape)), free=(), shape=shape)


def elements(draw):
    src = draw.values(_some_shape(draw))
    axis, shape = draw.randrange(src.ndim), [draw.randint(1, n) for n in src.shape]
    indices = draw.whole(shape, -src.shape[axis], src.shape[axis] - 1, draw.choice(["i1", "i4", "i8"]))
    if draw.chance(0.5):
        return _case(tw.gather_elements, src, indices, axis=axis)
    return _case(tw.scatter_elements, src, indices, draw.values(shape), axis=axis, algorithm="add")


def dropout(draw):
    function = draw.choice([tw.tanh, tw.softmax])
    return _case(function, draw.values(_some_shape(draw)), dropout=tw.Dropout(0.5, draw.getrandbits(30)))


def _numpy_case(function, *operands, is_measured=False):
    return Case(function, [*operands], (0,), takes_out=False, is_numpy=True, is_measured=is_measured)


def _rows(draw):
    """An array, and an axis of it that is sometimes long."""
    shape = draw.choice([_some_shape(draw), draw.sizes(3, 2048, budget=8000)])
    return draw.values(shape), draw.randrange(len(shape))


def sort(draw):
    src, axis = _rows(draw)
    return _numpy_case(functools.partial(draw.choice([np.sort, np.sort, np.argsort]), axis=axis), src)


def top_k(draw):
    src, axis = _rows(draw)
    k, largest = min(draw.size(64), src.shape[axis]), draw.chance(0.5)
    return Case(lambda x: tw.top_k(x, k, axis, largest=largest), [src], (0,), takes_out=False)


def scan(draw):
    src, axis = _rows(draw)
    return _numpy_case(functools.partial(draw.choice([np.maximum, np.minimum]).accumulate, axis=axis), src)


def compaction(draw):
    function = draw.choice([lambda x: x[x > 0.5], lambda x: np.nonzero(x > 0), lambda x: np.unique(np.rint(x * 4))])
    return _numpy_case(function, _rows(draw)[0], is_measured=True)


def searchsorted(draw):
    edges, side = np.sort(draw.whole((draw.size(256),), -3, 3)), draw.choice(["left", "right"])
    return _numpy_case(lambda x, edges: np.searchsorted(edges, x, side), draw.values(_some_shape(draw)), edges)


def suppression(draw):
    corners = draw.whole((count := draw.size(512), 2), 0, draw.choice([8, 200]), "f4")
    boxes = np.hstack([corners, corners + draw.whole((count, 2), 1, 12, "f4")])
    settings = {"iou_threshold": 0.3137, "max_count": draw.choice([None, 5])}
    function = functools.partial(tw.non_max_suppression, **settings)
    return Case(function, [boxes, draw.values((count,))], takes_out=False, is_measured=True)


def fft(draw):
    src, axis = _rows(draw)
    transform, length = draw.choice([np.fft.rfft, np.fft.fft]), draw.choice([None, draw.size(512)])

    def function(x):
        spectrum = transform(x.astype(np.float32), length, axis)
        return spectrum.real, spectrum.imag

    return _numpy_case(function, src)


def _places(draw, src):
    return draw.whole((draw.size(64),), -len(src), len(src) - 1, draw.choice(["i4", "i8"]))


def indexed_read(draw):
    src = draw.values(draw.sizes(96, 96, 8, budget=8000))
    rows = _places(draw, src)
    columns = draw.whole(rows.shape, 0, src.shape[1] - 1, "i8")
    return _numpy_case(lambda x, rows, columns: x[rows, columns], src, rows, columns)


def indexed_write(draw):
    src, adds = draw.values(_some_shape(draw)), draw.chance(0.5)

    def function(x, places, rows):
        x = x.copy()
        if adds:
            np.add.at(x, places, rows)
        else:
            x[places] = rows
        return x

    return _numpy_case(function, src, places := _places(draw, src), draw.values((len(places), *src.shape[1:])))


def random(draw):
    function, offset = draw.choice([tw.random_uniform, tw.random_normal]), draw.randint(0, 9)
    operands = draw.values(_some_shape(draw)), draw.whole((), 0, 1 << 30, "i8")
    return _numpy_case(lambda x, seed: x + function(x.shape, seed, offset), *operands)


def cond(draw):
    operands = draw.values(_some_shape(draw)), draw.whole((), 0, 1, bool)
    return _numpy_case(lambda x, flag: tw.cond(flag, tw.softmax, lambda x: tw.tanh(x[::-1]), x), *operands)


def while_loop(draw):
    def function(x, turns):
        return tw.while_loop(lambda s: s[0] < turns, lambda s: (s[0] + 1, tw.tanh(s[1][::-1] + x)), (0, x))

    return _numpy_case(function, draw.values(_some_shape(draw)), draw.whole((), 0, 3, "i8"))


def fused_convolutions(draw):
    channels, height, width = draw.size(32), draw.size(16) + 2, draw.size(16) + 2

    def function(x, first, second, scale, **out):
        y = tw.tanh(tw.conv(tw.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), first) / channels)
        y = tw.batch_norm(tw.conv(y, second, padding=1, groups=channels), scale, mean=scale, variance=tw.sigmoid(scale))
        return tw.pool(tw.concat([y + x, y[:, ::-2]], 1), "avg_exclude_padding", 2, padding=1, **out)

    shapes = (2, channels, height, width), (channels, channels, 3, 3), (channels, 1, 3, 3), (channels,)
    return _case(function, *map(draw.values, shapes), free=(0, 2, 3))


def fused_transformer(draw):
    tokens, heads, size = draw.size(48), draw.randint(1, 3), draw.size(32)

    def function(x, weights, scale, **out):
        parts = (tw.rms_norm(x, scale) @ weights / size).reshape(x.shape[0], 3, heads, size).transpose(1, 2, 0, 3)
        mixed = tw.softmax(parts[0] @ parts[1].transpose(0, 2, 1) / size) @ parts[2]
        return tw.layer_norm(tw.gelu(mixed.transpose(1, 0, 2).reshape(x.shape)) + x, scale, eps=0.25, **out)

    width = heads * size
    return _case(function, *map(draw.values, [(tokens, width), (width, 3 * width), (width,)]))


def _backward(generator):
    def case(draw):
        while True:
            function, operands, *_ = generator(draw)
            results = tw.compile(function, *operands, engine="reference").outputs
            if all(desc.dtype.is_float for desc in leaves(results).values()):
                break

        def gradients(diffs, *operands):
            return tw.vjp(function, *operands)[1](diffs if len(diffs) > 1 else diffs[0])

        return Case(gradients, [map_leaves(lambda desc, _: draw.values(desc.shape), results), *operands], (), False)

    return case


_FORWARD_ONLY = [
    *(compressed_weights, integer_product, quantize, dequantize, grouped, sparse_product),
    *(top_k, scan, compaction, searchsorted, suppression, random, while_loop),
]
_DIFFERENTIABLE = {name: _of_problem(generator) for name, generator in problems.GENERATORS.items()} | {
    generator.__name__: generator
    for generator in [
        *(deconv, winograd, attention, rnn, norm, lrn, reduce, resample, shuffle, concat, sum_of_arrays, pad),
        *(cumsum, broadcast, elements, dropout, fused_convolutions, fused_transformer),
        *(sort, fft, indexed_read, indexed_write, cond),
    ]
}
CASES = {
    **_DIFFERENTIABLE,
    **{generator.__name__: generator for generator in _FORWARD_ONLY},
    **{f"{name}_backward": _backward(generator) for name, generator in _DIFFERENTIABLE.items()},
}


def drawn(kind, seed):
    """A case, its expected results in a list, and the source of further choices."""
    draw = Draw(f"{kind} {seed}")
    draw.dtype = numpy_type(draw.choice(["f32", "f32", "f32", "bf16", "bf16", "f16", "f64"]))
    case = CASES[kind](draw)
    return case, [*map(np.asarray, leaves(reference(case.function, *case.operands)).values())], draw


def assert_close(results, expected, draw):
    for got, wanted in zip(map(np.asarray, results), expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        largest = abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=largest * (0.05 if draw.dtype.itemsize == 2 else 0.001))

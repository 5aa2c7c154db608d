"""Random small graphs that mix symbolic sizes, sizes from the data, branches and loops. All values stay whole."""

import itertools
import random

import numpy as np

from tests.frontends.onnx.models import model, node
from tests.support import required

END = 2**63 - 1


class Graph:
    """Its arrays all have one rank, and its sizes are vectors of one int64. It may read those around it."""

    def __init__(self, rng, rank, arrays, sizes, constants, numbers, depth=0):
        self.rng, self.rank, self.arrays, self.sizes, self.depth = rng, rank, [*arrays], [*sizes], depth
        self.constants, self.numbers, self.nodes = constants, numbers, []

    def name(self):
        return f"v{next(self.numbers)}"

    def named(self, x):
        if not isinstance(x, str):
            self.constants[name := self.name()] = np.asarray(x)
        return x if isinstance(x, str) else name

    def __call__(self, kind, *inputs, outputs=1, **attributes):
        names = [self.name() for _ in range(outputs)]
        self.nodes.append(node(kind, ",".join(map(self.named, inputs)), ",".join(names), **attributes))
        return names[0] if outputs == 1 else names

    def pick(self, *choices):
        return self.rng.choice(choices)

    def array(self):
        return self.rng.choice(self.arrays[-3:] if self.rng.random() < 0.7 else self.arrays)

    def axis(self):
        return self.rng.randrange(self.rank)

    def extent(self, x, axis):
        return self("Gather", self("Shape", x), [axis])

    def vector(self, parts):
        return self("Concat", *parts, axis=0)

    def scalar(self, x):
        return self("Squeeze", x, [0])

    def total(self, x):
        return self("ReduceSum", self("Reshape", x, [-1]))

    def along(self, x, axis):
        return self("Reshape", x, [-1 if n == axis else 1 for n in range(self.rank)])

    def size(self, depth=2):
        """It may be negative."""
        match self.rng.randrange(14 if depth else 6):
            case 0:
                return self.named([self.rng.randint(-2, 3)])
            case 1 | 2 | 3:
                return self.extent(self.array(), self.axis())
            case 4:
                return self.rng.choice(self.sizes)
            case 5:
                return self("Cast", self.total(self("Sign", self.array())), to=7)
            case 6 | 7:
                return self(
                    self.pick("Add", "Sub", "Sub", "Mul", "Min", "Max"), self.size(depth - 1), self.size(depth - 1)
                )
            case 8:
                narrow = self("Cast", self.size(depth - 1), to=6)
                return self("Cast", self(self.pick("Div", "Mod", "Sub"), narrow, np.int32([self.pick(2, 3, -2)])), to=7)
            case 9:
                scale = np.float32([self.pick(0.5, 1.5, 3, 0.3)])
                scaled = self(self.pick("Mul", "Div", "Sub"), self("Cast", self.size(depth - 1), to=1), scale)
                return self("Cast", self(self.pick("Floor", "Ceil", "Identity"), scaled), to=7)
            case 10:
                return self("Where", self.flag(depth - 1), self.size(depth - 1), self.size(depth - 1))
            case 11:
                return self(self.pick("ReduceMin", "ReduceMax", "ReduceSum"), self("Shape", self.array()))
            case 12:
                return self("Clip", self.size(depth - 1), self.pick(1, -END), self.pick(3, END))
        return self(self.pick("Neg", "Abs"), self.size(depth - 1))

    def count(self, least=0):
        """A small size."""
        if self.rng.random() < 0.3:
            return self("Add", self("Mod", self.size(1), [3]), [least])
        return self("Max", self("Min", self.size(1), [4]), [least])

    def flag(self, depth=1):
        return self(self.pick("Equal", "Less", "GreaterOrEqual"), self.size(depth), self.size(0))

    def grow(self, steps):
        for _ in range(steps):
            step = self.rng.choice(STEPS + CONTROL * 2 * (self.depth < 2))
            self.arrays.append(step(self, self.array(), self.axis()))
        return self.arrays[-1]

    def inner(self, arrays=(), sizes=()):
        known = [*self.arrays, *arrays], [*self.sizes, *sizes, *sizes]
        return Graph(self.rng, self.rank, *known, self.constants, self.numbers, self.depth + 1)

    def closed(self, outputs, inputs=None):
        names = ",".join([self("Identity", name) for name in outputs])
        return model(self.nodes, inputs or {}, outputs=names).graph


def sliced(g, x, axis):
    start, stop = (g.size() if g.rng.random() < 0.6 else [g.pick(0, 1, -1, n)] for n in (-2, END))
    stop, step = g.pick(stop, stop, g("Add", start, [g.pick(1, 2)])), g.pick(1, 1, 1, 2, -1, -2)
    return g("Slice", x, start, [-END] if stop == [END] and step < 0 else stop, [axis], [step])


def padded(g, x, axis):
    cut = g("Neg", g("Min", g.extent(x, axis), [1]))
    return g("Pad", x, g.vector([g.count(), g.pick(cut, [1], g.count())]), np.float32(2), [axis])


def joined(g, x, axis):
    return g("Concat", x, g("Neg", g.pick(sliced, kept, best)(g, x, axis)), axis=axis)


def tiled(g, x, axis):
    return g("Tile", x, g.vector([g.count() if n == axis else [1] for n in range(g.rank)]))


def transposed(g, x, _):
    return g("Transpose", x, perm=g.rng.sample(range(g.rank), g.rank))


def combined(g, x, _):
    """With another array, where the two overlap or one has a size of 1."""
    y = g.array()
    own, other = g("Shape", x), g("Shape", y)
    least = g("Min", own, other)
    stops = [g("Where", g("Equal", b, [1]), a, least) for a, b in ((own, other), (other, own))]
    stops = [g("Max", stop, g("Min", a, [1])) for stop, a in zip(stops, (own, other))] if g.pick(0, 1) else [least] * 2
    return g(g.pick("Add", "Max"), *(g("Slice", a, [0] * g.rank, stop) for a, stop in zip((x, y), stops)))


def stretched(g, x, axis):
    return g("Sub", x, g.pick("row", g("ReduceSum", x, [axis])))


def reshaped(g, x, axis):
    sizes = [g.extent(x, n) for n in g.rng.sample(range(g.rank), g.rank)]
    if g.pick(0, 1):
        return g("Reshape", x, g.vector(sizes), allowzero=1)
    return g("Reshape", x, g.vector([[-1] if n == axis else g.pick(size, [1]) for n, size in enumerate(sizes)]))


def expanded(g, x, axis):
    return g("Expand", g("ReduceSum", x, [axis]), g.vector([g.count() if n == axis else [1] for n in range(g.rank)]))


def counted(g, x, axis):
    ramp = g("Range", g.scalar(g.count()), g.scalar(g("Min", g.size(), [6])), g.pick(1, 2))
    return g("Add", g("ReduceSum", x, [axis]), g.along(g("Cast", ramp, to=1), axis))


def kept(g, x, axis):
    sums = g("ReduceSum", x, np.int64([n for n in range(g.rank) if n != axis]), keepdims=0, noop_with_empty_axes=1)
    wanted = g("Greater", sums, np.float32(0))
    if g.pick(0, 1):
        return g("Compress", x, wanted, axis=axis)
    return g("Gather", x, g.scalar(g("NonZero", wanted)), axis=axis)


def best(g, x, axis):
    return g("TopK", x, g("Min", g.count(), g.extent(x, axis)), axis=axis, outputs=2)[0]


def halved(g, x, axis):
    first = g("Min", g.count(), extent := g.extent(x, axis))
    return g.pick(*g("Split", x, g.vector([first, g("Sub", extent, first)]), axis=axis, outputs=2))


def chunked(g, x, axis):
    parts = g("SplitToSequence", g("Pad", x, [0] * g.rank + [1] * g.rank), g.scalar(g.count(2)), axis=axis)
    return g("SequenceAt", parts, g.pick(0, -1))


def squeezed(g, x, axis):
    """Its rank depends on a size for a while."""
    first, second = g.inner(), g.inner()
    ways = {"then_branch": first.closed([first("Squeeze", x, [axis])]), "else_branch": second.closed([x])}
    either = g("If", g("Equal", g.extent(x, axis), [1]), **ways)
    return g("Reshape", g("Neg", either), g("Shape", x), allowzero=1)


def multiplied(g, x, _):
    other = g("Transpose", x, perm=[*range(g.rank - 2), g.rank - 1, g.rank - 2]) if g.rank > 1 else x
    return g("MatMul", g("Sign", x), g("Sign", other)) if g.rank > 1 else g("Mul", g("Sign", x), other)


def filled(g, x, _):
    return g("Add", g("ConstantOfShape", g.vector([g.count() for _ in range(g.rank)])), g.total(x))


def summed(g, x, axis):
    return g("CumSum", x, axis)


def branch(g, *_):
    def way():
        inner = g.inner()
        return inner.closed([inner.grow(g.rng.randrange(3)), inner.size(1)])

    y, size = g("If", g.flag(), then_branch=way(), else_branch=way(), outputs=2)
    g.sizes.append(size)
    return y


def _bounded(g, x):
    """Or the state of a loop might outgrow the memory."""
    return g("Clip", g("Slice", x, [0] * g.rank, [7] * g.rank), np.float32(-9), np.float32(9))


def loop(g, x, axis):
    turn, go, state, twin, size = (g.name() for _ in range(5))
    inner = g.inner([twin, state], [size])
    inner.sizes += [inner("Unsqueeze", turn, [0])] * 2
    y = _bounded(inner, inner.grow(g.pick(1, 2)))
    goes_on = g.pick(go, inner.scalar(inner.flag()))
    item = g.pick(inner.total(y), inner("Add", g.array(), inner.total(y)))
    inputs = {turn: ("i8", []), go: (bool, []), size: ("i8", [1])} | dict.fromkeys(
        (state, twin), ("f4", [None] * g.rank)
    )
    body = inner.closed([goes_on, inner.count(), y, g.pick(y, state, twin, inner("Neg", y)), item], inputs)
    given = g.scalar(g.count()), g.pick(True, "", g.scalar(g.flag())), g.size(0), x, g.pick(x, g.array())
    size, y, other, items = g("Loop", *given, body=body, outputs=4)
    g.sizes.append(size)
    g.arrays += [other, g.along(items, axis)]
    return y


def listed(g, x, axis):
    """A loop that appends to a sequence, in each turn or only in some."""
    turn, go, state = (g.name() for _ in range(3))
    is_flat, inner = g.pick(True, False), g.inner()
    inner.sizes += [inner("Unsqueeze", turn, [0])] * 2

    def appended(own, count):
        y = _bounded(own, own.grow(count))
        return own("SequenceInsert", state, own.along(y, axis) if is_flat else y)

    def way(count):
        own = inner.inner()
        return own.closed([state if count is None else appended(own, count)])

    if g.pick(0, 1):
        inner.arrays.append(inner("SequenceAt", state, -1))
    if g.pick(0, 1):
        longer = inner("If", inner.flag(), then_branch=way(g.pick(0, 1)), else_branch=way(g.pick(None, 0)))
    else:
        longer = appended(inner, g.pick(0, 1))
    body = inner.closed([go, longer], {turn: ("i8", []), go: (bool, [])})
    body.input.append(required("onnx").helper.make_tensor_sequence_value_info(state, 1, None))
    first = g("SequenceConstruct", g.along(x, axis) if is_flat else x)
    items = g("Loop", g.pick(2, g.scalar(g.count()), g.scalar(g.count())), True, first, body=body)
    if g.pick(0, 1):
        items = g("SequenceInsert", items, g("SequenceAt", first, 0), g.pick(0, 1, -1))
        items = g("SequenceErase", items, g.pick(0, 1, -1, ""))
    if is_flat:
        return g("ConcatFromSequence", items, axis=axis)
    return g("SequenceAt", items, g("Mod", g.scalar(g.size(1)), g("SequenceLength", items)))


def scan(g, x, axis):
    state, row = g.name(), g.name()
    inner = g.inner()
    inner.arrays += [inner("Unsqueeze", row, [axis])] * 2
    total = inner("Add", state, inner.total(_bounded(inner, inner.grow(g.pick(0, 1, 2)))))
    inputs = {state: ("f4", [1]), row: ("f4", [None] * (g.rank - 1))}
    body = inner.closed([total, inner("Add", row, inner.scalar(total))], inputs)
    ways = {"scan_input_axes": [axis], "scan_output_axes": [g.axis()], "scan_input_directions": [g.pick(0, 1)]}
    longer = g("Pad", x, [0] * g.rank + [1] * g.rank)  # ONNX Runtime cannot scan nothing
    return g("Scan", np.float32([0]), longer, body=body, num_scan_inputs=1, outputs=2, **ways)[1]


STEPS = [sliced, sliced, padded, joined, tiled, transposed, combined, stretched, reshaped]
STEPS += [expanded, counted, kept, best, halved, chunked, multiplied, squeezed, filled, summed]
CONTROL = [branch, loop, loop, listed, scan]


def random_model(seed, steps=3):
    """A model, and feeds of several sizes."""
    rng, data = random.Random(seed), np.random.default_rng(seed)
    rank = rng.choice([1, 2, 2, 3])
    g = Graph(rng, rank, ["a", "b"], ["k"], {}, itertools.count())
    g.grow(rng.randint(1, steps))
    outputs = ",".join([g("Identity", name) for name in (*g.arrays[2:], g.size())])
    shapes = {"a": ["?"] * rank, "b": [rng.choice(["?", "?", 1, 3]) for _ in range(rank)], "row": ["?"]}
    inputs = {name: ("f4", shape) for name, shape in shapes.items()} | {"k": ("i8", [1])}

    def feeds(*sizes):
        own = {name: [rng.choice(sizes) if n == "?" else n for n in shape] for name, shape in shapes.items()}
        own["row"] = [rng.choice([1, 1, own["a"][-1]])]
        arrays = {name: data.integers(-3, 4, shape).astype("f4") for name, shape in own.items()}
        return arrays | {"k": data.integers(-2, 5, 1)}

    all_sizes = (2, 3), (1,), (0, 1, 2), (4, 5), (1, 2, 3), (0, 3), (1, 4)
    return model(g.nodes, inputs, g.constants, outputs), [feeds(*sizes) for sizes in all_sizes]

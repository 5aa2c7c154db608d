"""Attention as people and exporters spell it out, in seeded random ways."""

import operator

import numpy as np

import tilewright as tw

INF = np.inf


def transposed(x):
    return x.transpose(*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2)


class Spelling:
    """A function of (query, key, value, others), whose first three are (batch, heads, tokens, size)."""

    def __init__(self, seed, differentiable=False):
        self.rng = rng = np.random.default_rng([seed, differentiable])
        self.batch, self.groups, self.sharing = (int(n) for n in rng.integers(1, 4, 3))
        self.queries, self.keys = int(rng.choice([1, 2, 7, 33, 70])), int(rng.choice([2, 7, 33, 70]))
        size, width = (int(n) for n in rng.choice([1, 5, 16, 40], 2))
        self.scores = (self.batch, self.groups * self.sharing, self.queries, self.keys)
        shapes = [(*self.scores[:3], size), *((self.batch, self.groups, self.keys, n) for n in (size, width))]
        self.arrays, self.others = [self.normal(*shape) for shape in shapes], []
        self.heads = self.pick(self.by_broadcasting, self.by_repeating, self.as_more_rows, self.as_one_batch)
        self.inf_as_zero, self.has_mask = differentiable or self.pick(False, True), False
        self.swaps, self.copies = rng.random(2) < 0.3, rng.random(3) < 0.3
        kinds = self.scale, self.cap, self.bias, self.padding, self.causal, self.causal, self.detour
        self.on_scores = [self.pick(*kinds)() for _ in range(rng.integers(4))]
        kinds = (self.dropout, self.detour, *[self.gate, self.quantization] * (not differentiable))
        self.on_probabilities = [self.pick(*kinds)() for _ in range(rng.integers(2 if differentiable else 3))]

    def __call__(self, query, key, value, others):
        operands = query, key, value
        query, key, value = (self.from_tokens_first(x) if copies else x for x, copies in zip(operands, self.copies))
        [query, key, value], shape = self.heads(query, key, value), query.shape
        scores = transposed(key @ transposed(query)) if self.swaps[0] else query @ transposed(key)
        x = scores.reshape(self.scores)
        for step in self.on_scores:
            x = step(x, others)
        x = tw.softmax(x, inf_as_zero=self.inf_as_zero)
        for step in self.on_probabilities:
            x = step(x, others)
        x = x.reshape(scores.shape)
        return (transposed(transposed(value) @ transposed(x)) if self.swaps[1] else x @ value).reshape(*shape[:3], -1)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def operand(self, array):
        """Read from the inputs, or closed over."""
        if self.pick(True, False):
            return lambda _: array
        self.others.append(array)
        return operator.itemgetter(len(self.others) - 1)

    def some_shape(self):
        return tuple(self.pick(1, n) for n in self.scores)[self.rng.integers(4) :]

    @staticmethod
    def from_tokens_first(x):
        return tw.reorder(x.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)

    # Which queries share keys and values.

    def by_broadcasting(self, query, key, value):
        return query.reshape(self.batch, self.groups, -1, *query.shape[2:]), key[:, :, None], value[:, :, None]

    def by_repeating(self, query, key, value):
        def repeated(x):
            return (x[:, :, None] * np.ones((self.sharing, 1, 1), np.float32)).reshape(self.batch, -1, *x.shape[2:])

        return query, repeated(key), repeated(value)

    def as_more_rows(self, query, key, value):
        return query.reshape(self.batch, self.groups, -1, query.shape[-1]), key, value

    def as_one_batch(self, *operands):
        return [x.reshape(-1, *x.shape[2:]) for x in self.by_repeating(*operands)]

    # Steps.

    def scale(self):
        factor = self.operand(np.full(self.pick((), (1,)), self.pick(0.3, -0.4), np.float32))
        ways = lambda x, o: x * factor(o), lambda x, o: factor(o) * x, lambda x, o: x / (1 / factor(o))
        if self.has_mask:  # a negative factor would turn -inf round
            return lambda x, _: x / 3
        return self.pick(*ways, lambda x, _: tw.eltwise(x, "linear", 0.3))

    def cap(self):
        return self.pick(lambda x, _: tw.tanh(x / 2) * 2, lambda x, _: tw.eltwise(x, "linear", 0.5, post=["tanh"]))

    def bias(self):
        bias = self.operand(self.normal(*self.some_shape()))
        return self.pick(lambda x, o: x + bias(o), lambda x, o: bias(o) + x, lambda x, o: x - tw.relu(bias(o)))

    def masking(self, seen):
        self.has_mask = True
        fill = self.pick(lambda _: -INF, self.operand(np.float32([self.pick(-INF, -INF, -1e9, -2)])))
        return self.pick(
            lambda x, o: tw.select(seen(o), x, fill(o)),
            lambda x, o: tw.select(tw.binary(seen(o), 0, "eq"), fill(o), x),
            lambda x, o: x + tw.select(seen(o), 0.0, -INF),
        )

    def padding(self):
        return self.masking(self.operand(self.rng.random(self.some_shape()) < 0.7))

    def causal(self):
        queries, keys = self.scores[2:]
        reach = self.pick(0, 0, keys - queries, -1, 3)
        given, table = self.operand(np.array(reach, np.int32)), np.tri(queries + 2, keys + 3, reach + 1, bool)
        return self.masking(
            self.pick(
                lambda o: tw.iota(self.scores, -2) + given(o) >= tw.iota(self.scores, -1),
                lambda _: tw.iota(keys, 0) - tw.iota(queries, 0)[:, None] < reach + 1,
                lambda _: ~(tw.iota((1, keys), 1) > np.arange(reach, queries + reach)[:, None]),
                lambda _: np.tri(queries, keys, reach, bool),
                lambda _: tw.reorder(table)[1 : queries + 1, 2 : keys + 2],
                lambda _: np.tri(queries, keys, reach, bool) & ~np.tri(queries, keys, reach - 5, bool),
                lambda _: tw.iota((queries, 1), 0) <= tw.iota(keys, 0),  # the other triangle
            )
        )

    def detour(self):
        order = self.rng.permutation(4)
        return lambda x, _: (
            tw.reorder(x.transpose(*order)).reshape(-1).reshape(x.transpose(*order).shape).transpose(*np.argsort(order))
        )

    def dropout(self):
        self.inf_as_zero |= self.keys < 16  # or it might drop every NaN of a row, and the kernel would still give NaN
        return lambda x, _: tw.eltwise(x, "linear", dropout=tw.Dropout(0.25, 7, 3))

    def gate(self):
        gate = self.operand(self.normal(*self.some_shape()))
        return self.pick(lambda x, o: x * gate(o), lambda x, o: x + gate(o), lambda x, o: tw.select(gate(o) > 0, x, 0))

    def quantization(self):
        return lambda x, _: tw.dequantize(tw.quantize(x, "u8", scale=0.137))


class Lookalike:
    """Graphs near attention and its gradient, on cubes, so that every mix-up of axes or operands has a valid shape."""

    def __init__(self, seed):
        self.seed = seed
        self.arrays = list(np.random.default_rng(seed).standard_normal((5, 4, 4, 4)))

    def __call__(self, *inputs):
        self.rng, self.inputs, self.seen = np.random.default_rng(self.seed), inputs, list(inputs)
        query, key, value, diff, other = inputs
        kind, self.may_write = self.rng.integers(3), True
        if kind == 0:
            results = [self.forward(query, key, value, other)]
        elif kind == 1:
            self.may_write = False
            result, backward = tw.vjp(self.forward, query, key, value, other)
            results = [result, *backward(diff)]
        else:
            results = self.backward(query, key, value, diff, other)
        results = [x for x in results if self.rng.random() < 0.8] or results
        return tuple(self.astray(x) * 1 for x in results)

    def astray(self, x):
        """Mostly `x` itself."""
        self.seen.append(x)
        other, order = self.seen[self.rng.integers(len(self.seen))], self.rng.permutation(3)
        if self.rng.random() < 0.88 or x.shape != (4, 4, 4):
            return x
        if self.may_write and self.rng.random() < 0.2:
            self.inputs[self.rng.integers(5)][1] = other[2]
            return x
        ways = [
            lambda: other,
            lambda: x + other,
            lambda: x * other[:1],
            lambda: x.transpose(*order),
            lambda: x.reshape(2, 2, 2, 2, 2, 2).transpose(*self.rng.permutation(6)).reshape(4, 4, 4),
            lambda: x.reshape(8, 8).T.reshape(4, 4, 4),
            lambda: tw.tanh(x) * 2,
            lambda: tw.select(tw.iota(x.shape, order[0]) >= tw.iota(x.shape, order[1]), x, 0),
            lambda: tw.eltwise(x, "linear", dropout=tw.Dropout(0.3, int(order[0]))),
            lambda: x - tw.reduce(other, "sum", order[0], keepdims=True),
        ]
        return ways[self.rng.integers(len(ways))]()

    def product(self, a, b):
        a, b = self.astray(a), self.astray(b)
        return self.astray(transposed(transposed(b) @ transposed(a)) if self.rng.random() < 0.3 else a @ b)

    def scores(self, query, key, bias):
        scores = self.astray(self.product(query, transposed(key)) * 0.5 + bias)
        axes = self.rng.permutation(3) if self.rng.random() < 0.3 else (1, 2)
        seen = tw.iota(scores.shape, axes[0]) >= tw.iota(scores.shape, axes[1])
        return tw.select(seen, scores, -INF) if self.rng.random() < 0.5 else scores

    def forward(self, query, key, value, bias):
        axis = self.rng.choice([0, 1, 2, 2, 2, 2])
        return self.product(tw.softmax(self.scores(query, key, bias), axis, inf_as_zero=True), value)

    def backward(self, query, key, value, diff, other):
        p = self.astray(tw.eltwise(self.scores(query, key, other) - other[:, :, :1], "exp"))
        diff_scores = self.astray(p * (self.product(diff, transposed(value)) - other[:, :, 1:2]))
        diff_product = self.astray(diff_scores * 0.5)
        return [
            diff_scores,
            *map(self.product, (transposed(p), diff_product, transposed(diff_product)), (diff, key, query)),
        ]

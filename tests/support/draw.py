"""Seeded choices of sizes and values."""

import math
import random

import numpy as np

import tilewright as tw

# Vector widths, register tiles and cache blocks are all among these or their multiples.
EDGES = (2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048)


class Draw(random.Random):
    def __init__(self, seed, dtype="f32"):
        super().__init__(seed)
        self.dtype = tw.Desc((), dtype).dtype.numpy

    def chance(self, probability):
        return self.random() < probability

    def permutation(self, count):
        return self.sample(range(count), count)

    def size(self, limit):
        """At an edge or next to one, or else very small."""
        if self.chance(0.15):
            return self.randint(1, 3)
        return self.choice([edge for edge in EDGES if edge <= limit]) + self.randint(-1, 1)

    def sizes(self, *limits, budget):
        while math.prod(sizes := tuple(map(self.size, limits))) > budget:
            pass
        return sizes

    def shape(self, least_rank=0):
        rank = self.randint(least_rank, 5)
        return self.sizes(*[2048 if rank < 3 else 64] * rank, budget=60_000)

    def stretching(self, shape):
        """A shape that broadcasts to `shape`."""
        if self.chance(0.3):
            return tuple(shape)
        return tuple(self.choice([1, size]) for size in shape[self.choice([0, self.randint(0, len(shape))]) :])

    def generator(self):
        return np.random.default_rng(self.getrandbits(64))

    def values(self, shape):
        """Normally distributed. Now and then an axis repeats, with a stride of 0."""
        distinct = [1 if self.chance(0.03) else size for size in shape]
        return np.broadcast_to(self.generator().standard_normal(distinct).astype(self.dtype), shape)

    def whole(self, shape, low, high, dtype=None):
        return np.asarray(self.generator().integers(low, high, shape, endpoint=True)).astype(dtype or self.dtype)

    def tag(self, rank, blocked):
        """A format tag."""
        letters = ["abcdefghijkl"[axis] for axis in self.permutation(rank)]
        split = self.choices(letters, k=self.randint(1, 3)) if blocked and rank else []
        blocks = "".join(f"{self.choice([2, 3, 4, 8, 16][: 6 - len(split)])}{letter}" for letter in split)
        return "".join(letter.upper() if letter in split else letter for letter in letters) + blocks

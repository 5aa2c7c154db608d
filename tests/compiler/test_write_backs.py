"""Copies that are changed and then written back over an input, against NumPy."""

import random

import numpy as np

import tilewright as tw

STEPS = """
    a = x.copy()
    a = a.copy()
    a = y.copy()
    b = x[1].copy()
    b = a[1].copy()
    b = y[1].copy()
    a[i] = y[:2]
    a[i] = x[2:]
    a[1:] = x[:-1]
    a[0] += 1
    b[i] = 7
    b[1:] = b[:-1]
    a[1] = b
    a[2] = b
    x[1] = b
    x[2] = b
    x[...] = a
    y[...] = a
    x[3] += 1
    seen.append(x * 2)
    seen.append(a * 2)
    seen.append(b * 2)
    seen.append(a)
"""
USUAL = "b = x[1].copy()", "b[i] = 7", "a = x.copy()", "a[1] = b", "a = a.copy()", "a[i] = y[:2]", "x[...] = a"


def test_a_write_back_means_what_it_does_in_numpy(seed):
    chance, lines = random.Random(seed), [*USUAL]
    for step in chance.choices(STEPS.split("\n")[1:-1], k=seed % 4):
        lines.insert(chance.randrange(len(lines) + 1), step.strip())
    text = "\n".join(["seen, a, b = [], y * 3, y[0] * 5", *lines])

    def function(x, y, i):
        exec(text, names := {"x": x, "y": y, "i": i})
        return names["seen"]

    def run(function):
        x, y = np.arange(32, dtype=np.float32).reshape(2, 4, 4)
        return *function(x, y, np.array([3, 1])), x, y

    matrix = tw.Desc((4, 4), "f32")
    program = tw.compile(function, matrix, matrix, tw.Desc((2,), "s64"))
    np.testing.assert_equal(run(program), run(function), text)

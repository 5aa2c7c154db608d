"""The examples that sample, detect and generate: against plain NumPy, and exported."""

import inspect

import detect
import generate
import numpy as np
import pytest
import sample

import tilewright as tw
from tests.export.support import exported, harness, run, write_calls
from tests.support import assert_same
from tilewright.core.tree import leaves


def sampled(logits, temperature, top_p, seed):
    tokens = []
    for row, draw in zip(np.float64(logits), tw.random_uniform((len(logits),), seed)):
        order = np.argsort(-row, kind="stable")[: sample.TOP_K]
        totals = np.cumsum(np.exp(row[order] / temperature))
        count = np.searchsorted(totals, top_p * totals[-1]) + 1
        tokens.append(order[np.searchsorted(totals, draw * totals[count - 1])])
    return np.array(tokens, np.int64)


def overlap(a, b):
    shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
    return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)


def detected(predictions, least_score):
    centres, sides, all_scores = np.split(predictions, [2, 4], axis=1)
    boxes = np.hstack([centres - sides / 2, centres + sides / 2])
    scores, classes, kept = all_scores.max(1), all_scores.argmax(1), []
    for n in np.argsort(-scores, kind="stable"):
        rivals = (boxes[other] for other in kept if classes[other] == classes[n])
        if scores[n] > least_score and all(overlap(boxes[n], box) <= detect.OVERLAP for box in rivals):
            kept.append(n)
    return boxes[kept], scores[kept], classes[kept]


def generated(prompt, limit):
    """With no cache."""
    tokens = [*prompt]
    while len(tokens) < limit and tokens[-1] != generate.END:
        x = np.float64(generate.EMBEDDINGS[tokens] + generate.PLACES[: len(tokens)])
        queries, keys, values = np.split(x @ generate.PROJECTIONS, 3, axis=1)
        weights = np.exp(keys @ queries[-1] / generate.WIDTH**0.5)
        tokens.append(np.argmax((x[-1] + weights @ values / weights.sum()) @ generate.READOUT))
    return np.array(tokens)


def sampling(rng):
    settings = [(9, 0.7, 0.9, 1), (9, 2.0, 0.5, 2**40), (1, 1.0, 1.0, 3), (0, 1.0, 0.9, 4), (5, 1.0, 1e-6, 5)]
    calls = [[rng.standard_normal((batch, 1000), np.float32) * 3, *others] for batch, *others in settings]
    return sample.compiled(1000), sampled, calls


def detecting(rng):
    settings = (900, 40, 0.25), (900, 3, 0.01), (50, 3, 2.0), (1, 1, 0.0), (0, 1, 0.25)
    return detect.compiled(), detected, [[detect.made_up_predictions(rng, *sizes), low] for *sizes, low in settings]


def generating(rng):
    settings = (3, 64), (1, 64), (8, 64), (4, 9), (1, 1), (64, 64)
    return generate.compiled(), generated, [[rng.integers(1, generate.VOCABULARY, n), limit] for n, limit in settings]


@pytest.fixture(scope="module", params=[sampling, detecting, generating], ids=lambda make: make.__name__)
def example(request):
    """A program, its oracle, and the arguments of some calls."""
    return request.param(np.random.default_rng(0))


def check(program, oracle, calls):
    for arguments in calls:
        results = (leaves(function(*arguments)).values() for function in (program, oracle))
        for got, expected in zip(*results, strict=True):
            assert_same(got, expected)


def test_each_agrees_with_numpy(example):
    check(*example)


@pytest.mark.further
def test_each_works_exported_from_python_and_from_c(example, tmp_path):
    program, oracle, calls = example
    check(tw.load(exported(program, tmp_path)), oracle, calls)
    write_calls(tmp_path, program, calls)
    run(*harness(tmp_path))


def test_generation_stops_at_the_end_token_or_at_the_limit():
    lasts = [generated([token], 20)[-1] for token in range(1, generate.VOCABULARY)]
    assert generate.END in lasts and any(last != generate.END for last in lasts)


@pytest.mark.parametrize("function", [sample.sample, detect.detect, generate.generate])
def test_each_is_under_20_lines(function):
    assert len(inspect.getsourcelines(function)[0]) < 20


@pytest.mark.further
@pytest.mark.parametrize("module, lines", [(sample, 3), (detect, 5), (generate, 3)])
def test_each_runs_as_a_script(module, lines, capsys):
    module.main()
    assert len(capsys.readouterr().out.splitlines()) == lines

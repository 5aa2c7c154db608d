"""Non-maximum suppression, against the greedy rule written out."""

import pickle

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, f32, refused


def greedy(boxes, scores, threshold, least=None, most=None):
    """As torchvision computes it."""
    (x1, y1, x2, y2), is_gone, kept = boxes.T, np.zeros(len(boxes), bool), []
    with np.errstate(all="ignore"):
        areas = (x2 - x1) * (y2 - y1)
        for i in sorted(range(len(boxes)), key=lambda i: (0, 0) if np.isnan(scores[i]) else (1, -scores[i])):
            if not is_gone[i] and (least is None or scores[i] > least):
                kept.append(i)
                width = np.maximum(np.minimum(x2, x2[i]) - np.maximum(x1, x1[i]), 0)
                shared = width * np.maximum(np.minimum(y2, y2[i]) - np.maximum(y1, y1[i]), 0)
                is_gone |= shared / (areas[i] + areas - shared) > threshold
    return np.int64(kept[:most])


def scene(rng, kind, n):
    centres, sides = rng.uniform(-150, 150, (n, 2)), rng.uniform(4, 40, (n, 2))
    if kind == "clustered":
        owner = rng.integers(0, max(n // 30, 1), n)
        centres, sides = centres[owner] + rng.normal(0, 3, (n, 2)), sides[owner] * rng.uniform(0.7, 1.4, (n, 2))
    elif kind == "every scale":
        scale = 2 ** rng.uniform(-12, 12, (n, 1))
        centres, sides = centres * scale / 20, sides * scale
    elif kind == "thin":
        sides = 2 ** rng.uniform(-2, 9, (n, 2))
    elif kind == "whole":  # many ratios equal the threshold
        centres, sides = rng.integers(0, 12, (n, 2)), 2 * rng.integers(1, 6, (n, 2))
    elif kind == "far":  # a side is a few ulp
        centres, sides = 2.0**24 + centres / 4, sides / 4
    boxes = np.hstack([centres - sides / 2, centres + sides / 2])
    if kind == "odd":
        is_odd = rng.random((n, 4)) < 0.1
        boxes[is_odd] = rng.choice([np.nan, np.inf, -np.inf, 0, 3e38, -3e38], is_odd.sum())
    scores = rng.integers(-20, 100, n) / 100
    return np.float32(boxes), np.float32(np.where(rng.random(n) < 0.01, np.nan, scores))


def _limited(boxes, scores, threshold, least, most):
    return tw.non_max_suppression(boxes, scores, threshold, score_threshold=least, max_count=most)


@pytest.mark.parametrize("engine", ["cpu", "reference"])
def test_it_is_the_greedy_rule(engine):
    def function(boxes, scores, threshold, least, most):
        return tw.non_max_suppression(boxes, scores, threshold), _limited(boxes, scores, threshold, least, most)

    program = tw.compile(function, f32("n", 4), f32("n"), 0.5, 0.25, 1, engine=engine)
    program, rng = pickle.loads(pickle.dumps(program)), np.random.default_rng(0)
    for kind in "scattered", "clustered", "every scale", "thin", "whole", "far", "odd":
        for n, threshold in (0, 0.5), (1, 0.5), (33, 1.0), (300, 0.0), (300, 0.1), (400, 0.5), (300, 0.7):
            arguments = *scene(rng, kind, n), threshold, 0.25, int(rng.integers(0, 40))
            every, some = program(*arguments)
            assert_same(every, greedy(*arguments[:3]))
            assert_same(some, greedy(*arguments))


def test_direct_calls_take_any_type_and_layout():
    rng = np.random.default_rng(0)
    boxes, scores = scene(rng, "whole", 200)
    ranks = rng.integers(0, 50, 200) + (1 << 60)
    assert_same(tw.non_max_suppression(boxes, scores, 0.3, max_count=1 << 40), greedy(boxes, scores, 0.3))
    wide = np.asfortranarray(boxes.astype(np.float64) * 1e100)[::-1]
    assert_same(tw.non_max_suppression(wide, ranks, 0.41), greedy(wide, ranks, 0.41))


def test_bad_arguments():
    boxes, scores = np.zeros((200, 4), np.float32), np.zeros(200, np.float32)
    for name, arguments, most in [
        ("boxes", (boxes[:, :3], scores, 0.5), 1),
        ("boxes", (scores, scores, 0.5), 1),
        ("scores", (boxes, scores[1:], 0.5), 1),
        ("iou_threshold", (boxes, scores, scores), 1),
        ("iou_threshold", (boxes, scores, -0.1), 1),
        ("iou_threshold", (boxes, scores, np.nan), 1),
        ("max_count", (boxes, scores, 0.5), 1.5),
        ("max_count", (boxes, scores, 0.5), -1),
    ]:
        with refused(f"non_max_suppression: {name}"):
            tw.non_max_suppression(*arguments, max_count=most)

"""Decodes a detector's predictions and suppresses the duplicates, in one program: python examples/detect.py"""

import numpy as np

import tilewright as tw

CLASSES, IMAGE_SIZE, OVERLAP = 80, 640, 0.45


def detect(predictions, least_score):
    """The boxes, scores and classes of what was found, best first. How many there are depends on the data.

    As YOLO's do, each prediction holds a box's centre, its width and height, and a score for each class.
    """
    passing = predictions[predictions[:, 4:].max(axis=1) > least_score]
    centres, sides, all_scores = passing[:, :2], passing[:, 2:4], passing[:, 4:]
    boxes = np.concatenate([centres - sides / 2, centres + sides / 2], axis=1)
    scores, classes = all_scores.max(axis=1), all_scores.argmax(axis=1)
    apart = boxes + classes[:, None].astype(np.float32) * (2 * IMAGE_SIZE)  # so that only boxes of one class overlap
    kept = tw.non_max_suppression(apart, scores, OVERLAP)
    return boxes[kept], scores[kept], classes[kept]


def compiled():
    return tw.compile(detect, tw.Desc(("anchors", 4 + CLASSES), "f32"), 0.25)


def made_up_predictions(rng, anchors, objects):
    """Each anchor sees one of the objects, a little out of place. Few are sure of it."""
    boxes = np.hstack([rng.uniform(0, IMAGE_SIZE, (objects, 2)), rng.uniform(60, 200, (objects, 2))])
    classes, seen = rng.integers(CLASSES, size=objects), rng.integers(objects, size=anchors)
    scores = rng.uniform(0, 0.1, (anchors, CLASSES))
    scores[np.arange(anchors), classes[seen]] = rng.random(anchors) ** 8
    return np.hstack([boxes[seen] + rng.normal(0, 3, (anchors, 4)), scores]).astype(np.float32)


def main():
    predictions = made_up_predictions(np.random.default_rng(0), anchors=8400, objects=5)
    for box, score, label in zip(*compiled()(predictions, 0.25)):
        print(f"class {label:2}, score {score:.3f}, corners {box.round()}")


if __name__ == "__main__":
    main()

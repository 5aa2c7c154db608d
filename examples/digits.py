"""Train a small convolutional network to read handwritten digits, with tilewright alone.

pip install ".[examples]"
python examples/digits.py [--engine cuda]
"""

import argparse
import time
from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from tqdm import trange

import tilewright as tw

CHANNELS = {"first": (1, 32), "second": (32, 64)}  # in and out, for each convolution
CLASSES = 10
EPOCHS, BATCH = 20, 32
RATE, MOMENTUM = 0.05, 0.9
FORGETTING = 0.1  # how fast the running statistics follow those of the batches

Arrays = dict[str, Any]  # NumPy arrays, or the traced values that stand for them while a function is compiled


def placed(arrays: Any, engine: str) -> Any:
    if isinstance(arrays, dict):
        return {name: placed(array, engine) for name, array in arrays.items()}
    return tw.reorder(arrays, engine=engine)


def initial_weights(rng: np.random.Generator) -> Arrays:
    weights = {}
    for name, (inward, outward) in CHANNELS.items():
        weights[name] = rng.normal(0, (2 / (9 * inward)) ** 0.5, (outward, inward, 3, 3))
        weights[f"{name}.scale"], weights[f"{name}.shift"] = np.ones(outward), np.zeros(outward)
    weights["last"], weights["last.bias"] = np.zeros((CLASSES, outward, 2, 2)), np.zeros(CLASSES)
    return {name: array.astype(np.float32) for name, array in weights.items()}


def initial_statistics() -> Arrays:
    return {
        name: {"mean": np.zeros(channels, np.float32), "variance": np.ones(channels, np.float32)}
        for name, (_, channels) in CHANNELS.items()
    }


def network(x: Any, weights: Arrays, statistics: Arrays | None = None) -> tuple[Any, Arrays]:
    """Each class's score, and the statistics that batch norm used: those given, or else the batch's own."""
    used = {}
    for name in CHANNELS:
        x = tw.conv(x, weights[name], padding=1)
        scale, shift, given = weights[f"{name}.scale"], weights[f"{name}.shift"], statistics[name] if statistics else {}
        x, mean, variance = tw.batch_norm(x, scale, shift, **given, return_stats=True)
        x = tw.pool(tw.relu(x), "max", 2)
        used[name] = {"mean": mean, "variance": variance}
    return tw.inner_product(x, weights["last"], weights["last.bias"]), used


def training_step(images: Any, targets: Any, rate: Any, weights: Arrays, velocities: Arrays, running: Arrays) -> Any:
    """Gradient descent with momentum. It updates the last three arguments in place, and returns the loss."""

    def cross_entropy(weights: Arrays) -> tuple[Any, Arrays]:
        scores, statistics = network(images, weights)
        return tw.reduce(tw.log_softmax(scores) * targets, "sum") / -BATCH, statistics

    loss, backward, statistics = tw.vjp(cross_entropy, weights, has_aux=True)
    (gradients,) = backward(np.ones((), np.float32))
    for name, gradient in gradients.items():
        velocities[name][...] = MOMENTUM * velocities[name] + gradient
        weights[name] -= rate * velocities[name]
    for name, layer in statistics.items():
        for kind, value in layer.items():
            running[name][kind] += FORGETTING * (value - running[name][kind])
    return loss


def train(
    images: np.ndarray, labels: np.ndarray, rng: np.random.Generator, engine: str = "cpu"
) -> tuple[Arrays, Arrays]:
    targets = np.eye(CLASSES, dtype=np.float32)[labels]
    weights, running = initial_weights(rng), initial_statistics()
    velocities = {name: np.zeros_like(array) for name, array in weights.items()}
    images, targets, *state = (placed(arrays, engine) for arrays in (images, targets, weights, velocities, running))
    step = tw.compile(training_step, images[:BATCH], targets[:BATCH], RATE, *state)

    progress = trange(EPOCHS, desc="Training", unit="epoch")
    for epoch in progress:
        rate = RATE * (1 - epoch / EPOCHS)
        batches = rng.choice(len(images), (len(images) // BATCH, BATCH), replace=False)
        losses = [step(images[batch], targets[batch], rate, *state) for batch in batches]
        progress.set_postfix(loss=f"{np.mean([*map(float, losses)]):.4f}")
    return state[0], state[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--engine", default="cpu", help='"cpu", or a GPU such as "cuda" (default: %(default)s)')
    engine = parser.parse_args().engine
    rng, digits = np.random.default_rng(0), load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    held_out, seen = np.split(rng.permutation(len(images)), [len(images) // 4])

    start = time.perf_counter()
    weights, running = train(images[seen], digits.target[seen], rng, engine)
    print(f"Compiled and trained on {len(seen)} digits in {time.perf_counter() - start:.1f} s.")

    scores, _ = network(placed(images[held_out], engine), weights, running)
    right = np.asarray(placed(tw.reduce(scores, "argmax", 1), "cpu")) == digits.target[held_out]
    print(f"{right.mean():.1%} right on {len(held_out)} digits that it did not train on.")


if __name__ == "__main__":
    main()

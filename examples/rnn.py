"""Trains a vanilla RNN to recall the number that it saw three steps before: python examples/rnn.py"""

import argparse

import numpy as np

import tilewright as tw

STEPS, BATCH, HIDDEN, DELAY = 20, 32, 32, 3
RATE, MOMENTUM = 0.05, 0.9


def initial_weights(rng):
    def draw(*shape):
        return (rng.standard_normal(shape) * 0.5 / HIDDEN**0.5).astype(np.float32)

    # The recurrent network's axes are (layers, directions, channels, gates, hidden).
    return {"layer": draw(1, 1, 1, 1, HIDDEN), "iter": draw(1, 1, HIDDEN, 1, HIDDEN), "readout": draw(HIDDEN, 1)}


def predict(weights, sequences):
    hidden, _ = tw.rnn(sequences, "vanilla", weights["layer"], weights["iter"], activation="tanh")
    return hidden[DELAY:] @ weights["readout"]


def training_step(weights, velocities, sequences):
    """The forward pass, the backward pass and the update, in place. Returns the errors."""
    predictions, backward = tw.vjp(lambda weights: predict(weights, sequences), weights)
    errors = predictions - sequences[:-DELAY]
    [gradients] = backward(errors * (2 / ((STEPS - DELAY) * BATCH)))  # of the mean square error
    for name, gradient in gradients.items():
        velocities[name][...] = velocities[name] * MOMENTUM + gradient
        weights[name][...] = weights[name] - velocities[name] * RATE
    return errors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="cpu", help='"cpu", or a GPU such as "cuda" (default: %(default)s)')
    engine, rng = parser.parse_args().engine, np.random.default_rng(0)
    weights = {name: tw.reorder(array, engine=engine) for name, array in initial_weights(rng).items()}
    velocities = {name: tw.binary(array, 0, "mul") for name, array in weights.items()}
    step = tw.compile(training_step, weights, velocities, tw.Desc((STEPS, BATCH, 1), "f32"))
    for number in range(501):
        sequences = rng.uniform(-1, 1, (STEPS, BATCH, 1)).astype(np.float32)
        errors = step(weights, velocities, tw.reorder(sequences, engine=engine))
        if number % 100 == 0:
            print(f"step {number:3}: mean square error {float((errors**2).mean()):.5f}")


if __name__ == "__main__":
    main()

"""Samples a language model's next tokens with top-k and top-p, in one program: python examples/sample.py"""

import numpy as np

import tilewright as tw

TOP_K = 50


def sample(logits, temperature, top_p, seed):
    """A token for each row of `logits`, from the fewest of the best whose probabilities add up to `top_p`."""
    best, tokens = tw.top_k(logits, TOP_K)
    weights = np.exp((best - best[:, :1]) / temperature)
    probabilities = weights / weights.sum(axis=1, keepdims=True)
    is_kept = np.cumsum(probabilities, axis=1) - probabilities < top_p
    totals = np.cumsum(probabilities * is_kept, axis=1)
    draws = tw.random_uniform((logits.shape[0], 1), seed) * totals[:, -1:]
    chosen = (totals < draws).sum(axis=1, keepdims=True)
    return np.take_along_axis(tokens, chosen, axis=1)[:, 0]


def compiled(vocabulary):
    return tw.compile(sample, tw.Desc(("batch", vocabulary), "f32"), 1.0, 0.9, 0)


def main():
    logits = np.random.default_rng(0).standard_normal((4, 128_000), np.float32) * 3
    program = compiled(logits.shape[1])
    for seed in range(3):
        print(f"seed {seed}: tokens {program(logits, 0.8, 0.9, seed)}")


if __name__ == "__main__":
    main()

"""Greedy decoding with a tiny random model, the whole loop in one program: python examples/generate.py"""

import numpy as np

import tilewright as tw

VOCABULARY, WIDTH, CONTEXT, END = 24, 32, 64, 0

_rng = np.random.default_rng(0)
EMBEDDINGS, PLACES = (_rng.standard_normal((count, WIDTH), np.float32) for count in (VOCABULARY, CONTEXT))
PROJECTIONS, READOUT = (_rng.standard_normal((WIDTH, n), np.float32) / WIDTH**0.5 for n in (3 * WIDTH, VOCABULARY))


def model(token, position, cache):
    """One layer of attention. It adds its key and value to the cache, and gives the next logits."""
    x = tw.gather(EMBEDDINGS, token) + tw.gather(PLACES, position)
    query, key, value = np.split(x @ PROJECTIONS, 3)
    cache[0, position], cache[1, position] = key, value
    scores = cache[0, : position + 1] @ query / WIDTH**0.5
    weights = np.exp(scores - scores.max())
    return (x + weights @ cache[1, : position + 1] / weights.sum()) @ READOUT


def generate(prompt, limit):
    """The prompt and what follows it, up to the end token or to `limit` tokens in all."""

    def goes_on(state):
        last, tokens, _ = state
        return (last + 1 < limit) & (tokens[last] != END)

    def step(state):
        last, tokens, cache = state
        best = np.argmax(model(tokens[last], last, cache))
        tokens[last + 1] = np.where(last + 1 < prompt.shape[0], tokens[last + 1], best)
        return last + 1, tokens, cache

    start = np.int64(0), np.pad(prompt, (0, CONTEXT - prompt.shape[0])), np.zeros((2, CONTEXT, WIDTH), np.float32)
    last, tokens, _ = tw.while_loop(goes_on, step, start)
    return tokens[: last + 1]


def compiled():
    return tw.compile(generate, tw.Desc(("length",), "s64"), CONTEXT)


def main():
    program = compiled()
    for prompt in [1, 2, 3], [7], [5, 5, 9, 4]:
        print(prompt, "->", program(np.array(prompt), 20).tolist())


if __name__ == "__main__":
    main()

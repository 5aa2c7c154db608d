"""What the ONNX files of language models are fed."""

import numpy as np

Feeds = dict[str, np.ndarray]
SMOLLM2_CACHE = [f"{layer}.{part}" for layer in range(30) for part in ("key", "value")]


def text(batch: int, tokens: int) -> Feeds:
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, tokens))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def smollm2_feeds(tokens: int, past: int) -> Feeds:
    """For one sequence: `tokens` random tokens, after `past` others whose keys and values are random."""
    rng = np.random.default_rng(0)
    return {
        "input_ids": rng.integers(49152, size=(1, tokens)),
        "attention_mask": np.ones((1, past + tokens), np.int64),
        "position_ids": np.arange(past, past + tokens)[None],
        **{f"past_key_values.{name}": rng.standard_normal((1, 3, past, 64), np.float32) for name in SMOLLM2_CACHE},
    }

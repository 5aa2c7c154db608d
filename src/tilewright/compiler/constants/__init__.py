"""Constants at compile time: `folding` computes and packs them, and the other files see that each is held once."""

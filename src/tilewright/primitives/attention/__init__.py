"""Scaled dot-product attention and its gradient, with the pointwise functions that they may hold.

It imports `base/`, `elementwise/` and `reductions/`.
"""

"""Reductions over axes, and the ops made of them: softmax, the norms, LRN and cumsum.

It imports `base/` and `elementwise/`.
"""

"""Reductions over axes, and the ops made of them: softmax, the norms and LRN.

It imports `base/` and `elementwise/`.
"""

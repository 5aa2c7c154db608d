"""Ops that move values and compute nothing: views, concat, pad, gather, scatter and shuffle.

It imports `base/` and `elementwise/`.
"""

"""Recurrent networks: the cells, and the forward and backward passes as products and Maps repeated over time.

It imports `base/` and `matmul/`.
"""

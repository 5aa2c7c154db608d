"""Ops on each element alone, their derivatives, and quantization.

It imports `base/`.
"""

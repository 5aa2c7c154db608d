"""Pooling and resampling, and the sliding window that convolution shares with them.

It imports `base/`.
"""

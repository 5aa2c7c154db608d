"""Convolution, deconvolution and their gradients, by the direct algorithm or by Winograd's.

It imports `base/`, `reductions/`, `matmul/` and `windows/`.
"""

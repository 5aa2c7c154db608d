"""Deconvolution, and the gradient of a convolution's weights."""

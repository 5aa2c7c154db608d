"""The fast Fourier transform.

It imports `base/`.
"""

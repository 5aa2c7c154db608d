"""The fast Fourier transform.

Start with `transform.py`. `methods.py` brings it to a length that `stockham.py` takes, in passes of `butterflies.py`.
It imports `base/`.
"""

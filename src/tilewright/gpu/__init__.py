"""The GPU engine: chooses a `Schedule` for each kernel, prints it as Triton source, and launches that.

Only `device.py` calls Triton. It may import `engine/`, `kernels/` and `core/`, and knows no primitive.
"""

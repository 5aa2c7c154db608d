"""Running generated kernels: the native runner, the pool of threads, and memory for results.

Of `cpu` it imports `codegen` and `target`, and no family of kernels.
"""

"""What every engine has in common: the `Machine` through which the compiler sees it, memory plans and the disk cache.

It imports `kernels` and `core`.
"""

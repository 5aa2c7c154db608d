"""From a traced function to a Program: tracing, differentiation, passes, lowering, and checking each call.

It imports `primitives` and `reference`, and reaches the CPU and GPUs only through `engine`.
"""

"""Contract on a CPU, as a BLIS-style GEMM: C (M x N) = A (M x K) B (K x N). K counts dot instructions, not elements.

`schedule` chooses, `emit` describes the driver and its micro-kernels, and `blocking` and `launch` bind them to sizes.
Of `cpu` it imports only `codegen` and `target`.
"""

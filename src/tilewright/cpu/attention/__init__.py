"""FlashAttention and its gradient: GEMM micro-kernels around an online softmax whose scores stay in the cache.

Of `cpu` it imports only `gemm`, `codegen` and `target`.
"""

"""The CPU engine: turns kernels into machine code through LLVM, and runs it. `machine.py` is its entry point.

From the bottom: `target`, `codegen`, then `gemm`, `loops`, `serial` and `runtime`, then `attention`.
It imports `engine`, `kernels` and `core`, and knows no primitive.
"""

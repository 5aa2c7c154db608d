"""What every CPU generator is written with: the LLVM emitter, formulas as vectors, a kernel's args, and the JIT.

Of `cpu` it imports only `target`.
"""

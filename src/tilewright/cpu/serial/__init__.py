"""The Serial kernel: statements in order at each point, with vectors in the loops that allow them.

Of `cpu` it imports only `codegen` and `target`.
"""

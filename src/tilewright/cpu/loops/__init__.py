"""Map, Reduce and Window: a loop nest for any of them, and register tiles for the windows that repay them.

Of `cpu` it imports only `codegen` and `target`.
"""

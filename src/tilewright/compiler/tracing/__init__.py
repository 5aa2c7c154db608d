"""Running a user's function on traced values, which leaves a graph of checked ops.

It imports only `primitives/` and `core/`.
"""

"""What ops are made of: the graph, `Operation`, argument checks, `Lowering`, post-ops, dropout and split reductions.

It imports `core/` and `kernels/`, and no family of ops.
"""

"""Passes over the graph of ops, before lowering, for what needs an op's meaning. Each returns a new graph.

They import `primitives/`, `tracing/` and `autodiff/`, and know nothing of kernels or engines.
"""

"""Passes over kernel descriptions: marking constants, common subexpressions, fusion and the reuse of buffers.

They import only `kernels/`, `core/` and `lower.Plan`, so they serve every primitive and every engine.
"""

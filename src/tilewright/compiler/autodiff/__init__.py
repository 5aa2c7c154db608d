"""Reverse-mode differentiation of part of a trace, by the ops' own gradient rules.

It imports only `tracing/`, `primitives/` and `core/`.
"""

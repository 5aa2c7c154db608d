"""What is raced: shapes, types and seeded operands, in terms that favour neither side.

It imports nothing else of `benchmarks`, and no peer.
"""

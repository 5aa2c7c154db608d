"""The graph driver, whose problems are JSON files: its options, its data and its check.

It may import `tilewright.graph`, and the modules of `bench/` that do not run problems.
"""

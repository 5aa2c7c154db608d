"""benchdnn's language: read problems, run them through the public API, check them and time them.

It may import any layer but `cli/`.
"""

"""Verbose logs, ours or oneDNN's: reading them, and turning their lines into benchdnn's language.

It may import all of `bench/`, and only `cli/` imports it.
"""

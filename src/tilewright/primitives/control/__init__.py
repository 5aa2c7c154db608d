"""Branches, loops, and sizes that depend on the data."""

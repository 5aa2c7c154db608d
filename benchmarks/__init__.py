"""Races against the fastest peers. Run `python -m benchmarks --help` from the root of the repository."""

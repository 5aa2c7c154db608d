"""Races against the fastest peers. Run `python -m benchmarks --help` from the root of the repository.

Imports point down: `suites`, then `backends`, then `problems` and `harness`. docs/performance.md has the method.
"""

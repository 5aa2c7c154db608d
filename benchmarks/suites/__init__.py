"""The suites that the command line names. `registry` has a function for each, and `races` runs their races.

The other modules hold the problems and sides that only one suite needs. They may import the rest of `benchmarks`.
"""

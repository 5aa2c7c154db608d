"""Installing the peers, timing, the roofline, and storing and reporting results.

It imports nothing else of `benchmarks`. `peers`, `results` and `report` import no NumPy, which must load after oneDNN.
"""

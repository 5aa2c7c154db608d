"""What every other layer shares: types, symbolic sizes, `Desc`, `Memory`, `Quantized`, other libraries' arrays, errors
and settings. It imports nothing else of tilewright's, and loads torch only when a GPU is asked for.
"""

"""NumPy's functions on traced values. `dispatch.py` is where NumPy hands them over. The front ends use them too."""

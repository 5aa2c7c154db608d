"""NumPy's functions that sort, scan and search, and those that rest on them."""

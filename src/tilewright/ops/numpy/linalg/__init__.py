"""NumPy's products of vectors, matrices and tensors."""

"""What kernels compute, said without reference to any primitive or engine."""

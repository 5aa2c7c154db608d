"""What kernels compute, said without reference to any primitive or engine: the formula IR, index maps, and the five
kinds of kernel. It imports only `core`."""

"""One file per primitive: its record, its checks and its lowering to kernels."""

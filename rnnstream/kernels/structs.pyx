"""The kernels' numbers for functions and reductions, for Python."""

"""The kernels for sequences of different lengths, for caches, and for few queries."""

"""The kernels for sequences that are all alike. Only they take a mask."""

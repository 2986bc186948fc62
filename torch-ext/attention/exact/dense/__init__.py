"""The kernels for sequences that are all alike."""

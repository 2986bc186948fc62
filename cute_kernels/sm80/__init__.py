"""Kernels on mma.sync and cp.async, for compute capability 8.0 and later."""

"""Masks: preparing them, planning how the kernels read them, and reading them in PyTorch."""

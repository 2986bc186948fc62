"""Exact attention: one `Call`, and the plans that run it on dense kernels, on ragged ones or in PyTorch."""

"""Kernels for K and V in e4m3, with Q in 16 bits or in e4m3 too."""

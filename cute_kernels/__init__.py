"""CuTe DSL kernels, compiled ahead of time by `builder`."""

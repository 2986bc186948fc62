"""Attention and mask functions for transformers. Whoever calls them has imported it, so `sys.modules` has its parts.

registry    gives transformers the functions
mask        the mask function: once a forward pass, it finds the `pattern` and the `sequences`
forward     the attention function: in each layer, it sends that pattern to a kernel
paged       the same under continuous batching
"""

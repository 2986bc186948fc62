"""Exact attention where each sequence has its own lengths: varlen, decoding and KV caches."""

"""Attention over each query's top-k keys, and the indexer that chooses them."""

"""Rotary embeddings on their own, apart from any attention."""

"""float32 attention on the tensor cores, from pairs of float16."""

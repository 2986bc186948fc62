"""Multi-head latent attention over a paged cache: api -> ops -> problem -> a kernel, or the PyTorch reference."""

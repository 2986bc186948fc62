"""Exact attention: api -> ops -> problem -> plan -> a kernel, or the PyTorch reference."""

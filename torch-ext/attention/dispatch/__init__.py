"""The `torch.library` ops with their fakes, gradients and batching rules, and the route that a call takes."""

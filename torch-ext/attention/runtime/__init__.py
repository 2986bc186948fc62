"""What every family of kernels shares: programs and their cache, operands, the device, and common checks."""

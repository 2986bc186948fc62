"""Attention kernels for PyTorch, compiled ahead of time."""

import sys

from .exact.api import attention, explain

__all__ = ["attention", "explain"]

# A build has a compatibility subpackage named `attention`. Importing it would bind it here, over the function.
sys.modules[f"{__name__}.attention"] = sys.modules[__name__]

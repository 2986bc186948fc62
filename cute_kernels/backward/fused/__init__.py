"""The backward pass in five products and not seven: a block that owns keys also adds its share to Q's gradient.

Its weights are exp2 of one multiply-add, with no correction, which is right only while the lse is small. If one is
not, the kernel before it raises a flag. So does a mask that needs its values. It then only sets `large_lse`, and the
deterministic kernels do the work.
"""

from .kernel import launch

__all__ = ["launch"]

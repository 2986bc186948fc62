"""INT8/FP8 attention, with SageAttention 2's interface.

Inside this package, whatever the caller's layout, tensors are viewed as (B, S, H, D), and transposed V as (B, D, H, S).
"""

"""Our attention in any module that calls torch's.

finding     reads a module's code for the methods that may call it
switch      wraps those methods, on that module alone
scope       what they then run in: a `TorchFunctionMode` that turns torch's functions into ours
stock       a quicker way for the commonest attention modules of diffusers
multihead   the function behind `nn.MultiheadAttention`, whose own attention no mode can reach
"""

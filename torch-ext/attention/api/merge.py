"""Joining the results of attention over disjoint sets of keys."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.fx import Proxy

from ..dispatch.autocast import autocast_inputs
from ..dispatch.merge import merge_op
from .arguments import fx_node, require_tensor


def merge_attention_states(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the result over all keys, from results over disjoint sets of them. Give sinks to one part only.

    Args:
        outs: each (B, Sq, H, Dv); or (total, H, Dv) from a varlen call, or (Sq, Dv).
        lses: natural logs in float32: each (B, H, Sq), (H, total) or (Sq,).

    Returns:
        (output, lse), like one of the parts. A part whose lse is -inf adds nothing, whatever its output holds.
    """
    if isinstance(outs, Proxy) or (isinstance(outs, (list, tuple)) and any(isinstance(x, Proxy) for x in outs)):
        return fx_node(merge_attention_states, {"outs": outs, "lses": lses})
    for name, parts in (("outs", outs), ("lses", lses)):
        if not isinstance(parts, (list, tuple, Tensor)):
            raise TypeError(f"{name} is a {type(parts).__name__}; it must be a list or tuple of tensors")
        for index, part in enumerate(parts):
            require_tensor(f"{name}[{index}]", part)
    if len(outs) != len(lses) or len(outs) == 0:
        raise ValueError(f"outs has {len(outs)} parts and lses {len(lses)}; they must have as many, and at least one")
    out, lse = merge_op(list(autocast_inputs(*outs)), list(lses))
    return out, lse

"""torch's `flex_attention`, on the exact kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import Proxy

from ..dispatch.autocast import autocast_inputs
from ..dispatch.exact import attend
from ..dispatch.route import repeat
from ..exact.call import NAMES, Call
from ..exact.masks.flex import flex_module
from .arguments import fx_node, optional_number, require_flag, require_tensor
from .masks import is_prepared, mask_fields


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    *,
    return_aux: Any = None,
) -> Any:
    """A drop-in for `torch.nn.attention.flex_attention.flex_attention` that needs no compiler.

    Args:
        query: (B, Hq, L, E) in float16, bfloat16 or float32.
        key: (B, H, S, E), or with a B of 1 for all sequences.
        value: (B, H, S, Ev), likewise. E and Ev are each 1 to 1280.
        score_mod: must be None. `attention` has a softcap, and takes a bias as its mask.
        block_mask: torch's `BlockMask`, or the `Mask` that `prepare_mask` made of one, which is quicker to use again.
        scale: any finite number; 1/sqrt(E) by default.
        enable_gqa: lets H be any divisor of Hq.
        return_lse: also return the natural log of each row's denominator, (B, Hq, L) in float32.
        kernel_options: tuning for torch's own kernels, which changes no result here.
        return_aux: torch's `AuxRequest`. It may ask for the lse, but not for `max_scores`.

    Returns:
        The output (B, Hq, L, Ev); or (output, lse); or (output, `AuxOutput`). A row that sees no key gives 0.
    """
    if isinstance(query, Proxy):
        return fx_node(flex_attention, locals())
    if score_mod is not None:
        raise NotImplementedError("score_mod is set, but cannot be compiled here; use attention's mask or softcap")
    if kernel_options is not None and not isinstance(kernel_options, dict):
        raise TypeError(f"kernel_options is a {type(kernel_options).__name__}; it must be a dict or None")
    with_lse = _wants_lse(require_flag("return_lse", return_lse), return_aux)
    origin = (flex_attention, query, key, value, block_mask, scale, enable_gqa, with_lse)
    out, lse = repeat(origin) or attend(_call(*origin[1:]), origin)
    if return_aux is not None:
        return out, flex_module().AuxOutput(lse=lse if with_lse else None)
    return (out, lse) if with_lse else out


def _wants_lse(return_lse: bool, request: Any) -> bool:
    if request is None:
        return return_lse
    if not hasattr(request, "max_scores"):
        raise TypeError(f"return_aux is a {type(request).__name__}; it must be torch's AuxRequest or None")
    if return_lse:
        raise ValueError("return_lse and return_aux are both set; pass one")
    if request.max_scores:
        raise NotImplementedError("return_aux asks for max_scores, which the kernels do not find; ask only for lse")
    return bool(request.lse)


def _call(query: Any, key: Any, value: Any, mask: Any, scale: Any, enable_gqa: Any, return_lse: bool) -> Call:
    q, k, v = autocast_inputs(*map(require_tensor, NAMES["flex"][:3], (query, key, value)))
    call = Call(q, k, v, caller="flex", heads_first=True, return_lse=return_lse, dropout_p=0.0)
    call.by_rows()
    if not require_flag("enable_gqa", enable_gqa) and k.shape[1] != q.shape[1]:
        raise ValueError(f"enable_gqa is False, but key has {k.shape[1]} heads and query has {q.shape[1]}; pass True")
    if mask is not None and not is_prepared(mask):
        raise TypeError(f"block_mask is a {type(mask).__name__}; it must be a BlockMask, a prepared Mask or None")
    k, v = (x.expand(q.shape[0], -1, -1, -1) if x.shape[0] == 1 and q.shape[0] != 1 else x for x in (k, v))
    values, prepared = mask_fields("block_mask", mask, q.shape[0], q.shape[1])
    return call._replace(k=k, v=v, mask=values, scale=optional_number("scale", scale), **prepared)

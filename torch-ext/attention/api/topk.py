"""The public functions of top-k attention."""

from __future__ import annotations

from torch import Tensor
from torch.fx import Proxy

from ..dispatch.autocast import autocast_inputs
from ..dispatch.route import repeat
from ..dispatch.topk import INDEXER, TOPK
from ..topk import indexer, plan
from .arguments import fx_node, optional_number, optional_tensor, require_flag, require_string, require_tensor


def topk_attention(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    indices: Tensor,
    scale: float | None = None,
    *,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    strategy: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` in which each query sees only the keys that it lists. It has gradients.

    Args:
        Q: (B, Sq, Hq, D).
        K: (B, Sk, Hkv, D).
        V: (B, Sk, Hkv, Dv). For MLA, pass `K[..., :512]` itself, and not a copy.
        indices: (B, Sq, topk) in int32 or int64, for all heads. An entry below 0 or from Sk on is no key, and one
            that is repeated counts twice.
        scale: 1/sqrt(D) by default.
        sinks: (Hq,): one more logit for each head, in the denominator only.
        return_lse: also return the natural log of each row's denominator, (B, Hq, Sq) in float32.
        strategy: "auto", "sm90", "sm80" or "reference".

    Returns:
        The output (B, Sq, Hq, Dv), or (output, lse). A query without a valid key gives 0.
    """
    if isinstance(Q, Proxy):
        return fx_node(topk_attention, locals())
    origin = (topk_attention, Q, K, V, indices, sinks, scale, strategy)
    out, lse = repeat(origin) or TOPK.run(topk_call(*origin[1:]), origin)
    return (out, lse) if require_flag("return_lse", return_lse) else out


def topk_call(
    q: object, k: object, v: object, indices: object, sinks: object, scale: object, strategy: object
) -> plan.Call:
    given = require_tensor("Q", q), require_tensor("K", k), require_tensor("V", v)
    inputs = autocast_inputs(*given)
    others = require_tensor("indices", indices), optional_tensor("sinks", sinks), optional_number("scale", scale)
    return plan.Call._make((*inputs, *others, require_string("strategy", strategy)))


def indexer_logits(
    q: Tensor,
    keys: Tensor,
    key_scales: Tensor,
    weights: Tensor,
    starts: Tensor | None,
    ends: Tensor,
    *,
    block_table: Tensor | None = None,
    strategy: str = "auto",
) -> Tensor:
    """The scores by which DeepSeek's indexer ranks keys: the sum over heads of weight * max(0, q·key * scale).

    For a batch, each tensor has B as a further first dimension.

    Args:
        q: (Sq, H, D) in float8_e4m3fn, with H up to 256 and D up to 128.
        keys: (Sk, D) in float8_e4m3fn.
        key_scales: (Sk,) in float32.
        weights: (Sq, H) in float32.
        starts: (Sq,) in int32: each query's first key. None stands for 0.
        ends: (Sq,) in int32: where its keys end.
        block_table: (B, pages of a sequence) in int32. With it, `keys` and `key_scales` start with (pages, page_size).
        strategy: "auto", "sm90", "sm80" or "reference".

    Returns:
        (Sq, Sk) in float32, with -inf outside each query's range.
    """
    if isinstance(q, Proxy):
        return fx_node(indexer_logits, locals())
    given = indexer.Call(q, keys, key_scales, weights, starts, ends, block_table, strategy)
    origin = (indexer_logits, given)
    if (found := repeat(origin)) is None:
        for name, x in zip(given._fields[:-1], given):
            optional_tensor(name, x) if name in ("starts", "block_table") else require_tensor(name, x)
        require_string("strategy", strategy)
        found = INDEXER.run(given, origin)
    logits: Tensor = found[0]
    return logits

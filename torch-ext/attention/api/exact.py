"""The public functions of exact attention."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from .._ops import ops
from ..dispatch.autocast import autocast_dtype, autocast_inputs
from ..dispatch.exact import attend, attend_matrices, refuse_gradients_with_out
from ..dispatch.route import repeat
from ..dispatch.subclasses import is_causal_bias, plain_mask
from ..dispatch.topk import TOPK
from ..exact.call import UNBOUNDED, Call
from ..exact.checks import DTYPES
from ..exact.explanation import Explanation, explain_call
from ..exact.masks.prepared import Mask
from ..runtime.device import HOPPER, Capability, gpu_of, typical_gpu
from ..runtime.operand import dtype_name
from ..topk.explanation import explain_topk
from .arguments import (
    descale_fields,
    fx_node,
    integer_pair,
    optional_number,
    require_flag,
    require_string,
    require_tensor,
)
from .masks import is_prepared, mask_fields
from .topk import topk_call


def attention(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    scale: float | None = None,
    *,
    causal: bool = False,
    mask: Tensor | Mask | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    strategy: str = "auto",
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Exact attention, softmax(scale * Q·Kᵀ)·V. A row that sees no key gives 0.

    Args:
        Q: (B, Sq, Hq, D) in float16, bfloat16 or float32, with any strides. Q, K and V may all be 2-D instead.
        K: (B, Sk, Hkv, D), where Hkv divides Hq.
        V: (B, Sk, Hkv, Dv). D and Dv are each 1 to 1280.
        scale: any finite number; 1/sqrt(D) by default.
        causal: query i sees keys up to i + Sk - Sq.
        mask: broadcasts to (B, Hq, Sq, Sk); bool (True attends), or floating and added to the scores; or a prepared
            `Mask`; or torch's `BlockMask` or `CausalBias`.
        window: (left, right) keys around i + Sk - Sq, inclusive; -1 for no bound.
        softcap: c turns a score into c*tanh(score/c), before masking.
        sinks: (Hq,); one more logit for each head, in the denominator only.
        return_lse: also return the natural log of each row's denominator, (B, Hq, Sq) in float32.
        out: is written and returned. With it, no input may need a gradient.
        strategy: "auto", "sm90", "sm80" or "reference". On a GPU, "auto" always runs one of our kernels.
        q_descale: float32, broadcast to (B, Hkv); multiplies Q. K and V must be in float8_e4m3fn, and Q may be.
        k_descale: likewise.
        v_descale: likewise.

    Returns:
        The output (B, Sq, Hq, Dv), or (output, lse).
    """
    if isinstance(Q, Proxy):
        return fx_node(attention, locals())
    descales = (q_descale, k_descale, v_descale)
    origin = (attention, Q, K, V, scale, causal, mask, window, softcap, sinks, return_lse, out, strategy, descales)
    result, lse = repeat(origin) or attend(_call(*origin[1:]), origin)
    if Q.dim() == 2:
        result, lse = result[0, :, 0], lse[0, 0] if return_lse else None
    if out is not None:
        result = out if out.dtype == result.dtype else out.copy_(result)
    return (result, lse) if return_lse else result


def softmax_attention(Q: Tensor, K: Tensor, V: Tensor, scale: float) -> Tensor:
    """softmax(scale * Q·Kᵀ)·V in float32, whatever autocast asks: (M, d), (N, d) and (N, d) give (M, d)."""
    if isinstance(Q, Proxy):
        return fx_node(softmax_attention, locals())
    origin = (softmax_attention, Q, K, V, scale)
    if known := repeat(origin):
        return known[0]
    q, k, v = require_tensor("Q", Q), require_tensor("K", K), require_tensor("V", V)
    factor = optional_number("scale", scale)
    if factor is None:
        raise TypeError("scale is None; it must be a Python number")
    return attend_matrices(q, k, v, factor, origin)[0]


def explain(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    scale: float | None = None,
    *,
    causal: bool = False,
    mask: Tensor | Mask | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    strategy: str = "auto",
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    indices: Tensor | None = None,
    capability: tuple[int, int] = HOPPER,
) -> Explanation:
    """Return the printable plan of the same call to `attention`, or raise its error. No kernel runs.

    Tensors are planned for their own device, and meta tensors for an H100. Passing `capability` plans any tensors for
    a GPU of that compute capability, with an H100's SM count and L2. With `indices`, the call is `topk_attention`'s.
    """
    descales = (q_descale, k_descale, v_descale)
    call = _call(Q, K, V, scale, causal, mask, window, softcap, sinks, return_lse, out, strategy, descales)
    if capability is HOPPER and not Q.is_meta:
        gpu = gpu_of(Q.device)
    else:
        gpu = typical_gpu(Capability(*integer_pair("capability", capability, "(major, minor)")))
    if indices is not None:
        if causal or any(x is not None for x in (mask, window, softcap, out, *descales)):
            raise ValueError("indices were given; of the other options, topk_attention takes only scale and sinks")
        return explain_topk(topk_call(Q, K, V, indices, sinks, scale, strategy), gpu)
    if out is None or out.dtype == call.out.dtype:
        return explain_call(call, gpu)
    return explain_call(call, gpu, f"the result is converted to {dtype_name(out.dtype)} and copied into out")


def forward_ops() -> list[Any]:
    """List the ops of exact attention that have gradients, so that a checkpoint's policy can save their results."""
    names = ("attention", "ragged_attention", "softmax_attention", "_attend_sequences")
    return [*(getattr(ops, name).default for name in names), TOPK.op]


def _call(q: Any, k: Any, v: Any, *options: Any) -> Call:
    scale, causal, mask, window, softcap, sinks, return_lse, out, strategy, descales = options
    q, k, v = autocast_inputs(require_tensor("Q", q), require_tensor("K", k), require_tensor("V", v))
    prepared: dict[str, Any] = {}
    if mask is not None and is_prepared(mask):
        mask, prepared = mask_fields("mask", mask, *((q.shape[0], q.shape[2]) if q.dim() == 4 else (1, 1)))
    elif mask is not None and not is_causal_bias(mask):
        require_tensor("mask", mask)
    if sinks is not None:
        require_tensor("sinks", sinks)
    if out is not None:
        refuse_gradients_with_out(require_tensor("out", out), q, k, v, mask, sinks, *descales)
        # Under autocast the caller's `out` keeps its own dtype, and receives the result converted.
        dtype = Call(q, k, v).out_dtype
        if out.dtype != dtype and out.dtype in DTYPES and autocast_dtype(q) is not None:
            out = torch.empty_like(out, dtype=dtype)
    if q.dim() == 2:
        q, k, v = _as_one_head("Q", q), _as_one_head("K", k), _as_one_head("V", v)
        out = None if out is None else _as_one_head("out", out)
    causal = require_flag("causal", causal)
    if mask is not None and q.dim() == k.dim() == 4:
        mask, causal = plain_mask("mask", mask, causal, False, (q.shape[1], k.shape[1]), q.device)
    left, right = (UNBOUNDED, UNBOUNDED) if window is None else integer_pair("window", window, "(left, right)")
    return Call(
        q,
        k,
        v,
        mask,
        sinks,
        out=out,
        scale=optional_number("scale", scale),
        causal=causal,
        window_left=left,
        window_right=right,
        softcap=optional_number("softcap", softcap),
        # With `dynamic=True`, a float that is read from the defaults would make torch.compile start over.
        dropout_p=0.0,
        return_lse=require_flag("return_lse", return_lse),
        strategy=require_string("strategy", strategy),
        **descale_fields(descales),
        **prepared,
    )


def _as_one_head(name: str, tensor: Tensor) -> Tensor:
    if tensor.dim() != 2:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be 2-D, like Q")
    return tensor[None, :, None]

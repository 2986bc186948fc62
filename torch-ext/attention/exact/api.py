"""The public functions of exact attention."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from .._arguments import integer_pair, optional_number, require_flag, require_tensor
from .._gpu import HOPPER, Capability, Gpu, gpu_of
from .._library import autocast_dtype, autocast_inputs, may_skip_dispatcher
from .._no_gradients import refuse_gradients_with_out, refuse_tangents
from .._operand import describe_any, dtype_name
from .._subclasses import is_causal_bias, plain_mask
from .dispatch import dispatch
from .ops import attention_into_op, compute_matrices, overlaps_input, softmax_attention_op
from .plan import Plan, make_plan
from .prepared import OURS
from .problem import DTYPES, UNBOUNDED, Call
from .shortcut import attend_plainly


def attention(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    scale: float | None = None,
    *,
    causal: bool = False,
    mask: Tensor | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    strategy: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """Exact attention, softmax(scale * Q·Kᵀ)·V. A row that sees no key gives 0.

    Args:
        Q: (B, Sq, Hq, D) in float16, bfloat16 or float32, with any strides. Q, K and V may all be 2-D instead.
        K: (B, Sk, Hkv, D), where Hkv divides Hq.
        V: (B, Sk, Hkv, Dv). D and Dv are each 1 to 256.
        scale: any finite number; 1/sqrt(D) by default.
        causal: query i sees keys up to i + Sk - Sq.
        mask: broadcasts to (B, Hq, Sq, Sk); bool (True attends), or floating and added to the scores; or torch's
            `CausalBias`.
        window: (left, right) keys around i + Sk - Sq, inclusive; -1 for no bound.
        softcap: c turns a score into c*tanh(score/c), before masking.
        sinks: (Hq,); one more logit for each head, in the denominator only.
        return_lse: also return the natural log of each row's denominator, (B, Hq, Sq) in float32.
        out: is written and returned. With it, no input may need a gradient.
        strategy: "auto", "sm90", "sm80" or "reference". On a GPU, "auto" always runs one of our kernels.

    Returns:
        The output (B, Sq, Hq, Dv), or (output, lse).
    """
    plain = mask is None and window is None and softcap is None and sinks is None and out is None
    if plain and return_lse is False and (done := attend_plainly(Q, K, V, scale, causal, strategy, OURS)) is not None:
        return done
    call, target = _gather(Q, K, V, scale, causal, mask, window, softcap, sinks, return_lse, out, strategy)
    refuse_tangents("attention", Q, K, V, call.mask, sinks, out)
    if target is not None:
        result, lse = target, _write_into(target, call)
    else:
        result, lse = dispatch(call)

    if out is not None:
        result = out
    elif Q.dim() == 2:
        result = result[0, :, 0]
    if not call.return_lse:
        return result
    assert lse is not None
    return result, lse[0, 0] if Q.dim() == 2 else lse


def softmax_attention(Q: Tensor, K: Tensor, V: Tensor, scale: float) -> Tensor:
    """softmax(scale * Q·Kᵀ)·V in float32, whatever autocast asks: (M, d), (N, d) and (N, d) give (M, d)."""
    q, k, v = require_tensor("Q", Q), require_tensor("K", K), require_tensor("V", V)
    factor = optional_number("scale", scale)
    if factor is None:
        raise TypeError("scale is None; it must be a Python number")
    refuse_tangents("softmax_attention", q, k, v)
    direct = q.is_cuda and may_skip_dispatcher(q, k, v)
    return compute_matrices(q, k, v, factor) if direct else softmax_attention_op(q, k, v, factor)


def explain(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    scale: float | None = None,
    *,
    causal: bool = False,
    mask: Tensor | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    strategy: str = "auto",
    capability: tuple[int, int] = HOPPER,
) -> Plan:
    """The printable plan of the same call to `attention`, or its error. Runs no kernel.

    Tensors are planned for their own device, and meta tensors for an H100. Passing `capability` plans any tensors for
    a GPU of that compute capability, with an H100's SM count and L2.
    """
    call, target = _gather(Q, K, V, scale, causal, mask, window, softcap, sinks, return_lse, out, strategy)
    if capability is HOPPER and not Q.is_meta:
        gpu = gpu_of(Q.device)
    else:
        gpu = Gpu(Capability(*integer_pair("capability", capability, "(major, minor)")))
    note = ""
    if target is not None and _needs_conversion(target, call):
        note = f"the result is converted to {dtype_name(target.dtype)} and copied into out"
        target = torch.empty_like(target, dtype=call.q.dtype)
    plan = make_plan(call.problem(target, describe_any), gpu)
    call.resolved_scale()
    if target is not None and overlaps_input(call, target):
        note = "out overlaps an input, so the result is copied into it"
        plan = make_plan(call.problem(None, describe_any), gpu)
    return dataclasses.replace(plan, note=note)


def _gather(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    causal: bool,
    mask: Tensor | None,
    window: tuple[int, int] | None,
    softcap: float | None,
    sinks: Tensor | None,
    return_lse: bool,
    out: Tensor | None,
    strategy: str,
) -> tuple[Call, Tensor | None]:
    """The ops' arguments and `out`: of the right Python types, 4-D, and cast as autocast asks."""
    require_tensor("Q", q)
    require_tensor("K", k)
    require_tensor("V", v)
    for name, optional in (("mask", None if is_causal_bias(mask) else mask), ("sinks", sinks), ("out", out)):
        if optional is not None:
            require_tensor(name, optional)
    if out is not None:
        refuse_gradients_with_out(out, q, k, v, mask, sinks)
    if not isinstance(strategy, str):
        raise TypeError(f"strategy is {strategy!r}; it must be a string such as 'auto'")
    left, right = (UNBOUNDED, UNBOUNDED) if window is None else integer_pair("window", window, "(left, right)")

    if q.dim() == 2:
        q, k, v = _as_one_head("Q", q), _as_one_head("K", k), _as_one_head("V", v)
        out = None if out is None else _as_one_head("out", out)
    elif q.dim() != 4:
        raise ValueError(f"Q has shape {tuple(q.shape)}; it must be (B, S, H, D), or (S, D)")
    q, k, v = autocast_inputs(q, k, v)
    causal = require_flag("causal", causal)
    if mask is not None and k.dim() == 4:
        mask, causal = plain_mask("mask", mask, causal, False, (q.shape[1], k.shape[1]), q.device)
    call = Call(
        q,
        k,
        v,
        optional_number("scale", scale),
        causal,
        mask,
        left,
        right,
        optional_number("softcap", softcap),
        sinks,
        require_flag("return_lse", return_lse),
        strategy,
        # With `dynamic=True`, a float that is read from the defaults would make torch.compile start over.
        dropout_p=0.0,
    )
    return call, out


def _as_one_head(name: str, tensor: Tensor) -> Tensor:
    if tensor.dim() != 2:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be 2-D, like Q")
    return tensor[None, :, None]


def _needs_conversion(out: Tensor, call: Call) -> bool:
    """Under autocast the caller's `out` keeps its own dtype, and receives the result converted."""
    return out.dtype != call.q.dtype and out.dtype in DTYPES and autocast_dtype(call.q) is not None


def _write_into(out: Tensor, call: Call) -> Tensor | None:
    with torch.no_grad():
        target = torch.empty_like(out, dtype=call.q.dtype) if _needs_conversion(out, call) else out
        lse: Tensor = attention_into_op(target, *call)
        if target is not out:
            out.copy_(target)
    return lse

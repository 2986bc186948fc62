"""Tensors in e4m3, in PyTorch ops: for the reference, and for masks, which only the 16-bit kernels take."""

from __future__ import annotations

import torch
from torch import Tensor

from ..runtime.operand import Operand
from ..runtime.program import Program
from .call import E4M3, Call


def descale_of(call: Call, descale: Tensor | None, sequence: int | slice) -> Tensor | None:
    return None if descale is None else descale.expand(call.sequences, call.k.shape[-2])[sequence]


def dequantized(stored: Tensor, descale: Tensor | None) -> Tensor:
    """`stored` is (B, S, H, D), and `descale` (Hkv,) or (B, Hkv)."""
    if descale is None:
        return stored.float()
    return stored.float() * descale.repeat_interleave(stored.shape[2] // descale.shape[-1], -1)[..., None, :, None]


def quantized(values: Tensor, descale: Tensor | None) -> Tensor:
    """`values` is (S, Hkv, D), and `descale` (Hkv,)."""
    largest = torch.finfo(E4M3).max
    return (values if descale is None else values / descale[:, None]).clamp(-largest, largest).to(E4M3)


def widened(program: Program, call: Call) -> Call:
    """Add a step that copies a dense call's inputs in the output's dtype, and return the call on those."""
    copies = [program.new(x.shape, call.out_dtype) for x in call[:3]]
    program.call(_widen, call, copies)
    return without_fp8(call, copies)


def without_fp8(call: Call, copies: list[Operand]) -> Call:
    return call.with_inputs(*copies)._replace(q_descale=None, k_descale=None, v_descale=None)


def _widen(call: Call, copies: list[Tensor]) -> None:
    for copy, stored, descale in zip(copies, call[:3], call.descales):
        if copy.numel():
            copy.copy_(dequantized(stored, descale_of(call, descale, slice(None))))

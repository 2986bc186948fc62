"""A call of `sageattn`, of its varlen form or of a named variant, and all that can be wrong with one."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..exact.call import UNKNOWN
from ..exact.call import Call as ExactCall
from ..exact.checks import MAX_HEAD_DIM
from ..exact.masks.prepared import check_prepared
from ..runtime.checks import HALVES, check_mask, check_shapes, check_tensor, require_choice
from ..runtime.operand import Array
from .formats import HEAD_DIMS
from .tensors import rows_of

AUTOMATIC = "sageattn"
FP16_FUNCTION = "sageattn_qk_int8_pv_fp16_cuda"
FP8_FUNCTION = "sageattn_qk_int8_pv_fp8_cuda"
SM90_FUNCTION = "sageattn_qk_int8_pv_fp8_cuda_sm90"
VARLEN_FUNCTION = "sageattn_varlen"
GUARDED = (AUTOMATIC, VARLEN_FUNCTION)

_FP8_SUMS = {"fp32": "fp32", "fp32+fp32": "fp32_flushed", "fp32+fp16": "fp16_flushed"}
# How each named function sums for each `pv_accum_dtype`.
SUMS = {
    FP16_FUNCTION: {"fp32": "fp32", "fp16": "fp16", "fp16+fp32": "fp16_flushed"},
    FP8_FUNCTION: _FP8_SUMS,
    SM90_FUNCTION: _FP8_SUMS,
}


class Call(NamedTuple):
    """These are the op's arguments too. The tensors come first."""

    q: Array
    k: Array
    v: Array
    attn_mask: Array = None
    cu_seqlens_q: Array = None
    cu_seqlens_k: Array = None
    mask_table: Array = None  # these two and `mask_facts` are those of exact attention's Call
    mask_bits: Array = None
    function: str = AUTOMATIC
    heads_first: bool = False
    is_causal: bool = False
    sm_scale: float | None = None
    smooth_k: bool = True
    return_lse: bool = False
    return_quantized: bool = False
    qk_quant_gran: str = "per_thread"
    pv_accum_dtype: str = ""
    smooth_v: bool = False
    max_seqlen_q: int = UNKNOWN  # both only guide the plan
    max_seqlen_k: int = UNKNOWN
    mask_facts: Any = None

    @property
    def sequences(self) -> int:
        count: int = self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1
        return count

    @property
    def has_mask(self) -> bool:
        return self.attn_mask is not None or self.mask_table is not None

    def as_exact(self, **fields: Any) -> ExactCall:
        """The call is viewed `by_rows`."""
        mask = {"mask_table": self.mask_table, "mask_bits": self.mask_bits, "mask_facts": self.mask_facts}
        return ExactCall(
            self.q,
            self.k,
            self.v,
            self.attn_mask,
            causal=self.is_causal,
            caller="flash",
            top_left=True,
            **mask,
            **fields,
        )

    def by_rows(self) -> Call:
        """Raise on bad input, and view Q, K and V as (B, S, H, D). With offsets, B is 1. Sizes may be symbolic."""
        require_choice("function", self.function, (*GUARDED, *SUMS))
        q, k, v = self._packed_rows() if self.function == VARLEN_FUNCTION else self._dense_rows()
        for name, x in zip("qkv", (q, k, v)):
            check_tensor(name, x, HALVES if x is q else (q.dtype,), q, like="q" * (x is not q))
        check_shapes(q.shape, k.shape, v.shape, MAX_HEAD_DIM if self.function in GUARDED else HEAD_DIMS[-1], "qkv")
        require_choice("qk_quant_gran", self.qk_quant_gran, ("per_thread", "per_warp"))
        scores = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
        if self.has_mask:
            require_choice("function", self.function, (AUTOMATIC,))
        if not self.mask_table is self.mask_bits is self.mask_facts is None:
            check_prepared("attn_mask", self.mask_table, self.mask_bits, self.mask_facts, q, scores)
        if self.attn_mask is not None:
            check_mask("attn_mask", self.attn_mask, q, scores)
        if self.function in SUMS:
            require_choice("pv_accum_dtype", self.pv_accum_dtype, tuple(SUMS[self.function]))
        return Call(q, k, v, *self[3:])

    def _dense_rows(self) -> list[Array]:
        if self.cu_seqlens_q is not None or self.cu_seqlens_k is not None:
            raise ValueError(f"cu_seqlens_q or cu_seqlens_k is set, but {self.function} takes no offsets")
        return [rows_of(name, x, self.heads_first) for name, x in zip("qkv", self[:3])]

    def _packed_rows(self) -> list[Array]:
        if self.cu_seqlens_q is None or self.cu_seqlens_k is None or self.heads_first or self.return_lse:
            raise ValueError(f"{self.function} needs both offsets, and takes neither heads_first nor return_lse")
        for name, x in zip("qkv", self[:3]):
            if len(x.shape) != 3:
                raise ValueError(f"{name} has shape {tuple(x.shape)}; it must be (total, H, D)")
        if len(self.cu_seqlens_q.shape) != 1 or self.cu_seqlens_q.shape[0] < 1:
            raise ValueError(f"cu_seqlens_q has shape {tuple(self.cu_seqlens_q.shape)}; it must be (B + 1,)")
        for name, offsets in zip(self._fields[4:6], self[4:6]):
            check_tensor(name, offsets, (torch.int32, torch.int64), self.q, self.cu_seqlens_q.shape)
        return [x.unsqueeze(0) for x in self[:3]]


TENSORS = Call._fields.index("function")

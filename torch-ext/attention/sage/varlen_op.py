"""The `torch.library` op behind `sageattn_varlen`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._checks import check_offsets, check_tensor, reads_indices, resolve_scale
from .._gpu import gpu_of
from .._library import define_op
from .._no_gradients import refuse_backward
from .._operand import Operand, describe, describe_fake
from ..ragged import ops as exact_ops
from ..ragged.problem import UNKNOWN
from ..ragged.problem import Call as ExactCall
from .costs import Packed
from .pipeline import Recipe, Results
from .plan import VARLEN_FUNCTION, Problem, make_plan
from .tensors import check_size


class PackedCall(NamedTuple):
    """The op's arguments."""

    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int  # both only guide the plan, and are -1 if unknown
    max_seqlen_k: int
    is_causal: bool
    sm_scale: float | None
    smooth_k: bool
    return_quantized: bool

    @property
    def sequences(self) -> int:
        return self.cu_seqlens_q.shape[0] - 1

    def problem(self, operand: Callable[[Tensor], Operand]) -> Problem:
        for name, tensor in zip("qkv", self[:3]):
            if tensor.dim() != 3:
                raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be (total, H, D)")
        if self.cu_seqlens_q.dim() != 1 or self.cu_seqlens_q.shape[0] < 1:
            raise ValueError(f"cu_seqlens_q has shape {tuple(self.cu_seqlens_q.shape)}; it must be (B + 1,)")
        for name, offsets in zip(self._fields[3:5], self[3:5]):
            check_tensor(name, offsets, (torch.int32, torch.int64), self.q, self.cu_seqlens_q.shape)
        q, k, v = (operand(tensor[None]) for tensor in self[:3])
        packed = Packed(self.sequences, self.max_seqlen_q, self.max_seqlen_k)
        return Problem(q, k, v, VARLEN_FUNCTION, self.is_causal, smooth_k=self.smooth_k, packed=packed)

    def new_out(self) -> Tensor:
        return self.q.new_empty((*self.q.shape[:2], self.v.shape[2]))

    def new_quantized(self) -> Tensor:
        return self.q.new_zeros((self.sequences, self.q.shape[1]) if self.return_quantized else 0, dtype=torch.bool)


def _varlen(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = PackedCall(*arguments)
    q, k, v = call[:3]
    recipe = make_plan(call.problem(describe), gpu_of(q.device))
    scale, quantized = resolve_scale("sm_scale", call.sm_scale, q.shape[2]), call.new_quantized()
    given = (("cu_seqlens_q", call.cu_seqlens_q, len(q)), ("cu_seqlens_k", call.cu_seqlens_k, len(k)))
    for name, offsets, total in given:
        # Each sequence may add a tile.
        check_size(name, (offsets.shape[0], 1, q.shape[1], 0))
        if reads_indices(offsets):
            check_offsets(name, offsets, total)
    # An offset that is out of bounds stays so.
    starts, key_starts = ((x if x.dtype == torch.int32 else x.clamp(-1, n + 1).int()).contiguous() for _, x, n in given)

    if recipe is None or 0 in (q.numel(), k.numel(), call.sequences):
        exact = ExactCall(q, k, v, starts, key_starts, softmax_scale=scale, causal=call.is_causal, top_left=True)
        hinted = exact._replace(
            max_seqlen_q=max(call.max_seqlen_q, UNKNOWN), max_seqlen_k=max(call.max_seqlen_k, UNKNOWN)
        )
        return exact_ops.compute(hinted)[0], quantized
    out = call.new_out()
    results = Results(out[None], None, quantized if call.return_quantized else None)
    if q.is_cuda:
        recipe.run(q[None], k[None], v[None], scale, results, starts, key_starts)
    else:
        _run_one_by_one(recipe, call, scale, results)
    return out, quantized


def _run_one_by_one(recipe: Recipe, call: PackedCall, scale: float, results: Results) -> None:
    # Rows that have no key, or no sequence, stay zero.
    out, starts, key_starts = results.out.zero_(), call.cu_seqlens_q.tolist(), call.cu_seqlens_k.tolist()
    for index in range(call.sequences):
        rows, keys = slice(*starts[index : index + 2]), slice(*key_starts[index : index + 2])
        if rows.start < rows.stop and keys.start < keys.stop:
            own = Results(out[:, rows], None, None if results.quantized is None else results.quantized[index])
            recipe.run(call.q[None, rows], call.k[None, keys], call.v[None, keys], scale, own)


def _varlen_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = PackedCall(*arguments)
    call.problem(describe_fake).check()
    return call.new_out(), call.new_quantized()


varlen_op = define_op(
    "sageattn_varlen(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt max_seqlen_q, "
    "SymInt max_seqlen_k, bool is_causal, float? sm_scale, bool smooth_k, bool return_quantized) "
    "-> (Tensor out, Tensor quantized)",
    _varlen,
    _varlen_fake,
)
refuse_backward("sageattn_varlen")

"""Attention over a sequence that is cut among the ranks of a process group. K and V go round the ring."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..api.arguments import optional_number, require_flag, require_integer, require_tensor
from ..api.merge import merge_attention_states
from ..dispatch.autocast import autocast_inputs
from ..dispatch.backward import differentiate
from ..dispatch.exact import attend
from ..exact.backward.call import BackwardCall
from ..exact.call import Call
from ..exact.checks import check
from ..runtime.checks import require_choice
from ..runtime.torch_private import has_tangent

LAYOUTS = ("contiguous", "zigzag")
_ALL = slice(None)


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    *,
    causal: bool = False,
    group: dist.ProcessGroup | None = None,
    layout: str = "contiguous",
    sm_margin: int = 8,
) -> Tensor:
    """`attention` over the whole sequence, with gradients. Every rank calls it, with the same shapes and options.

    Args:
        q: this rank's part, (B, S/ranks, Hq, D).
        k: (B, S/ranks, Hkv, D).
        v: (B, S/ranks, Hkv, Dv).
        scale: any finite number; 1/sqrt(D) by default.
        causal: by the positions in the whole sequence.
        group: the default process group if None.
        layout: "contiguous" if rank r has the r-th part. "zigzag" if it has parts r and 2*ranks-1-r of 2*ranks, which
            gives all ranks the same causal work.
        sm_margin: SMs that the kernels leave free for the transfers, if there are several ranks.

    Returns:
        This rank's part of the output.
    """
    q, k, v = autocast_inputs(*(require_tensor(name, x) for name, x in zip("qkv", (q, k, v))))
    require_choice("layout", layout, LAYOUTS)
    call = Call(q, k, v, scale=optional_number("scale", scale), causal=require_flag("causal", causal))
    check(call._replace(sm_margin=require_integer("sm_margin", sm_margin)))
    if call.is_fp8:
        raise TypeError("k is float8_e4m3fn; ring_attention takes only 16 or 32 bits")
    if causal and k.shape[1] != q.shape[1]:
        raise ValueError(f"k has length {k.shape[1]}; with causal it must be {q.shape[1]}, like q")
    if layout == "zigzag" and q.shape[1] % 2:
        raise ValueError(f"q has length {q.shape[1]}; the zigzag layout needs an even one")
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("ring_attention needs a process group; call torch.distributed.init_process_group first")
    if dist.get_rank(group) < 0:
        raise ValueError("group does not hold this process; only its own ranks may call ring_attention")
    if any(map(has_tangent, (q, k, v))):
        raise NotImplementedError("ring_attention has no forward-mode gradients")
    ring = Ring(group, call.causal, layout, sm_margin if dist.get_world_size(group) > 1 else 0)
    out: Tensor = _RingAttention.apply(q, k, v, call.resolved_scale(), ring)
    return out


class Part(NamedTuple):
    """The queries that see some of another rank's keys, and those keys."""

    queries: slice
    keys: slice
    causal: bool = False

    def call(self, q: Tensor, k: Tensor, v: Tensor, scale: float, sm_margin: int) -> Call:
        inputs = (q[:, self.queries], k[:, self.keys], v[:, self.keys])
        return Call(*inputs, scale=scale, causal=self.causal, return_lse=True, sm_margin=sm_margin)


class Transfer:
    """Sends tensors to the next rank, and receives their like from the one before."""

    def __init__(self, group: dist.ProcessGroup | None, tensors: Sequence[Tensor], tag: int) -> None:
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        self.sent = [x.contiguous() for x in tensors]
        self.received = [torch.empty_like(x) for x in self.sent] if ranks > 1 else self.sent
        operations = [
            dist.P2POp(action, x, group=group, tag=tag + index, group_peer=(rank + offset) % ranks)
            for action, own, offset in ((dist.isend, self.sent, 1), (dist.irecv, self.received, -1))
            for index, x in enumerate(own)
            if ranks > 1 and x.numel()
        ]
        self.requests = dist.batch_isend_irecv(operations) if operations else []

    def wait(self) -> list[Tensor]:
        for request in self.requests:
            request.wait()
        return self.received


class Ring(NamedTuple):
    group: dist.ProcessGroup | None
    causal: bool
    layout: str
    sm_margin: int

    def visit(self, k: Tensor, v: Tensor) -> Iterator[tuple[Part | None, Tensor, Tensor]]:
        """Yield each rank's K and V, this one's first. The next travel while the caller works on these."""
        rank, ranks = dist.get_rank(self.group), dist.get_world_size(self.group)
        for step in range(ranks):
            transfer = Transfer(self.group, (k, v), 0) if step + 1 < ranks else None
            yield self._part(rank, (rank - step) % ranks, k.shape[1] // 2), k, v
            if transfer is not None:
                k, v = transfer.wait()

    def _part(self, rank: int, source: int, half: int) -> Part | None:
        if not self.causal or source == rank:
            return Part(_ALL, _ALL, self.causal)
        if self.layout == "contiguous":
            return Part(_ALL, _ALL) if source < rank else None
        return Part(_ALL, slice(half)) if source < rank else Part(slice(half, None), _ALL)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, ring: Ring) -> Tensor:
        out = q.new_zeros((*q.shape[:3], v.shape[3]), dtype=torch.float32)
        lse = out.new_full((len(q), q.shape[2], q.shape[1]), -torch.inf)
        for part, keys, values in ring.visit(k, v):
            if part is not None:
                rows = part.queries
                own_out, own_lse = attend(part.call(q, keys, values, scale, ring.sm_margin))
                with torch.autocast(q.device.type, enabled=False):
                    merged = merge_attention_states([out[:, rows], own_out.float()], [lse[:, :, rows], own_lse])
                out[:, rows], lse[:, :, rows] = merged
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.scale, ctx.ring = scale, ring
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        """The sums for K and V follow them round the ring a step behind, and end where they started."""
        q, k, v, out, lse = ctx.saved_tensors
        grad_q, *sums = (x.new_zeros(x.shape, dtype=torch.float32) for x in (q, k, v))
        transfer = None
        for part, keys, values in ctx.ring.visit(k, v):
            if part is not None:
                rows = part.queries
                results = (grad_out[:, rows], None, out[:, rows], lse[:, :, rows], False, True)
                call = part.call(q, keys, values, ctx.scale, ctx.ring.sm_margin)
                own_q, *own = differentiate(BackwardCall(*results, call))[:3]
                grad_q[:, rows] += own_q
            if transfer is not None:
                sums = transfer.wait()
            if part is not None:
                for total, gradient in zip(sums, own):
                    total[:, part.keys] += gradient
            transfer = Transfer(ctx.ring.group, sums, 2)
        assert transfer is not None
        return (*(x.to(q.dtype) for x in (grad_q, *transfer.wait())), None, None)

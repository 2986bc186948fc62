"""Attention on DTensors: each rank attends to its own sequences or heads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..runtime.operand import contiguous_strides

BATCH, HEADS = range(2)
# Each tensor's dimensions of sequences and of heads, counted from the end. One that it lacks or has once is broadcast.
_ROWS, _SCORES, _LSE, _BY_HEAD = (-4, -2), (-4, -3), (-3, -2), (-2, -1)
DIMS = {
    **dict.fromkeys(("q", "k", "v", "out", "grad_out"), _ROWS),
    **dict.fromkeys(("mask", "attn_mask", "mask_table"), _SCORES),
    **dict.fromkeys(("lse", "grad_lse"), _LSE),
    **dict.fromkeys(("alibi_slopes", "sinks", "q_descale", "k_descale", "v_descale"), _BY_HEAD),
}


def is_sharded(tensor: Tensor) -> bool:
    """Say whether it is a DTensor. Importing that class would take a second."""
    return type(tensor) is not Tensor and hasattr(tensor, "placements")


def run_sharded(run: Callable[[Any], Sequence[Any]], call: Any) -> tuple[Any, ...]:
    """`call` is of any family, checked, and viewed by rows. Its Q is a DTensor. Plain tensors count as replicated."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    mesh, cuts, fields = call.q.device_mesh, _cuts(call.q, call.k), []
    for name, value in zip(call._fields, call):
        if name == "seed" and value is not None:
            # Shards must drop different weights, and replicas the same.
            for index, cut in enumerate(cuts):
                value = value if cut is None else value * 1000003 + mesh.get_local_rank(index)
        elif isinstance(value, Tensor):
            whole = value if is_sharded(value) else DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim)
            placements = _placements(value.shape, DIMS.get(name), cuts)
            summed = [Partial() if cut is not None and x.is_replicate() else x for x, cut in zip(placements, cuts)]
            value = whole.redistribute(mesh, placements).to_local(grad_placements=summed)  # type: ignore[attr-defined]
        fields.append(value)

    def joined(local: Any, shape: Any, dims: tuple[int, int]) -> Tensor:
        placements = _placements(shape, dims, cuts)
        return DTensor.from_local(local, mesh, placements, shape=tuple(shape), stride=contiguous_strides(shape))  # type: ignore[arg-type]

    out_shape, lse_shape = (*call.q.shape[:-1], call.v.shape[-1]), (*call.q.shape[:-3], *call.q.shape[-2:-4:-1])
    out, lse, *quantized = run(type(call)(*fields))
    return (
        joined(out, out_shape, _ROWS),
        joined(lse, lse_shape, _LSE) if call.return_lse else None,
        *(joined(x, lse_shape[:2], _BY_HEAD) if call.return_quantized else None for x in quantized),
    )


def _cuts(q: Any, k: Tensor) -> list[int | None]:
    """Say what each dimension of the mesh divides. Q keeps a cut of its batch, and trades others for one of heads."""
    cuts: list[int | None] = []
    heads, kv_heads = q.shape[-2], k.shape[-2]
    for index, placement in enumerate(q.placements):
        ranks = q.device_mesh.size(index)
        if q.dim() == 4 and placement.is_shard(0) and q.shape[0] > 1:
            cuts.append(BATCH)
        elif (
            not placement.is_replicate()
            and heads > 1
            and heads % ranks == 0
            and (k.shape[-2] == 1 or kv_heads % ranks == 0)
        ):
            cuts.append(HEADS)
            heads, kv_heads = heads // ranks, kv_heads // ranks
        else:
            cuts.append(None)
    return cuts


def _placements(shape: Any, dims: tuple[int, int] | None, cuts: list[int | None]) -> list[Any]:
    from torch.distributed.tensor import Replicate, Shard

    found = [-1 if cut is None or dims is None else len(shape) + dims[cut] for cut in cuts]
    return [Shard(dim) if dim >= 0 and shape[dim] != 1 else Replicate() for dim in found]

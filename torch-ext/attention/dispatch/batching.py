"""The `torch.vmap` rules of exact attention. All samples become more sequences, or more heads, of one call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..exact.call import DESCALES
from .backward import attention_backward_op, ragged_attention_backward_op
from .exact import attention_op, ragged_attention_op, softmax_attention_op
from .library import LIBRARY
from .schemas import DENSE_FIELDS, RAGGED_FIELDS
from .sharding import BATCH, DIMS, HEADS

_RESULTS = ("grad_out", "grad_lse", "out", "lse")
# With these, sequences cannot be joined: they are shared by all, or say where each lies.
_SPAN_SEQUENCES = ("sinks", "alibi_slopes", "cu_seqlens_q", "cached", "seqused_q", "seqused_k")


def _rule(
    op: Callable[..., Any],
    fields: tuple[str, ...],
    results: tuple[str, ...],
    info: Any,
    in_dims: Sequence[int | None],
    *arguments: Any,
) -> tuple[tuple[Tensor, ...], int]:
    """`results` names the tensor that each result is laid out like."""
    count, given = info.batch_size, dict(zip(fields, arguments))
    batched = {name: given[name].movedim(dim, 0) for name, dim in zip(fields, in_dims) if isinstance(dim, int)}
    # Dropout depends on a weight's sequence and head, and one call has only one set of indices or bits.
    if any(given.get(name) is not None for name in ("seed", "mask_table", *DESCALES)) or batched.keys() - DIMS.keys():
        samples = (op(*(given | {name: x[index] for name, x in batched.items()}).values()) for index in range(count))
        return tuple(map(torch.stack, zip(*samples))), 0

    cut = BATCH if all(given.get(name) is None or given[name] is False for name in _SPAN_SEQUENCES) else HEADS
    dims = {
        name: DIMS["mask" if given.get("heads_first") and x == DIMS["q"] else name][cut] for name, x in DIMS.items()
    }
    size = batched["q"].shape[dims["q"]] if "q" in batched else given["q"].shape[dims["q"]]
    joined = {}
    for name in dims.keys() & given.keys():
        if given[name] is not None:
            x = batched[name] if name in batched else given[name].expand(count, *given[name].shape)
            joined[name] = _join(_widen_mask(x, dims[name], size) if name == "mask" else x, dims[name])

    found = []
    for name, x in zip(results, op(*(given | joined).values())):
        # A result that was not asked for is empty.
        x = x.expand(count, 0) if x.shape == (0,) else _part(x, dims[name], count)
        if name == "mask" and given["mask_gradient"]:
            shape = batched[name].shape[1:] if name in batched else given[name].shape
            x = x.sum_to_size(count, *(1,) * (4 - len(shape)), *shape).reshape(count, *shape)
        found.append(x)
    return tuple(found), 0


def _widen_mask(mask: Tensor, dim: int, size: int) -> Tensor:
    """Give the samples of a mask four dimensions, and their full size in the one that is joined."""
    mask = mask[(slice(None), *(None,) * (5 - mask.dim()))]
    return mask.expand(*mask.shape[:dim], size, *mask.shape[dim + 1 :])


def _join(samples: Tensor, dim: int) -> Tensor:
    return samples.movedim(0, dim - 1).flatten(dim - 1, dim)


def _part(joined: Tensor, dim: int, count: int) -> Tensor:
    return torch.unflatten(joined, dim, (count, joined.shape[dim] // count)).movedim(dim - 1, 0)


def _matrices_rule(info: Any, in_dims: Sequence[int | None], *arguments: Any) -> tuple[Tensor, int]:
    q, k, v = (
        (x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0))[:, :, None]
        for x, dim in zip(arguments[:3], in_dims)
    )
    # The fake has the checks of one sample.
    softmax_attention_op(*(torch.empty_like(x[0, :, 0], device="meta") for x in (q, k, v)), arguments[3])
    return attention_op(q, k, v, arguments[3])[0][:, :, 0], 0


for _op, _fields, _results in (
    (attention_op, DENSE_FIELDS, ("out", "lse")),
    (ragged_attention_op, RAGGED_FIELDS, ("out", "lse")),
    (attention_backward_op, (*_RESULTS, "mask_gradient", "partial", *DENSE_FIELDS), ("q", "k", "v", "mask", "sinks")),
    (ragged_attention_backward_op, (*_RESULTS, *RAGGED_FIELDS, "partial"), ("q", "k", "v", "sinks")),
):
    torch.library.register_vmap(_op, partial(_rule, _op, _fields, _results), lib=LIBRARY)
torch.library.register_vmap(softmax_attention_op, _matrices_rule, lib=LIBRARY)

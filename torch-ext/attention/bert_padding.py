"""Taking a batch's padding out and putting it back, with the names and arguments of `flash_attn.bert_padding`."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from .api.arguments import require_tensor
from .runtime.checks import check_tensor

__all__ = ["index_first_axis", "index_put_first_axis", "pad_input", "unpad_input"]


def index_first_axis(tensor: Tensor, indices: Tensor) -> Tensor:
    """Return the rows at these indices."""
    return require_tensor("tensor", tensor).index_select(0, require_tensor("indices", indices))


def index_put_first_axis(values: Tensor, indices: Tensor, length: int) -> Tensor:
    """Return so many rows, with `values` at these indices and zeros elsewhere."""
    zeros = require_tensor("values", values).new_zeros(length, *values.shape[1:])
    return zeros.index_copy_(0, require_tensor("indices", indices).long(), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Lay a batch's real rows end to end, for the varlen functions. This waits for the GPU.

    Args:
        hidden_states: (B, S, ...).
        attention_mask: (B, S), and nonzero for a real row.
        unused_mask: (B, S), and nonzero for a row that is kept although it is not real.

    Returns:
        The rows that are kept; their int64 places in the flattened B x S; the int32 offsets (B + 1,); the longest
        length, as an int; and each sequence's number of real rows, (B,) in int32.
    """
    if require_tensor("hidden_states", hidden_states).dim() < 2:
        raise ValueError(f"hidden_states has shape {tuple(hidden_states.shape)}; it must be (B, S, ...)")
    real = _flags("attention_mask", attention_mask, hidden_states)
    kept = real if unused_mask is None else real | _flags("unused_mask", unused_mask, hidden_states)
    lengths, indices = kept.sum(1, dtype=torch.int32), kept.flatten().nonzero()[:, 0]
    offsets = pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    longest = int(lengths.max()) if len(lengths) else 0
    used = lengths if unused_mask is None else real.sum(1, dtype=torch.int32)
    return index_first_axis(hidden_states.flatten(0, 1), indices), indices, offsets, longest, used


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undo `unpad_input`: return (batch, seqlen, ...), with zeros for the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def _flags(name: str, mask: Tensor, beside: Tensor) -> Tensor:
    check_tensor(name, require_tensor(name, mask), (mask.dtype,), beside, beside.shape[:2])
    return mask.bool()

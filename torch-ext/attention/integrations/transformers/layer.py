"""One layer's call: how its mask and its keywords together decide what each query sees."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...api.flash import flash_attn_varlen_func
from ..introspection import trusts_causal_flag
from .arguments import Options
from .mask import LazyMask
from .pattern import NO_WINDOW, Pattern, can_read, restrict, with_lengths

# Each layer gets the same offsets, and only the first need wait for the GPU to check them.
_CHECKED_OFFSETS: weakref.WeakValueDictionary[tuple[int, int], Tensor] = weakref.WeakValueDictionary()


class Layer(NamedTuple):
    """Q, K and V are (B, S, H, D)."""

    module: nn.Module
    q: Tensor
    k: Tensor
    v: Tensor
    options: Options

    @property
    def sinks(self) -> Tensor | None:
        return self.options.s_aux if self.options.sinks is None else self.options.sinks

    @property
    def changes_scores(self) -> bool:
        """Whether it has something for each query, which only the kernels for masks can take."""
        options, sinks = self.options, self.sinks
        selects = options.indices is not None or options.block_indices is not None
        return selects or options.position_bias is not None or (sinks is not None and sinks.dim() > 1)

    def is_causal(self) -> bool:
        """This decides where no mask says so."""
        if self.options.is_causal is not None:
            return bool(self.options.is_causal)
        return bool(getattr(self.module, "is_causal", False)) and trusts_causal_flag(type(self.module))

    def window(self) -> tuple[int, int]:
        """The keyword, as transformers hands it to FlashAttention."""
        size = self.options.sliding_window
        if isinstance(size, (tuple, list)):
            return size[0], size[1]
        return (size - 1, size - 1) if size else NO_WINDOW

    def keywords(self, causal: bool, window: tuple[int, int]) -> dict[str, Any]:
        """Return the keywords for the `flash_attn_*` functions."""
        scores = {"softmax_scale": self.options.scaling, "softcap": self.options.softcap, "s_aux": self.sinks}
        return {**scores, "causal": causal, "window_size": window}

    def has_offsets(self, pattern: Pattern) -> bool:
        """Whether the caller's own offsets divide the batch. Padding, chunks and dense masks take their place."""
        given = self.options.cu_seq_lens_q is not None and self.options.cu_seq_lens_k is not None
        may_be_chunked = pattern.sequence_ids is not None and pattern.window != NO_WINDOW
        return given and pattern.kept is None and pattern.dense is None and not may_be_chunked

    def offsets(self) -> tuple[Tensor, Tensor]:
        assert self.options.cu_seq_lens_q is not None
        queries, keys = self.options.cu_seq_lens_q, self.options.cu_seq_lens_k
        return queries.to(self.q.device, torch.int32), keys.to(self.q.device, torch.int32)

    def attend_by_offsets(self, k: Tensor, v: Tensor, **keywords: Any) -> Tensor:
        """Returns (tokens, H, Dv)."""
        q, k, v, (query_offsets, key_offsets) = self.q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), self.offsets()
        # A tensor stands for a length that is not known.
        queries, keys = (q if hint is None else hint for hint in (self.options.max_length_q, self.options.max_length_k))
        out = flash_attn_varlen_func(q, k, v, query_offsets, key_offsets, queries, keys, **keywords)
        assert isinstance(out, Tensor)
        return out


def layer_pattern(layer: Layer, mask: Tensor | None, flash_name: bool) -> Pattern:
    keys = layer.k.shape[1]
    window = layer.window() if flash_name else NO_WINDOW
    if isinstance(mask, LazyMask):
        source = mask.source
        if source.shape == (layer.q.shape[0], 1, layer.q.shape[1], keys) and not source.may_have_changed():
            return _source_pattern(layer, mask, window)
        mask = source.read()
    if mask is None:
        if layer.options.block_indices is not None:
            raise NotImplementedError(
                f"{type(layer.module).__name__} passes block_indices but withholds its padding mask from any "
                'implementation except "eager" and "sdpa"; use one of those'
            )
        if not flash_name and layer.has_offsets(Pattern(keys)):
            _check_offsets(layer)
        images = _image_ids(layer) if flash_name else None
        return with_lengths(Pattern(keys, layer.is_causal(), window, sequence_ids=images), layer.q.shape[1])
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask is a {type(mask).__name__}; org/attention takes a tensor")
    # FlashAttention is given a model's own padding mask, in any dtype. Otherwise a floating mask is one to add.
    if mask.shape == (layer.q.shape[0], keys) and (flash_name or not mask.is_floating_point()):
        return with_lengths(Pattern(keys, layer.is_causal(), window, mask.bool()), layer.q.shape[1])
    mask = mask[..., :keys] if mask.shape[-1] > keys else mask
    return Pattern(keys, dense=mask if mask.dtype == torch.bool or mask.is_floating_point() else mask.float())


def _source_pattern(layer: Layer, mask: LazyMask, window: tuple[int, int]) -> Pattern:
    pattern, positions, queries = mask.source.pattern, layer.options.position_ids, layer.q.shape[1]
    if window != NO_WINDOW and not pattern.positional and pattern.dense is None and queries == pattern.keys > 1:
        return pattern._replace(window=window, spans=None, sequences=None)
    whole = pattern.causal and queries == pattern.keys > 1 and pattern.sequence_ids is None and pattern.dense is None
    if not whole or positions is None or positions.dim() != 2 or layer.has_offsets(pattern):
        return pattern
    describes_the_batch = positions.shape[1] == queries and positions.shape[0] in (1, layer.q.shape[0])
    return mask.source.cut_at_restarts(positions) if describes_the_batch else pattern


def _image_ids(layer: Layer) -> Tensor | None:
    """In place of a mask, Pixtral may give only each patch's coordinates. An image starts where they are all 0."""
    positions, (batch, queries) = layer.options.position_ids, layer.q.shape[:2]
    if positions is None or batch != 1 or positions.shape != (queries, 2) or layer.options.cu_seq_lens_q is not None:
        return None
    return (positions == 0).all(1).cumsum(0)[None]


def _check_offsets(layer: Layer) -> None:
    """A model may pass the offsets of its text on to an encoder, whose tokens they do not describe."""
    offsets, total = layer.options.cu_seq_lens_k, layer.k.shape[0] * layer.k.shape[1]
    if not can_read(offsets) or _CHECKED_OFFSETS.get((id(offsets), total)) is offsets:
        return
    if int(offsets[-1]) != total:
        raise ValueError(
            f"cu_seq_lens_k ends at {int(offsets[-1])}, but {type(layer.module).__name__} has {total} keys; "
            "pack with position_ids alone"
        )
    _CHECKED_OFFSETS[id(offsets), total] = offsets


def score_mask(layer: Layer, pattern: Pattern) -> Tensor | None:
    """The pattern's tensors, the selected keys and the position bias, as one mask."""
    options, mask, keys = layer.options, pattern.mask(), pattern.keys
    if layer.has_offsets(pattern):
        queries, own_keys = (
            _sequence_ids(x, layer.q.shape[0], size) for x, size in zip(layer.offsets(), (layer.q.shape[1], keys))
        )
        mask = restrict(mask, queries[:, None, :, None] == own_keys[:, None, None])
    if options.indices is not None:
        selected = _selected(options.indices, keys)
        mask = restrict(mask, selected[:, None] if selected.dim() == 3 else selected)
    if options.block_indices is not None:
        mask = restrict(mask, _selected_blocks(layer, options.block_indices, keys))
    if options.position_bias is None:
        return mask
    bias = options.position_bias[..., :keys]
    if mask is None:
        return bias
    return restrict(bias, mask) if mask.dtype == torch.bool else bias + mask


def _sequence_ids(offsets: Tensor, batch: int, length: int) -> Tensor:
    places = torch.arange(batch * length, device=offsets.device, dtype=torch.int32)
    return torch.searchsorted(offsets, places, right=True).view(batch, length)


def _selected(indices: Tensor, count: int) -> Tensor:
    """An index outside of the range selects nothing."""
    places = torch.where((indices >= 0) & (indices < count), indices, count).long()
    return indices.new_zeros((*indices.shape[:-1], count + 1), dtype=torch.bool).scatter(-1, places, True)[..., :count]


def _selected_blocks(layer: Layer, indices: Tensor, keys: int) -> Tensor:
    size: int = layer.module.indexer.block_size  # type: ignore[assignment, union-attr]
    blocks = _selected(indices, -(-keys // size))
    return blocks.repeat_interleave(layer.q.shape[2] // indices.shape[1], 1).repeat_interleave(size, -1)[..., :keys]

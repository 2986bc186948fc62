"""The keywords that reach an attention function. A model passes on whatever it was called with and does not use."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor, nn

from ..introspection import is_for_other_parts


class Options(NamedTuple):
    """Holds the keywords that can change the result, by transformers' names."""

    dropout: float = 0.0
    scaling: float | None = None
    is_causal: bool | None = None
    sliding_window: int | tuple[int, int] | None = None
    softcap: float | None = None
    s_aux: Tensor | None = None  # a sink for each head
    sinks: Tensor | None = None  # the same, or one for each query as (B, H, Sq, 1)
    position_bias: Tensor | None = None
    indices: Tensor | None = None  # (B, Sq, k): the only keys that each query sees
    block_indices: Tensor | None = None  # (B, groups of heads, Sq, k): the same for blocks of keys
    position_ids: Tensor | None = None
    cu_seq_lens_q: Tensor | None = None
    cu_seq_lens_k: Any = None  # under continuous batching, this and the next may be dicts by the layer's type
    max_length_k: Any = None
    max_length_q: int | Tensor | None = None
    deterministic: bool | None = None
    # Those of continuous batching.
    cache: Any = None
    read_index: Any = None
    write_index: Any = None
    block_table: Tensor | None = None
    k_cache: Tensor | None = None
    v_cache: Tensor | None = None


_FIELDS = {name: name for name in Options._fields} | {"max_seqlen_q": "max_length_q", "max_seqlen_k": "max_length_k"}
# These are for a model's other parts, its loss or its outputs.
HARMLESS = frozenset(
    """
    use_cache past_key_values cache_position cache_params layer_idx seq_idx position_embeddings rope_deltas
    labels shift_labels num_items_in_batch ignore_index logits_to_keep num_logits_to_keep logits_indices
    logits_processor_args skip_logits skip_lm_head training token_type_ids mm_token_type_ids special_tokens_mask
    offset_mapping overflow_to_sample_mapping length task_ids adapter_names inputs_embeds interpolate_pos_encoding
    second_per_grid_ts original_sizes reshaped_input_sizes spatial_shapes is_first_iteration next_sequence_length
    grid_thw patch_attention_mask do_pooling moshi_delay_pattern_mask user_delay_pattern_mask t_cond timestep_embeds
    """.split()  # noqa: SIM905
)
_HARMLESS_PREFIXES = (
    "output_",
    "return_",
    "input_",
    "pixel_",
    "image_",
    "video_",
    "audio_",
    "vision_",
    "encoder_",
    "decoder_",
)


def read_options(module: nn.Module, keywords: dict[str, Any]) -> Options:
    known = {}
    for name, value in keywords.items():
        if name in _FIELDS:
            known[_FIELDS[name]] = value
        elif not (value is None or value is False or _is_harmless(module, name)):
            raise NotImplementedError(
                f"the model passes {name} to attention, which may change the result, and org/attention does not know "
                'it. Remove it if it is among your inputs, or else use attn_implementation="eager"'
            )
    return Options(**known)


def _is_harmless(module: nn.Module, name: str) -> bool:
    return name in HARMLESS or name.startswith(_HARMLESS_PREFIXES) or is_for_other_parts(type(module), name)

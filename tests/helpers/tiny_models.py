"""Any model type of transformers, shrunk by the names of its config's fields and given random weights."""

import copy
import dataclasses
import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, CONFIG_MAPPING_NAMES

VOCABULARY, WIDTH, HEADS, WINDOW, IMAGE_SIDE, PATCH = 200, 64, 4, 7, 32, 8
# Ordinary tokens lie below this, and those for images and the like above.
FIRST_SPECIAL = 150
OLDEST_TRANSFORMERS = transformers.__version__.startswith("5.17.")
MAX_PARAMETERS = 40e6
# The first that has a class for a model type gives it.
HEADS_BY_PRIORITY = (
    "FOR_IMAGE_TEXT_TO_TEXT",
    "FOR_SEQ_TO_SEQ_CAUSAL_LM",
    "FOR_SPEECH_SEQ_2_SEQ",
    "FOR_MASKED_LM",
    "FOR_CAUSAL_LM",
)

_SIZES = (
    (
        VOCABULARY,
        """vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size
        shape_vocab_size""",
    ),
    (
        WIDTH,
        """hidden_size d_model n_embd embed_dim dim emb_dim embedding_size hidden_dim intermediate_size d_ff ffn_dim
        encoder_ffn_dim decoder_ffn_dim n_inner moe_intermediate_size shared_expert_intermediate_size projection_dim
        shared_intermediate_size intermediate_size_mlp out_hidden_size word_embed_proj_dim ffn_hidden_size mlp_dim
        encoder_hidden_size decoder_hidden_size cross_attention_hidden_size output_hidden_size dense_intermediate_size
        expert_ffn_hidden_size pooler_hidden_size lru_width attention_hidden_size encoder_intermediate_size d_embed
        decoder_intermediate_size text_hidden_size projector_hidden_size output_dim qformer_text_hidden_size
        vision_output_dim projector_input_dim projector_output_dim expert_intermediate_size codebook_dim
        shared_experts_intermediate_size upsample_initial_channel""",
    ),
    (
        HEADS,
        """num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads attention_heads
        encoder_num_attention_heads decoder_num_attention_heads swa_num_attention_heads linear_num_value_heads
        num_experts num_local_experts n_routed_experts moe_num_experts index_n_heads indexer_n_heads zero_expert_num
        linear_num_heads index_block_size num_conv_pos_embedding_groups mm_tokens_per_image""",
    ),
    (
        2,
        """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers depth
        num_encoder_layers encoder_num_hidden_layers decoder_num_hidden_layers num_experts_per_tok moe_topk moe_k
        linear_num_key_heads index_topk_blocks o_groups top_k_experts num_key_value_heads num_kv_heads
        encoder_num_key_value_heads decoder_num_key_value_heads swa_num_key_value_heads""",
    ),
    (1, "n_group topk_group first_k_dense_replace mamba_n_groups n_groups index_local_blocks n_shared_experts"),
    (0, "num_kv_shared_layers"),
    (
        WIDTH // HEADS,
        """head_dim d_kv v_head_dim kv_channels global_head_dim swa_head_dim linear_key_head_dim linear_value_head_dim
        index_head_dim indexer_head_dim kv_lora_rank q_lora_rank o_lora_rank hidden_size_per_layer_input mamba_d_state
        state_size ssm_state_size mamba_chunk_size num_conv_pos_embeddings linear_head_dim mamba_d_head mamba_head_dim
        attention_head_dim qk_rope_head_dim""",
    ),
    (8, "qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads index_topk"),
    (WINDOW, "sliding_window sliding_window_size attention_chunk_size attention_window_size"),
    (2 * WINDOW, "local_attention"),
    (IMAGE_SIDE, "image_size"),
    (PATCH, "patch_size"),
)
SIZES = {name: size for size, names in _SIZES for name in names.split()}
_QWEN4 = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
_SWIN = {"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4, "patch_size": 2}
_SPARSE_BLOCKS = "minimax_m3_sparse" if OLDEST_TRANSFORMERS else "indexed_attention"
_GEMMA4 = {"global_head_dim": 32}
# What the names alone do not settle, and features that are off by default.
CHANGES = {
    "bamba": {"attn_layer_indices": [1]},
    "blip-2": {"image_token_index": FIRST_SPECIAL, "num_query_tokens": 4},
    "beit": {"use_relative_position_bias": True},
    "chameleon": {"vocabulary_map": {"<image>": FIRST_SPECIAL}, "vq_config": {"base_channels": 32}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": WIDTH}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "diffusion_gemma": {"text_config": _GEMMA4},
    "donut-swin": _SWIN,
    "embedding_gemma2": {"text_config": _GEMMA4},
    "embedding_gemma2_text": _GEMMA4,
    "falcon_h1": {"mamba_d_ssm": 2 * WIDTH},
    "gemma2": {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16},
    "gemma4": {"text_config": _GEMMA4},
    # gemma4_text keeps its heads of 512.
    "gemma4_unified": {"text_config": _GEMMA4},
    "gemma4_unified_text": _GEMMA4,
    "glm5_next": {"text_config": {"index_kpool": 2}},
    "glm5_next_text": {"index_kpool": 2},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "layoutlmv3": {"coordinate_size": 8, "shape_size": 16, "input_size": IMAGE_SIDE},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4": {"vision_config": {"intermediate_size": 4 * WIDTH}},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", _SPARSE_BLOCKS], "index_n_heads": 2},
    "mimi": {"upsample_groups": WIDTH, "num_filters": 4, "vector_quantization_hidden_dimension": WIDTH},
    "mimi_encoder": {"num_filters": 4},
    "molmo2": {"adapter_config": {"vision_feature_layer": [1, 0]}},
    "moonshine_streaming": {"num_key_value_heads": HEADS, "encoder_config": {"sliding_windows": [[3, 2], [4, 0]]}},
    "pocket_tts_audio_tokenizer_encoder": {"num_filters": 4},
    "qwen2_moe": {
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "qwen4": {"text_config": _QWEN4},
    "qwen4_exp": {"text_config": _QWEN4},
    "qwen4_exp_text": _QWEN4,
    "qwen4_moe": {"text_config": _QWEN4},
    "qwen4_moe_text": _QWEN4,
    "qwen4_text": _QWEN4,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "swin": _SWIN,
    "swinv2": _SWIN,
    "xmod": {"default_language": "en_XX"},
    "whisper": {"max_source_positions": 50},
    "zaya": {"num_experts_per_tok": 1},
}


def model_types():
    return sorted(name for name in CONFIG_MAPPING_NAMES if _class_name(name))


def _class_name(model_type):
    for head in (*(f"{x}_" for x in HEADS_BY_PRIORITY), ""):
        if name := getattr(modeling_auto, f"MODEL_{head}MAPPING_NAMES").get(model_type):
            return name if isinstance(name, str) else name[0]
    return None


def _shrunk_fields(config, multimodal_rope, fills):
    """The constructor's arguments. With `fills`, sizes that are None get a value too."""
    values, found = vars(config), {}
    names = sorted(x.name for x in dataclasses.fields(type(config)))
    count = values.get("num_hidden_layers", 0)
    for name in names:
        value = values.get(name)
        if isinstance(value, transformers.PreTrainedConfig):
            found[name] = {"model_type": value.model_type, **_shrunk_fields(value, multimodal_rope, fills)}
        elif name in SIZES and ((type(value) is int and value) or (fills and value is None)):
            found[name] = SIZES[name]
        elif name in ("image_size", "patch_size") and isinstance(value, (list, tuple)) and len(value) == 2:
            found[name] = type(value)([SIZES[name]] * 2)
        elif name.endswith(("token_id", "token_index")) and type(value) is int and value >= FIRST_SPECIAL:
            found[name] = FIRST_SPECIAL + names.index(name) % (VOCABULARY - FIRST_SPECIAL)
        elif isinstance(value, (list, tuple)) and len(value) == count and count > 2:
            found[name] = type(value)(value[index] for index in _layers_of_each_kind(config))
    for name in found:
        if name.endswith("key_value_heads") and values[name] == values.get(name.replace("key_value", "attention")):
            found[name] = HEADS
    rope = values.get("rope_parameters")
    if isinstance(rope, dict) and "rope_type" in rope and ("mrope_section" in rope or multimodal_rope):
        pairs = int(WIDTH // HEADS * rope.get("partial_rotary_factor", 1)) // 2
        side = (pairs + 1) // 3
        found["rope_parameters"] = rope | {"mrope_section": [side, side, pairs - 2 * side]}
    return found


def _layers_of_each_kind(config):
    """Two layers: the first, and one of another kind if there is any."""
    kinds = list(vars(config).get("layer_types") or vars(config).get("layers_block_type") or [None])
    return 0, next((index for index, kind in enumerate(kinds) if kind != kinds[0]), 1)


def tiny_config(model_type, fills=False, **changes):
    default = CONFIG_MAPPING[model_type]()
    multimodal_rope = "mrope_section" in inspect.getsource(inspect.getmodule(model_class(model_type)))
    fields = _merged(_shrunk_fields(default, multimodal_rope, fills), CHANGES.get(model_type, {}))
    return type(default)(**_merged(fields, changes))


def _merged(fields, changes):
    nested = {name for name, x in changes.items() if isinstance(x, dict) and isinstance(fields.get(name), dict)}
    return fields | changes | {name: _merged(fields[name], changes[name]) for name in nested}


def model_class(model_type):
    return getattr(transformers, _class_name(model_type))


def build(model_type, config, implementation):
    torch.manual_seed(0)
    return (
        model_class(model_type)._from_config(copy.deepcopy(config), attn_implementation=implementation).float().eval()
    )


def build_eager(model_type, **changes):
    """The config and a model with eager attention. Raises if neither way of shrinking gives one."""
    try:
        config = tiny_config(model_type, **changes)
        return config, _randomized(model_type, config)
    except TypeError:
        config = tiny_config(model_type, fills=True, **changes)
        return config, _randomized(model_type, config)


def _randomized(model_type, config):
    """The weights make scores of about 1, and open any gates that start closed, so that attention counts."""
    with torch.device("meta"):
        size = sum(x.numel() for x in build(model_type, config, "eager").parameters())
    if size > MAX_PARAMETERS:
        raise MemoryError(f"{size} parameters")
    model = build(model_type, config, "eager")
    for name, weights in model.named_parameters():
        if not (weights.is_floating_point() and weights.numel()):
            continue
        if weights.dim() > 1:
            inputs = weights.shape[-1] if "expert" in name else max(weights.shape[-1], weights[0].numel())
            weights.data.normal_(0, 1 if "bias" in name else inputs**-0.5)
        elif not weights.any() or any(x in name for x in ("sink", "lambda", "layer_scale")):
            weights.data.normal_(0, 0.5)
    return model

"""Shrinks each model of the installed diffusers by the names of its arguments."""

import inspect
import re

import diffusers
import torch

BATCH, FRAMES, SIDE, WORDS, TEXT, HEADS = 2, 2, 8, 6, 32, 2
MAX_PARAMETERS = 60e6
_LAYERS = re.compile(r"(^|_)(n|num)_?(\w+_)?(layers|blocks)$|depth$|^mmdit_layers$|^layers_per_block$")
_HEADS = ("num_attention_heads", "num_heads", "n_heads", "dit_heads")
_WIDTHS = ("hidden_size", "dim", "dit_dim", "embed_dim", "model_dim", "model_channels")
_TEXT = re.compile(
    r"text_(\w+_)?dim\d?$|text_emb|joint_attention|caption_channels|pooled_pro|cap_feat|context_in|llm_features|"
    r"ffn?_(\w+_)?(dim|size)|intermediate_size|time_(embed_)?dim|image_(\w+_)?dim|_hidden_dim|dim_t5"
)
# A multi-ControlNet is a list of others.
_NO_MODELS = re.compile("Pipeline|Mixin|^AutoModel$|MultiControlNet")
_CHANNELS = re.compile(r"^(\w+_)?block_out_channels$")
_UNET = {"cross_attention_dim": TEXT, "attention_head_dim": 8}
_FOUR_CHANNELS = {"in_channels": 4, "out_channels": 4}
_HUNYUAN_DIT = {"in_channels": 4, "patch_size": 2, "hidden_size": 176, "cross_attention_dim": TEXT, "text_len": WORDS}
_HUNYUAN_DIT |= {"text_len_t5": WORDS, "use_style_cond_and_image_meta_size": False, "sample_size": SIDE}
CHANGES = {
    "AuraFlowTransformer2DModel": {"attention_head_dim": 16, "caption_projection_dim": 32},
    "AutoencoderKLHunyuanImage": {"in_channels": 3, "out_channels": 3, "latent_channels": 4, "layers_per_block": 1}
    | {"block_out_channels": (32, 64), "spatial_compression_ratio": 2, "sample_size": 32},
    "AutoencoderKLQwenImage": {"base_dim": 16},
    "AutoencoderKLQwenImage21": {"base_dim": 16, "decoder_base_dim": 16},
    "AutoencoderKLWan": {"base_dim": 16},
    **{f"AutoencoderKLHunyuan{x}": {"block_out_channels": (32, 64, 64, 64, 64)} for x in ("ImageRefiner", "Video15")},
    "AutoencoderKLKVAE": {"channels": 32},
    "HiDreamImageTransformer2DModel": {"patch_size": 2, "caption_channels": [TEXT, TEXT], "llama_layers": [0, 1]}
    | {"axes_dims_rope": (64, 32, 32)},
    "LuminaNextDiT2DModel": {"hidden_size": 64, "num_kv_heads": 1, "ffn_dim_multiplier": 1.0},
    **{f"{name}Transformer3DModel": {"max_text_seq_length": WORDS} for name in ("CogVideoX", "ConsisID")},
    "ControlNetUnionModel": _UNET | {"addition_time_embed_dim": 8, "num_trans_channel": 32, "num_proj_channel": 32},
    "DreamLiteTransformer2DModel": {"in_channels": 32},
    "HunyuanDiT2DModel": _HUNYUAN_DIT,
    "Krea2Transformer2DModel": {"text_num_attention_heads": HEADS, "text_num_key_value_heads": HEADS},
    "WanVACETransformer3DModel": {"vace_layers": [0], "vace_in_channels": 16},
    "DiTTransformer2DModel": {"sample_size": SIDE},
    "EasyAnimateTransformer3DModel": _FOUR_CHANNELS | {"patch_size": 2},
    "Kandinsky3UNet": {"cross_attention_dim": TEXT, "encoder_hid_dim": TEXT, "attention_head_dim": 8, "groups": 8}
    | {"layers_per_block": 2, "time_embedding_dim": TEXT},
    "Kandinsky5Transformer3DModel": {"model_dim": 128},
    "Kandinsky6SRTransformer3DModel": {"model_dim": 128},
    "Kandinsky6Transformer3DModel": {"model_dim": 256},
    "LatteTransformer3DModel": _FOUR_CHANNELS
    | {"patch_size": 2, "caption_channels": TEXT, "cross_attention_dim": 176, "norm_type": "ada_norm_single"}
    | {"video_length": FRAMES},
    "PixArtTransformer2DModel": {"caption_channels": TEXT, "sample_size": SIDE},
    "Transformer2DModel": {"in_channels": 32},
    "TransformerTemporalModel": {"in_channels": 32},
    "UNetSpatioTemporalConditionModel": {"num_attention_heads": HEADS, "cross_attention_dim": TEXT}
    | {"projection_class_embeddings_input_dim": 3 * TEXT},
    **dict.fromkeys(["UNet2DConditionModel", "UNet3DConditionModel", "ControlNetModel", "I2VGenXLUNet"], _UNET),
    **dict.fromkeys(["AudioLDM2UNet2DConditionModel", "SparseControlNetModel", "DreamLiteUNetModel"], _UNET),
    **{name: {"cross_attention_dim": TEXT} for name in ("UNetMotionModel", "UNetControlNetXSModel")},
    "AutoencoderKLKVAEAudio": {"encoder_dim": 4, "latent_dim": 64, "codebook_dim": 16, "decoder_dim": 64},
    "AutoencoderKLKVAEVideo": {"ch": 32, "ch_mult": (1, 1, 1, 1)},
    **{f"AutoencoderKL{name}": {"decoder_num_attention_heads": HEADS} for name in ("MiniMaxH3", "PH3Image")},
    "AutoencoderKLMiniMaxH3Audio": {"encoder_dim": 4, "latent_dim": 64, "decoder_dim": 128},
    "AutoencoderOobleck": {"encoder_hidden_size": 8, "decoder_channels": 8, "decoder_input_channels": 4},
    "AutoencoderSAME": {"patch_size": 4, "encoder_channels": 64, "encoder_c_mults": (2,), "latent_dim": 8}
    | {"encoder_transformer_depths": (2,), "encoder_strides": (4,)},
    "AutoencoderVidTok": {"ch": 32},
    "AudioLDM2ProjectionModel": dict.fromkeys(["text_encoder_dim", "text_encoder_1_dim", "langauge_model_dim"], TEXT),
    "BriaFibo2Transformer2DModel": {"injection_layer_ids": (0,)},
    "Cosmos3AVAEAudioTokenizer": {"dec_dim": 8, "enc_dim": 8, "enc_intermediate_dim": 8},
    "Cosmos3OmniTransformer": {"vocab_size": 9, "rope_axes_dim": (24, 20, 20), "dtype": "float32"},
    "CosmosControlNetModel": {"model_channels": 256},
    "HunyuanDiT2DControlNetModel": _HUNYUAN_DIT | {"transformer_num_layers": 4},
    "HunyuanVideoFramepackTransformer3DModel": {"has_clean_x_embedder": True, "has_image_proj": True},
    "Kandinsky6SRVAE": {f"{x}_block_out_channels": (16, 32, 32, 32, 32) for x in ("encoder", "decoder")},
    "KandinskyS2VTransformer3DModel": {"model_dim": 128, "in_audio_dim": TEXT, "audio_inject_layers": (0,)},
    **{f"{name}LatentUpsamplerModel": {"mid_channels": 32} for name in ("LTX", "LTX2")},
    "LTX2VideoDiffusionDecoderModel": {"decoder_stage_channels": (512, 256, 128, 128, 64), "latent_channels": 8}
    | {"decoder_stage_depths": (1,) * 5, "decoder_stage_kernels": ((3, 3, 3),) * 4, "decoder_stage5_kernel": (3, 3, 3)}
    | {"patch_size": 1, "spatial_compression_ratio": 8},
    "LTX2VideoTransformer3DModel": {"audio_cross_attention_dim": 128},
    "MMAudioVAE": {"hidden_channels": 32},
    "MiniMaxMusic3Transformer1DModel": {"condition_dim": TEXT},
    "OmniGenTransformer2DModel": {"vocab_size": 9, "pad_token_id": 0, "pos_embed_max_size": SIDE}
    | {"rope_scaling": dict.fromkeys(["short_factor", "long_factor"], (1.0,) * 48)},
    "PriorTransformer": {"embedding_dim": TEXT, "num_embeddings": WORDS},
    "SanaWMTransformer3DModel": {"softmax_every_n": 1},
    "StableAudio3DiTModel": {"cond_token_dim": TEXT, "global_cond_dim": TEXT},
    "StableAudioProjectionModel": {"text_encoder_dim": TEXT, "conditioning_dim": TEXT, "min_value": 0, "max_value": 9},
    "UniDiffuserModel": {"sample_size": SIDE, "patch_size": 2, "num_text_tokens": WORDS, "clip_img_dim": TEXT}
    | _FOUR_CHANNELS,
    "UVit2DModel": dict.fromkeys(["cond_embed_dim", "encoder_hidden_size", "in_channels", "block_out_channels"], TEXT)
    | {"vocab_size": 9, "codebook_size": 8, "block_num_heads": HEADS},
    "WanAnimateTransformer3DModel": {"motion_encoder_size": 16, "inject_face_latents_blocks": 1}
    | {"motion_encoder_channel_sizes": dict.fromkeys(["4", "8", "16"], 16), "face_encoder_num_heads": HEADS},
    "WanAnimate2Transformer3DModel": {"text_len": WORDS, "use_img_emb": False},
    "RFD4ProteinaAutoencoder": {"atom37_mask": [[True] * 37] * 147, "allowed_residue_types": [[True] * 147] * 7},
    "ZImageControlNetModel": {"control_layers_places": [0], "control_refiner_layers_places": [0], "control_in_dim": 4},
}


def model_names():
    modules = diffusers._class_to_module
    names = [x for x in modules if modules[x].startswith(("models", "pipelines")) and not _NO_MODELS.search(x)]
    return sorted(x for x in names if re.search("Model|Autoencoder|UNet|Transformer|VAE", x))


def tiny_arguments(kind):
    parameters = inspect.signature(kind.__init__).parameters
    defaults = {name: x.default for name, x in parameters.items()}
    numbers = {name: x for name, x in defaults.items() if type(x) is int}
    heads = next((numbers[name] for name in _HEADS if name in numbers), 0)
    inner = heads * numbers.get("attention_head_dim", 0)
    found = {}
    for name, value in numbers.items():
        if _LAYERS.search(name) and "text_layers" not in name:
            found[name] = min(value, 1)
        elif _TEXT.search(name):
            found[name] = TEXT
        elif name in _HEADS or name.endswith(("cross_attention_heads", "audio_num_attention_heads")):
            found[name] = HEADS
        elif re.search("(kv|key_value\\w*)_heads", name) and "text" not in name:
            found[name] = HEADS if value == heads else 1
        elif heads and (value == inner or (name in _WIDTHS and value % heads == 0)):
            found[name] = HEADS * value // heads
    for name, value in defaults.items():
        if _CHANNELS.match(name) and isinstance(value, (tuple, list)) and value[0] > 32:
            found[name] = tuple(max(32, x // value[0] * 32) for x in value)
    return found | CHANGES.get(kind.__name__, {})


def build(name, **changes):
    """Layers that start at zero get weights, so that attention counts."""
    kind = getattr(diffusers, name)
    arguments = tiny_arguments(kind) | changes
    with torch.device("meta"):
        if (size := sum(x.numel() for x in kind(**arguments).parameters())) > MAX_PARAMETERS:
            raise MemoryError(f"{size} parameters")
    torch.manual_seed(0)
    model = kind(**arguments).eval()
    for weights in model.parameters():
        if weights.is_floating_point() and not (weights.any() and weights.abs().max() < 100):
            weights.data.normal_(0, 0.1)
    return model

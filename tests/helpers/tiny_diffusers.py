"""Shrinks each model of the installed diffusers by the names of its arguments, and guesses inputs by theirs."""

import inspect
import itertools
import re
from contextlib import suppress

import diffusers
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

BATCH, FRAMES, SIDE, WORDS, TEXT, HEADS = 2, 2, 8, 6, 32, 2
MAX_PARAMETERS = 60e6
_LAYERS = re.compile(r"(^|_)(n|num)_?(\w+_)?(layers|blocks)$|depth$|^mmdit_layers$|^layers_per_block$")
_HEADS = ("num_attention_heads", "num_heads", "n_heads", "dit_heads")
_WIDTHS = ("hidden_size", "dim", "dit_dim", "embed_dim", "model_dim", "model_channels")
_TEXT = re.compile(
    r"text_(\w+_)?dim\d?$|text_emb|joint_attention|caption_channels|pooled_pro|cap_feat|context_in|llm_features|"
    r"ffn?_(\w+_)?(dim|size)|intermediate_size|time_(embed_)?dim|image_(\w+_)?dim|_hidden_dim|dim_t5"
)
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
    "HiDreamImageTransformer2DModel": {"patch_size": 2, "caption_channels": [TEXT, TEXT], "llama_layers": [0, 1]},
    "LuminaNextDiT2DModel": {"hidden_size": 64, "num_kv_heads": 1, "ffn_dim_multiplier": 1.0},
    **{f"{name}Transformer3DModel": {"max_text_seq_length": WORDS} for name in ("CogVideoX", "ConsisID")},
    "ControlNetUnionModel": _UNET | {"addition_time_embed_dim": 8, "num_trans_channel": 32, "num_proj_channel": 32},
    "DreamLiteTransformer2DModel": {"in_channels": 32},
    **dict.fromkeys(["HunyuanDiT2DModel", "HunyuanDiT2DControlNetModel"], _HUNYUAN_DIT),
    "Krea2Transformer2DModel": {"text_num_attention_heads": HEADS, "text_num_key_value_heads": HEADS},
    "WanVACETransformer3DModel": {"vace_layers": [0], "vace_in_channels": 16},
    "DiTTransformer2DModel": {"sample_size": SIDE},
    "EasyAnimateTransformer3DModel": _FOUR_CHANNELS | {"patch_size": 2},
    "Kandinsky3UNet": {"cross_attention_dim": TEXT, "encoder_hid_dim": TEXT, "attention_head_dim": 8, "groups": 8},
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
}


def model_names():
    modules = diffusers._class_to_module
    names = [x for x in modules if modules[x].startswith(("models", "pipelines")) and "Pipeline" not in x]
    return sorted(x for x in names if re.search("Model|Autoencoder|UNet|Transformer|VAE", x) and "Mixin" not in x)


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


def _guesses(model):
    """Return some values to try for each argument that a `forward` may have."""
    config = model.config
    channels = next((config[x] for x in ("in_channels", "in_visual_dim", "io_channels") if config.get(x)), 3)
    side = 32 if re.search("Autoencoder|VAE|VQ", type(model).__name__) else SIDE
    frames, tokens = 5 if side > SIDE else FRAMES, SIDE * SIDE
    shapes = [(channels, side, side), (channels, frames, side, side), (frames, channels, side, side)]
    shapes += [(tokens, channels), (channels, tokens), (frames, side, side, channels)]
    states = [torch.randn(BATCH, *shape) for shape in shapes]
    widths = dict.fromkeys([TEXT, *(x for x in [config.get("cross_attention_dim")] if type(x) is int)])
    words = [torch.randn(BATCH, WORDS, width) for width in widths]
    padded = [torch.arange(WORDS) < torch.tensor([[WORDS], [WORDS - 2]])]
    times, pooled = [torch.tensor([3.0, 7.0]), torch.tensor([3, 7])], [torch.randn(BATCH, TEXT)]
    axes = len(config.get("axes_dims_rope") or "xyz")
    guesses = {
        **dict.fromkeys(["hidden_states", "sample"], states),
        **dict.fromkeys(["encoder_hidden_states", "encoder_hidden_states_2", "text_bth"], words),
        **dict.fromkeys(["encoder_attention_mask", "encoder_attention_mask_2", "encoder_hidden_states_mask"], padded),
        **dict.fromkeys(["timestep", "r_timestep"], times),
        **dict.fromkeys(["original_size", "target_size", "crop_coords"], (torch.full((BATCH, 2), 64.0),)),
        **dict.fromkeys(["encoder_hidden_states_t5", "clip_text"], words[:1]),
        **dict.fromkeys(["text_embedding_mask", "text_embedding_mask_t5"], padded),
        **dict.fromkeys(["t", "timestep_ratio", "timestep_r"], (times[0], None)),
        "x": [list(states[1][:, :, :1])],
        "cap_feats": [list(words[0])],
        "control_hidden_states": states[1:2],
        "clip_text_pooled": [torch.randn(BATCH, 1, 1280)],
        "pooled_projections": pooled,
        "guidance": [None, times[0]],
        "class_labels": [None, torch.tensor([1, 2])],
        "controlnet_cond": [torch.randn(BATCH, 3, 8 * SIDE, 8 * SIDE), *states],
        "img_ids": [torch.arange(tokens)[:, None].expand(-1, axes).float()],
        "txt_ids": [torch.zeros(WORDS, axes)],
        "img_shapes": [[(1, SIDE, SIDE)] * BATCH],
        "text_lens": [torch.tensor([WORDS, WORDS - 2])],
        "added_time_ids": [torch.ones(BATCH, 3)],
        "image_embeds": [None, words[0]],
        "padding_mask": [torch.zeros(1, 1, SIDE, SIDE)],
        "num_frames": [1],
        "height": [SIDE],
        "width": [SIDE],
        "visual_rope_pos": [[torch.arange(size) for size in (FRAMES, SIDE // 2, SIDE // 2)]],
        "text_rope_pos": [torch.arange(WORDS)],
        "chunk_partition": [[1, 1]],
        "prior_token_id": [torch.ones(BATCH, tokens // 4).long()],
        "prior_token_drop": [torch.tensor([True, False])],
        "control_type": [torch.ones(BATCH, 6)],
        "control_type_idx": [[0]],
        "global_hidden_states": [torch.randn(BATCH, 1, config.get("global_states_input_dim") or 1)],
    }
    for_each_frame = {name: [times[0][:, None].expand(-1, FRAMES)] for name in ("timestep", "r_timestep")}
    own = {
        "AnyFlowFARTransformer3DModel": for_each_frame,
        "AnyFlowTransformer3DModel": for_each_frame,
        "AutoencoderKLMochi": {"sample": [torch.randn(1, 3, 7, 16, 16)]},
        "AutoencoderKLQwenImage21": {"sample": [torch.randn(1, 4, 1, 32, 32)]},
        "ControlNetUnionModel": {"controlnet_cond": [guesses["controlnet_cond"][:1]]},
        "EasyAnimateTransformer3DModel": {"encoder_hidden_states_t5": [None]},
        "Kandinsky6SRTransformer3DModel": {"hidden_states": [torch.randn(1, FRAMES, 16, 16, 129)]},
        "LatteTransformer3DModel": {"encoder_attention_mask": [None]},
        "TransformerTemporalModel": {"encoder_hidden_states": [None]},
        "UNetMotionModel": {"encoder_hidden_states": [words[0].repeat(FRAMES, 1, 1)]},
    }
    return guesses | own.get(type(model).__name__, {})


def result_of(model, inputs):
    """All floating outputs in one vector. Some models draw noise."""
    torch.manual_seed(0)
    found = [x for x in tree_leaves(model(**inputs)) if isinstance(x, torch.Tensor) and x.is_floating_point()]
    return torch.cat([x.flatten() for x in found])


def find_inputs(model):
    """Return the first guess on which the model runs, or None."""
    guesses = _guesses(model)
    names = [x for x in inspect.signature(model.forward).parameters if x in guesses]
    for values in itertools.islice(itertools.product(*(guesses[name] for name in names)), 200):
        inputs = dict(zip(names, values, strict=True))
        with suppress(Exception), torch.no_grad():
            if result_of(model, inputs).isfinite().all():
                return inputs
    return None


class CountedSdpa(TorchFunctionMode):
    """Counts the calls that reach torch's attention."""

    calls = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        functional = torch.nn.functional
        self.calls += func in (functional.scaled_dot_product_attention, functional.multi_head_attention_forward)
        return func(*args, **(kwargs or {}))

"""Finds inputs on which a tiny model of diffusers runs, mostly by the names of its arguments."""

import inspect
import itertools
import re
from contextlib import suppress

import torch
from diffusers.models.transformers.transformer_wan_animate_2 import WanAnimate2KVCache
from tiny_diffusers import BATCH, FRAMES, SIDE, TEXT, WORDS
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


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
    own = _own_inputs(model, {name: values[0] for name, values in guesses.items()})
    return guesses | {name: [value] for name, value in own.items()}


def _own_inputs(model, usual):
    """Return the arguments that the guesses miss."""
    randn, words, times = torch.randn, usual["encoder_hidden_states"], usual["timestep"]
    kept, tokens, patches = usual["encoder_attention_mask"], SIDE * SIDE, SIDE * SIDE // 4
    joint_places = torch.arange(WORDS + tokens)[:, None].expand(-1, 3)
    text, image = torch.arange(WORDS + tokens).split([WORDS, tokens])
    packed = {"hidden_states": randn(BATCH, tokens, 96), "position_ids": joint_places, "text_indices": text}
    packed |= dict.fromkeys(["timestep_indices", "token_tags"], (joint_places[:, 0] < WORDS).long())
    match type(model).__name__:
        case "AceStepTransformer1DModel":
            return {
                "hidden_states": randn(BATCH, 300, 32),
                "context_latents": randn(BATCH, 300, 160),
                "encoder_hidden_states": randn(BATCH, WORDS, 256),
            }
        case "AnyFlowFARTransformer3DModel" | "AnyFlowTransformer3DModel":
            return dict.fromkeys(["timestep", "r_timestep"], times[:, None].expand(-1, FRAMES))
        case "AutoencoderKLAllegro":
            model.enable_tiling()
            model.kernel, model.stride = (4, 16, 16), (4, 16, 16)
            return {"sample": randn(1, 3, 4, 16, 16)}
        case "AutoencoderKLHunyuanVideo15":
            return {"sample": randn(1, 3, 5, 32, 32)}
        case "AutoencoderKLKVAEAudio" | "AutoencoderKLMiniMaxH3Audio":
            return {"sample": randn(1, 1, 4800)}
        case "AutoencoderKLMiniMaxH3":
            return {"sample": randn(1, 3, 22, 32, 32)}
        case "AutoencoderKLMochi":
            return {"sample": randn(1, 3, 7, 16, 16)}
        case "AutoencoderKLPH3Image":
            return {"sample": randn(1, 3, 1, 32, 32)}
        case "AutoencoderKLQwenImage21":
            return {"sample": randn(1, 4, 1, 32, 32)}
        case "AutoencoderSAME":
            return {"sample": randn(1, 2, 256)}
        case "BriaFibo2Transformer2DModel":
            return {"encoder_hidden_states": torch.stack([words] * 2, 1)}
        case "BriaFiboTransformer2DModel":
            return {"text_encoder_layers": [words] * 2}
        case "ControlNetUnionModel":
            return {"controlnet_cond": [usual["controlnet_cond"]]}
        case "Cosmos3OmniTransformer":
            frames = torch.arange(FRAMES)
            image = torch.arange(WORDS, WORDS + FRAMES * patches)
            return {
                **dict.fromkeys(["input_ids", "text_indexes"], text),
                **dict.fromkeys(["vision_sequence_indexes", "vision_mse_loss_indexes"], image),
                "position_ids": torch.cat([text, image]).expand(3, -1),
                "und_len": WORDS,
                "sequence_length": WORDS + len(image),
                "vision_tokens": [randn(1, 48, FRAMES, SIDE, SIDE)],
                "vision_token_shapes": [(FRAMES, SIDE // 2, SIDE // 2)],
                "vision_timesteps": torch.ones(len(image)),
                "vision_noisy_frame_indexes": [frames],
            }
        case "CosmosControlNetModel":
            latents = dict.fromkeys(["controls_latents", "latents"], randn(BATCH, 16, FRAMES, SIDE, SIDE))
            return latents | {"condition_mask": torch.ones(BATCH, 1, FRAMES, SIDE, SIDE)}
        case "EasyAnimateTransformer3DModel":
            return {"encoder_hidden_states_t5": None}
        case "HiDreamImageTransformer2DModel":
            return {
                "timesteps": times,
                "encoder_hidden_states_llama3": [words] * 2,
                "pooled_embeds": words[:, 0],
                "img_ids": None,
            }
        case "HunyuanVideoFramepackTransformer3DModel":
            inputs = {"indices_latents": torch.arange(FRAMES), "guidance": times, "image_embeds": words}
            for name in ("latents_clean", "latents_history_2x", "latents_history_4x"):
                inputs |= {name: randn(BATCH, 16, 4, SIDE, SIDE), f"indices_{name}": torch.arange(4)}
            return inputs
        case "I2VGenXLUNet":
            latents = randn(BATCH, 4, FRAMES, SIDE, SIDE)
            return {"sample": latents, "image_latents": latents, "fps": times, "image_embeddings": words[:, 0]}
        case "Ideogram4Transformer2DModel":
            places = torch.arange(tokens).expand(BATCH, -1)
            return {
                "position_ids": places[..., None].expand(-1, -1, 3),
                "segment_ids": places // 40,
                "indicator": places % 4,
                "encoder_hidden_states": randn(BATCH, tokens, TEXT),
            }
        case "JoyImageEditPlusTransformer3DModel":
            return {"hidden_states": randn(BATCH, 16, 16, 1, 2, 2), "shape_list": [[(1, 4, 4)], [(1, 3, 4)]]}
        case "Kandinsky6SRTransformer3DModel":
            return {"hidden_states": randn(1, FRAMES, 16, 16, 129)}
        case "Kandinsky6Transformer3DModel":
            return {"hidden_states": randn(BATCH, FRAMES, SIDE, SIDE, 33), "audio_hidden_states": randn(BATCH, 9, 20)}
        case "KandinskyS2VTransformer3DModel":
            frames = (randn(1, count, SIDE, SIDE, 16) for count in (FRAMES, 1, 4, 4, 4))
            return {
                "hidden_states": next(frames),
                "reference_hidden_states": next(frames),
                "memory_hidden_states": tuple(frames),
                **dict.fromkeys(["encoder_hidden_states", "audio_hidden_states"], words[:1]),
                "pooled_projections": words[:1, 0],
                "timestep": times[:1],
                "reference_rope_pos": [torch.arange(1), *usual["visual_rope_pos"][1:]],
                "memory_rope_pos": [[torch.arange(x) for x in (t, s, s)] for t, s in ((1, 1), (2, 2), (4, 4))],
                "audio_rope_pos": text,
            }
        case "Krea2Transformer2DModel":
            return {"position_ids": joint_places, "encoder_hidden_states": randn(BATCH, WORDS, 12, TEXT)}
        case "LatteTransformer3DModel":
            return {"encoder_attention_mask": None}
        case "LTX2VideoDiffusionDecoderModel":
            return {"z": randn(1, 8, 3, 3, 3)}
        case "LTX2VideoTransformer3DModel":
            audio = {"audio_hidden_states": randn(BATCH, 9, 128), "audio_num_frames": 9}
            return audio | {"audio_encoder_hidden_states": words, "audio_encoder_attention_mask": kept}
        case "LuminaNextDiT2DModel":
            turns = randn(SIDE, SIDE, 16, dtype=torch.cfloat).sgn()
            return {"encoder_mask": kept, "image_rotary_emb": turns, "cross_attention_kwargs": {}}
        case "MiniMaxH3ImageTransformer2DModel":
            return packed | {"image_indices": image, "pdd_step_index": 0}
        case "MiniMaxH3Transformer3DModel":
            parts = {"hidden_states": randn(BATCH, tokens - 9, 96), "audio_hidden_states": randn(BATCH, 9, 32)}
            return packed | parts | {"video_indices": image[9:], "audio_indices": image[:9]}
        case "MiniMaxMusic3Transformer1DModel":
            return {"encoder_hidden_states": randn(BATCH, tokens, TEXT)}
        case "MMAudioVAE":
            return {"sample": randn(1, 8192)}
        case "OmniGenTransformer2DModel":
            places = torch.arange(WORDS + 1 + patches).expand(BATCH, -1)
            prompt = {"input_ids": text.expand(BATCH, -1), "input_img_latents": [], "input_image_sizes": {}}
            return prompt | {"position_ids": places, "attention_mask": (places[:, None] <= places[..., None]).float()}
        case "PriorTransformer":
            return dict.fromkeys(["hidden_states", "proj_embedding"], words[:, 0]) | {"attention_mask": kept}
        case "QwenImage21Transformer2DModel":
            is_image = torch.arange(WORDS + patches) >= WORDS
            return {"img_mask": is_image.expand(BATCH, -1), "img_shapes": [[(1, SIDE, SIDE)]] * BATCH}
        case "SanaWMLTX2RefinerTransformer3DModel":
            angles = randn(BATCH, tokens, 256)
            return {"video_rotary_emb": (angles.cos(), angles.sin())}
        case "SanaWMTransformer3DModel":
            return {"encoder_hidden_states": words[:, None], "timestep": times[:, None, None].expand(-1, 1, FRAMES)}
        case "SparseControlNetModel":
            latents = dict.fromkeys(["sample", "controlnet_cond"], randn(BATCH, 4, FRAMES, SIDE, SIDE))
            masks = torch.ones(BATCH, 1, FRAMES, SIDE, SIDE)
            return latents | {"conditioning_mask": masks, "encoder_hidden_states": words.repeat(FRAMES, 1, 1)}
        case "StableAudio3DiTModel":
            return {"global_hidden_states": words[:, 0]}
        case "TransformerTemporalModel":
            return {"encoder_hidden_states": None}
        case "UNetControlNetXSModel":
            return {"sample": randn(BATCH, 4, SIDE, SIDE)}
        case "UNetMotionModel":
            return {"encoder_hidden_states": words.repeat(FRAMES, 1, 1)}
        case "UniDiffuserModel":
            embeddings = {"latent_image_embeds": randn(BATCH, 4, SIDE, SIDE), "image_embeds": words[:, :1]}
            return embeddings | {
                "prompt_embeds": words,
                "timestep_img": 3,
                "timestep_text": 3,
                "encoder_hidden_states": None,
            }
        case "UVit2DModel":
            conditions = {"pooled_text_emb": words[:, 0], "micro_conds": torch.ones(BATCH, 5)}
            return conditions | {"input_ids": torch.randint(8, (BATCH, SIDE, SIDE))}
        case "WanAnimateTransformer3DModel":
            return {
                "pose_hidden_states": randn(BATCH, 16, FRAMES - 1, SIDE, SIDE),
                "face_pixel_values": randn(BATCH, 3, 1, 16, 16),
            }
        case "WanAnimate2Transformer3DModel":
            return _after_reference_pass(model, words, times)
    return {}


@torch.no_grad()
def _after_reference_pass(model, words, times):
    """Wan Animate 2 first fills a cache, and then attends to it through a BlockMask."""
    grids = torch.tensor([[FRAMES, SIDE // 2, SIDE // 2]] * BATCH)
    latents, conditions = (list(torch.randn(BATCH, channels, FRAMES, SIDE, SIDE)) for channels in (16, 20))
    inputs = {"hidden_states": latents, "condition_latents": conditions, "encoder_hidden_states": list(words)}
    inputs |= {"timestep": times, "seq_len": int(grids[0].prod()), "kv_cache": WanAnimate2KVCache(1)}
    model(**inputs, kv_cache_mode="extract", offset_grid_sizes=grids)
    return inputs | {"kv_cache_mode": "cached", "reference_grid_sizes": grids, "origin_len": 5, "origin_area": (64, 64)}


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

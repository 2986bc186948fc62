"""The ways in which models are called. Each case maps a model to tensors that two implementations must agree on."""

import inspect

import torch
import transformers
from tiny_models import FIRST_SPECIAL

LENGTH, LENGTHS, NEW_TOKENS = 24, (24, 9, 17), 4
IMAGE_LENGTHS = (4, 16, 17, 1, 20)  # how many tokens an image may become
PACKED = ((10, 3, 11), (1, 15, 8))
SEVERAL_IMAGES_IN_A_ROW = ("idefics2", "idefics3", "smolvlm", "modernvbert", "ultravbert")


class Inputs:
    """Makes a model's inputs from what its `forward` takes. Calls give the same values each time."""

    def __init__(self, model):
        self.config, self.device = model.config, model.device
        self.takes = set(inspect.signature(model.forward).parameters)
        self.main = model.main_input_name if isinstance(model.main_input_name, str) else model.main_input_name[0]
        self.has_text = "input_ids" in self.takes
        self.has_decoder = "decoder_input_ids" in self.takes
        self.image_token = next(filter(None, (self._setting(x) for x in ("image_token_id", "image_token_index"))), None)
        self.image_length = None

    def _setting(self, name, default=None, part=None):
        configs = (getattr(self.config, part, None) if part else None, self.config)
        found = next((x for config in configs if (x := getattr(config, name, None)) is not None), default)
        return found[0] if isinstance(found, (list, tuple)) else found

    def _noise(self, *shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(self.device)

    def tokens(self, rows, length=LENGTH):
        tokens = torch.randint(5, FIRST_SPECIAL, (rows, length), generator=torch.Generator().manual_seed(2))
        # CLIP pools the end-of-text token, or else the first, which must not be padding that sees no key.
        if self.has_text and self.config.model_type.startswith(("clip", "aimv2", "metaclip")):
            tokens[:, -1] = self.config.get_text_config().eos_token_id
        return tokens.to(self.device)

    def images(self, rows):
        side, patch = (self._setting(x, y, "vision_config") for x, y in (("image_size", 32), ("patch_size", 8)))
        channels = self._setting("num_channels", 3, "vision_config")
        if grid := next((x for x in ("image_grid_thw", "grid_thw") if x in self.takes), None):
            name = "pixel_values" if "pixel_values" in self.takes else "hidden_states"
            width = channels * patch**2 * self._setting("temporal_patch_size", 1, "vision_config")
            return {name: self._noise(rows * 16, width), grid: torch.tensor([[1, 4, 4]] * rows, device=self.device)}
        frames = [self._setting("num_frames")] if self._setting("num_frames") else []
        found = {"pixel_values": self._noise(rows, *frames, channels, side, side)}
        if self.config.model_type in SEVERAL_IMAGES_IN_A_ROW:
            return {"pixel_values": found["pixel_values"][:, None]}
        sized = "image_sizes" in self.takes and self.config.model_type != "llava"
        return found | ({"image_sizes": torch.tensor([[side, side]] * rows)} if sized else {})

    def plain(self, rows):
        """Text where the model takes it, and else images or sound. A model that compares text and images gets both."""
        found = {}
        if self.has_text and self.main not in ("input_features", "input_values"):
            found["input_ids"] = self.tokens(rows)
        if self.takes & {"pixel_values", "grid_thw"} and (not found or self.image_token is None):
            found |= self.images(rows)
        if self.main == "input_values":
            channels = [1] if self._setting("audio_channels") else []
            found["input_values"] = self._noise(rows, *channels, 4000 * (1 + 9 * len(channels)))
        if self.main == "input_features":
            bins = self._setting("num_mel_bins") or self._setting("feature_projection_input_dim")
            bins = bins or self._setting("input_feat_per_channel", 80)
            frames = self._setting("num_mel_bins") and self._setting("max_source_positions")
            found["input_features"] = self._noise(rows, bins, 2 * frames) if frames else self._noise(rows, 48, bins)
        if self.config.model_type == "pix2struct":
            found["flattened_patches"] = self._noise(rows, LENGTH, 770).abs()
        if self.config.model_type == "udop":
            found["bbox"] = self._noise(rows, LENGTH, 4).sigmoid()
        if self.has_decoder:
            found["decoder_input_ids"] = self.tokens(rows).flip(1)
        return found

    def padded(self, side):
        found = self.plain(len(LENGTHS))
        name = next(x for x in ("input_ids", "input_values", "input_features", "flattened_patches") if x in found)
        places = torch.arange(found[name].shape[1], device=self.device)
        kept = places < torch.tensor(LENGTHS, device=self.device)[:, None] * len(places) // LENGTH
        return found | {"attention_mask": (kept.flip(1) if side == "left" else kept).long()}

    def packed(self, rows):
        positions = torch.stack([torch.cat([torch.arange(x) for x in row]) for row in PACKED[:rows]])
        if "position_ids" not in self.takes or self.has_decoder:
            raise LookupError("it takes no positions")
        return self.plain(rows) | {"position_ids": positions.to(self.device), "use_cache": False}

    def with_images(self, model):
        if self.image_token is None or "pixel_values" not in self.takes:
            raise LookupError("it takes no images among its tokens")
        if self.image_length is None:
            self.image_length = next(x for x in IMAGE_LENGTHS if self._accepts(model, x))
        return self._around_images(self.image_length)

    def _accepts(self, model, image_length):
        try:
            _forward(model, self._around_images(image_length))
        except (ValueError, RuntimeError):
            return False
        return True

    def _around_images(self, image_length):
        tokens = self.tokens(2, LENGTH + image_length)
        for row, start in enumerate((3, 9)):
            tokens[row, start : start + image_length] = self.image_token
        kept = torch.ones_like(tokens)
        kept[1, :2] = 0
        kinds = {
            x: (tokens == self.image_token).long() for x in ("token_type_ids", "mm_token_type_ids") if x in self.takes
        }
        return {"input_ids": tokens, "attention_mask": kept, **self.images(2), **kinds}


def _tensors(value):
    if isinstance(value, dict):
        value = [x for name, x in value.items() if name not in ("past_key_values", "cache", "loss")]
    if isinstance(value, (list, tuple)):
        return [x for part in value for x in _tensors(part)]
    return [value] if isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() else []


def _forward(model, inputs, unseen=False):
    """With `unseen`, padding may have seen no key. Eager attention then averages all values, and we give zeros."""
    torch.manual_seed(3)
    inputs = {
        name: x.to(model.dtype) if torch.is_tensor(x) and x.is_floating_point() else x for name, x in inputs.items()
    }
    found = _tensors(model(**inputs))[:3]
    kept = inputs["attention_mask"] == 1 if unseen else None
    return [x[kept] if unseen and x.shape[:2] == kept.shape else x for x in found]


def _gradients(model, inputs, unseen=False):
    with torch.enable_grad():
        outputs = _forward(model, inputs, unseen)
        loss = sum((x.float() * torch.randn(x.shape).to(x.device)).nan_to_num(0, 0, 0).sum() for x in outputs)
        found = torch.autograd.grad(loss, [x for x in model.parameters() if x.requires_grad], allow_unused=True)
    return [torch.cat([x.flatten() for x in found if x is not None])]


def _generate(model, inputs, cache):
    """The logits of each step. The tokens are forced, so that a tie cannot part two models."""
    inputs = {
        name: x.to(model.dtype) if x.is_floating_point() else x
        for name, x in inputs.items()
        if name != "decoder_input_ids"
    }
    settings = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "num_beams": 1, "disable_compile": True}
    settings |= {"output_logits": True, "return_dict_in_generate": True, "cache_implementation": cache}
    result = model.generate(
        **inputs, **settings, pad_token_id=0, decoder_start_token_id=1, logits_processor=[_Forced()]
    )
    return [torch.stack(result.logits)]


class _Forced(transformers.LogitsProcessor):
    def __call__(self, tokens, scores):
        return torch.zeros_like(scores).index_fill(1, tokens.new_tensor([10 + tokens.shape[1]]), 1)


def _static_cache_without_a_mask(model, inputs):
    if not model.can_generate():
        raise LookupError("it does not generate")
    tokens, cache = inputs.tokens(2), transformers.StaticCache(model.config, 2 * LENGTH)
    name = "cache" if "cache" in inputs.takes else "past_key_values"
    parts = (tokens[:, :11], tokens[:, 11:12], tokens[:, 12:])
    return [x for part in parts for x in _forward(model, {"input_ids": part, name: cache, "use_cache": True})]


CASES = {
    "plain": lambda model, x: _forward(model, x.plain(2)),
    "padded on the left": lambda model, x: _forward(model, x.padded("left"), unseen=True),
    "padded on the right": lambda model, x: _forward(model, x.padded("right"), unseen=True),
    "packed in one row": lambda model, x: _forward(model, x.packed(1)),
    "packed in two rows": lambda model, x: _forward(model, x.packed(2)),
    "images": lambda model, x: _forward(model, x.with_images(model), unseen=True),
    "dynamic cache": lambda model, x: _generate(model, x.padded("left"), None),
    "static cache": lambda model, x: _generate(model, x.plain(2), "static"),
    "static cache, padded": lambda model, x: _generate(model, x.padded("left"), "static"),
    "static cache, by hand": _static_cache_without_a_mask,
    "gradients": lambda model, x: _gradients(model, x.plain(2)),
    "gradients, padded": lambda model, x: _gradients(model, x.padded("right"), unseen=True),
    "gradients, packed": lambda model, x: _gradients(model, x.packed(2)),
}

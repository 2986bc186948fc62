"""`use_sageattn` on models of transformers and diffusers, beside their default attention."""

import copy

import numpy as np
import pytest
import torch
from oracle import randn, relative_l2

transformers, diffusers = pytest.importorskip("transformers"), pytest.importorskip("diffusers")

from model_cases import CASES, Inputs  # noqa: E402
from tiny_models import build_eager  # noqa: E402

# The functions' own bound with FP8 V.
QUANTIZED_ERROR = 0.04
SMALL = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 64}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": None}


@pytest.fixture
def quantized(sage_calls):
    with torch.no_grad():
        yield sage_calls


def flux(device, side):
    """Returns the model, its inputs, and how often it attends."""
    sizes = {
        "attention_head_dim": 128,
        "num_attention_heads": 2,
        "joint_attention_dim": 32,
        "pooled_projection_dim": 32,
    }
    model = diffusers.FluxTransformer2DModel(in_channels=16, num_layers=1, num_single_layers=1, **sizes)
    places = torch.cartesian_prod(torch.zeros(1), *[torch.arange(float(side))] * 2).to(device)
    inputs = {
        "hidden_states": randn(device, 1, side**2, 16),
        "encoder_hidden_states": randn(device, 1, 77, 32),
        "pooled_projections": randn(device, 1, 32),
        "timestep": torch.full((1,), 0.5, device=device),
        "img_ids": places,
        "txt_ids": places.new_zeros(77, 3),
    }
    return model, inputs, 2


def wan(device, side):
    sizes = {"attention_head_dim": 128, "num_attention_heads": 2, "text_dim": 32, "freq_dim": 32, "ffn_dim": 64}
    inputs = {
        "hidden_states": randn(device, 1, 16, 4, side, side),
        "encoder_hidden_states": randn(device, 1, 77, 32),
        "timestep": torch.full((1,), 500, device=device),
    }
    return diffusers.WanTransformer3DModel(num_layers=1, **sizes), inputs, 2


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("make", [flux, wan])
def test_diffusers(lib, quantized, fresh_compiler, device, make, compiled):
    """A GPU quantizes only long sequences. A sharp softmax and large values make attention count."""
    model, inputs, calls = make(device, 128 if device == "cuda" else 12)
    model.to(device, torch.bfloat16).eval()
    for name, weight in model.named_parameters():
        weight.mul_(3 if "norm_q" in name else 16 if "to_v.weight" in name else 1)
    expected, without = model(**inputs).sample.float(), copy.deepcopy(model)
    for name, weight in without.named_parameters():
        weight.mul_(0 if "norm_q" in name else 1)
    share = relative_l2(without(**inputs).sample.float(), expected)
    assert not quantized

    lib.use_sageattn(model)
    backend = "inductor" if device == "cuda" else "aot_eager"
    found = (torch.compile(model, fullgraph=True, backend=backend) if compiled else model)(**inputs).sample
    assert relative_l2(found.float(), expected) < min(QUANTIZED_ERROR, share / 4)
    assert len(quantized) == calls
    assert quantized[0]
    assert torch.equal(lib.restore_attention(model)(**inputs).sample.float(), expected)


def test_a_pretrained_vit_keeps_its_prediction(lib, quantized):
    from matplotlib.cbook import get_sample_data
    from PIL import Image

    photograph = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).resize((224, 224))
    pixels = (torch.from_numpy(np.array(photograph)).permute(2, 0, 1)[None] / 127.5 - 1).bfloat16()
    model = transformers.AutoModelForImageClassification.from_pretrained(
        "google/vit-base-patch16-224", dtype="bfloat16"
    )
    expected, found = model(pixels).logits[0].float(), lib.use_sageattn(model)(pixels).logits[0].float()
    assert quantized == [True] * 12
    assert found.argmax() == expected.argmax()
    assert relative_l2(found, expected) < QUANTIZED_ERROR


def language_model(name, device, **options):
    config = transformers.AutoConfig.for_model(name, initializer_range=0.05, **SMALL, **options)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device).eval()


@pytest.mark.parametrize("padding", [0, 11])
@pytest.mark.parametrize(("name", "options"), [("llama", {}), ("mistral", {"sliding_window": 8})])
def test_a_language_model_keeps_its_masks_and_its_cache(lib, quantized, device, name, options, padding):
    model, tokens = language_model(name, device, **options), torch.randint(1, 64, (2, 40), device=device)
    tokens[0, :padding] = 0

    def logits():
        cache, mask = transformers.DynamicCache(config=model.config), (tokens != 0).long()
        parts = (slice(0, 30), slice(30, 39), slice(39, 40))
        found = [model(tokens[:, x], attention_mask=mask[:, : x.stop], past_key_values=cache).logits for x in parts]
        return torch.cat(found, 1)[tokens != 0].float()

    expected = logits()
    lib.use_sageattn(model)
    assert relative_l2(logits(), expected) < QUANTIZED_ERROR
    # Whole prompts and single queries go to `sageattn`, unless padding or a window hides keys from them.
    assert len(quantized) == (2 if name == "mistral" else 0 if padding else 4)


@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss", "t5", "deepseek_v32", "splinter", "pegasus_x", "llama"])
def test_what_cannot_be_quantized_is_exact(lib, quantized, exact_calls, model_type):
    """These are in float32, and the first ones have a softcap, sinks, a bias and selected keys."""
    _, eager = build_eager(model_type)
    ours, inputs = lib.use_sageattn(copy.deepcopy(eager)), Inputs(eager)
    for name in ("plain", "padded on the left", "gradients"):
        assert relative_l2(CASES[name](ours, inputs)[0], CASES[name](eager, inputs)[0]) < 1e-4
    assert exact_calls
    assert not quantized


@pytest.mark.parametrize("name", ["gemma2", "llama"])
def test_a_softcap_and_training_are_exact(lib, quantized, device, name):
    model, tokens = language_model(name, device), torch.randint(1, 64, (2, 40), device=device)
    with torch.set_grad_enabled(name == "llama"):
        found, expected = (switch(model)(tokens).logits for switch in (lib.use_sageattn, lib.use_attention))
    assert torch.equal(found, expected)
    assert not quantized


def test_what_cannot_be_honoured_is_refused(lib):
    with pytest.raises(ValueError, match="SamVisionModel, which does not use"):
        lib.use_sageattn(build_eager("sam_vision_model")[1])
    with pytest.raises(ValueError, match="model is a Linear"):
        lib.use_sageattn(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="UNet1DModel, which does not use"):
        lib.use_sageattn(diffusers.UNet1DModel())
    with pytest.raises(ValueError, match="BloomModel, which does not use"):
        lib.use_sageattn(transformers.BloomModel(transformers.BloomConfig(vocab_size=8)))

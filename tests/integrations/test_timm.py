"""Models of timm with random weights, beside their own attention."""

import pytest
import torch
from oracle import relative_l2

timm = pytest.importorskip("timm")

# Each with its number of calls. Swin and a few others compute attention themselves by default.
MODELS = {
    "vit_tiny_patch16_224": 12,
    "deit3_small_patch16_224": 12,
    "eva02_tiny_patch14_224": 12,
    "beit_base_patch16_224": 12,
    "vit_base_patch16_siglip_224": 13,
    "vit_relpos_small_patch16_224": 12,
    "swin_tiny_patch4_window7_224": 12,
    "maxvit_pico_rw_256": 22,
    "pvt_v2_b0": 8,
    "twins_pcpvt_small": 16,
    "hiera_tiny_224": 12,
    "tiny_vit_5m_224": 10,
    "mobilenetv4_hybrid_medium": 8,
}


@pytest.mark.parametrize("name", MODELS)
def test_matches_and_runs_ours(lib, exact_calls, device, name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = timm.create_model(name).to(device).eval()
    for key, weights in model.named_parameters():
        if "gamma" in key or not weights.any():
            weights.data.normal_(0, 0.1)
    x = torch.randn(1, *model.default_cfg["input_size"], device=device)
    with torch.no_grad():
        expected = model(x)
        assert relative_l2(lib.use_attention(model)(x), expected) < 1e-4
        assert torch.equal(lib.restore_attention(model)(x), expected)
    assert len(exact_calls) == MODELS[name]


def test_a_model_without_attention_is_refused(lib):
    with pytest.raises(ValueError, match="model is a ResNet, which does not use"):
        lib.use_attention(timm.create_model("resnet18"))


def test_survives_peft_and_checkpointing(lib, exact_calls):
    peft = pytest.importorskip("peft")
    model = timm.create_model("vit_tiny_patch16_224", depth=2, img_size=32)
    model.set_grad_checkpointing()
    config = peft.LoraConfig(target_modules=["qkv"], init_lora_weights=False)
    model, x, found = peft.get_peft_model(lib.use_attention(model), config), torch.randn(2, 3, 32, 32), []
    for _ in range(2):
        gradients = torch.autograd.grad(model(x).square().sum(), [x for x in model.parameters() if x.requires_grad])
        found.append(torch.cat([each.flatten() for each in gradients]))
        lib.restore_attention(model)
    assert relative_l2(*found) < 1e-4
    assert len(exact_calls) == 4

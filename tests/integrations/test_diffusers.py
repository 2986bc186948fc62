"""Every model of the installed diffusers that can be built tiny, and a pipeline, beside their default attention."""

import copy
import json
import random

import pytest
import torch
from oracle import relative_l2

diffusers, transformers = pytest.importorskip("diffusers"), pytest.importorskip("transformers")

from diffusers.models.attention_processor import (  # noqa: E402
    Attention,
    AttnProcessor,
    AttnProcessor2_0,
    JointAttnProcessor2_0,
)
from diffusers_inputs import CountedSdpa, find_inputs, result_of  # noqa: E402
from tiny_diffusers import TEXT, build, model_names  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
FLOAT32_ERROR = 1e-4
# The last two pass a BlockMask to `flex_attention`.
FAMILIES = (
    *("UNet2DConditionModel", "AutoencoderKL", "AutoencoderKLWan", "SD3Transformer2DModel", "FluxTransformer2DModel"),
    *("CogVideoXTransformer3DModel", "QwenImageTransformer2DModel", "HunyuanVideoTransformer3DModel"),
    *("WanTransformer3DModel", "AnyFlowFARTransformer3DModel", "Kandinsky6SRTransformer3DModel"),
)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def cast(inputs, device, dtype):
    def one(x):
        return x.to(device, dtype if x.is_floating_point() else x.dtype)

    return {name: one(x) if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}


@pytest.mark.parametrize("name", model_names())
def test_is_right_and_ours_or_refused(lib, exact_calls, name):
    try:
        model = build(name)
    except Exception as error:
        assert name not in FAMILIES, error  # noqa: PT017
        pytest.skip("cannot be built tiny")
    inputs = find_inputs(model)
    with CountedSdpa() as before:
        expected = result_of(model, inputs) if inputs and name not in FAMILIES[-2:] else None
    try:
        ours = lib.use_attention(copy.deepcopy(model))
    except ValueError as error:
        assert "which does not use" in str(error)  # noqa: PT017
        assert name not in FAMILIES
        assert not before.calls
        return
    if inputs is None:
        assert name not in FAMILIES
        assert all("forward" in vars(x) for x in ours.modules() if hasattr(x, "processor"))
        pytest.skip("is switched, but needs inputs of its own to run")
    expected = result_of(model, inputs) if expected is None else expected
    assert not exact_calls
    with CountedSdpa() as after:
        assert relative_l2(result_of(ours, inputs), expected) < FLOAT32_ERROR
    assert len(exact_calls) >= max(before.calls, 1)
    assert not after.calls


@pytest.mark.parametrize("name", FAMILIES)
def test_bfloat16(lib, exact_calls, sage_calls, device, name):
    """It may err twice as much as the default does. On a GPU, `sageattn` finds these lengths too short to quantize."""
    model = build(name)
    given = cast(find_inputs(model), "cpu", torch.bfloat16)
    exact = result_of(model.bfloat16().float(), cast(given, "cpu", torch.float32))
    plain = relative_l2(result_of(model.bfloat16(), given).float(), exact)
    for switch, calls in ((lib.use_attention, exact_calls), (lib.use_sageattn, sage_calls)):
        found = result_of(switch(model).to(device), cast(given, device, torch.bfloat16)).float().cpu()
        assert relative_l2(found, exact) <= 2 * plain + 0.04 * any(sage_calls)
        assert calls


@pytest.mark.parametrize(
    "name", ["UNet2DConditionModel", "QwenImageTransformer2DModel", "WanTransformer3DModel", *FAMILIES[-2:]]
)
def test_compiles_whole(lib, exact_calls, fresh_compiler, name):
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    model = build(name, **(blocks | {"block_out_channels": [32]} if "UNet" in name else {}))
    inputs = find_inputs(model)
    expected = result_of(model, inputs)
    compiled = torch.compile(lib.use_attention(model), fullgraph=True, backend="aot_eager")
    assert relative_l2(result_of(compiled, inputs), expected) < FLOAT32_ERROR
    assert exact_calls


@pytest.mark.parametrize("name", ["UNet2DConditionModel", "FluxTransformer2DModel"])
@torch.enable_grad()
def test_trains_with_checkpoints(lib, exact_calls, name):
    model, found = build(name), []
    inputs = find_inputs(model)
    model.enable_gradient_checkpointing()
    for switch in (lib.restore_attention, lib.use_attention):
        gradients = torch.autograd.grad(result_of(switch(model), inputs).square().sum(), list(model.parameters()))
        found.append(torch.cat([x.flatten() for x in gradients]))
    assert relative_l2(*found) < FLOAT32_ERROR
    assert exact_calls


def test_a_later_processor_is_served_or_refused(lib, exact_calls):
    model = build("UNet2DConditionModel")
    inputs = find_inputs(model)
    lib.use_attention(model).fuse_qkv_projections()
    result_of(model, inputs)
    assert len(exact_calls) == 20
    lib.use_attention(model).set_attn_processor(AttnProcessor())
    with pytest.raises(RuntimeError, match="never called torch's scaled_dot_product_attention"):
        result_of(model, inputs)


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.seeds(16)
@torch.enable_grad()
def test_the_stock_processors_need_no_mode(lib, exact_calls, joint, seed):
    draw = random.Random(seed)
    options = {"qk_norm": draw.choice([None, "layer_norm", "rms_norm"]), "bias": draw.random() < 0.5, "dropout": 0.2}
    extra = [{"residual_connection": True}, {"rescale_output_factor": 2}, {"norm_num_groups": 2}]
    extra = [*extra, {"cross_attention_norm": "layer_norm"}][seed] if seed < 4 and not joint else {}
    if joint:
        options |= {"added_kv_proj_dim": 12, "context_pre_only": bool(seed & 1), "processor": JointAttnProcessor2_0()}
    module, modes, found = Attention(12, heads=2, dim_head=8, **options, **extra), [], []
    module.to_q.register_forward_hook(lambda *_: modes.append(torch.overrides.has_torch_function((torch.ones(1),))))
    x, context = torch.randn(2, 7, 12, requires_grad=True), torch.randn(2, 3, 12) if joint or seed & 1 else None
    for switch in (lib.restore_attention, lib.use_attention):
        out = result_of(switch(module), {"hidden_states": x, "encoder_hidden_states": context})
        found.append(torch.cat([out, torch.autograd.grad(out.square().sum(), x)[0].flatten()]))
    assert relative_l2(*found) < 1e-5
    assert (len(exact_calls), modes) == (1, [False, bool(extra)])


@pytest.mark.parametrize(("kind", "method"), [(Attention, "forward"), (AttnProcessor2_0, "__call__")])
def test_a_later_patch_of_a_stock_class_counts(lib, exact_calls, monkeypatch, kind, method):
    module, x, theirs = lib.use_attention(Attention(12, heads=2)), torch.randn(2, 7, 12), getattr(kind, method)
    before = module(x)
    monkeypatch.setattr(kind, method, lambda *arguments, **keywords: 2 * theirs(*arguments, **keywords))
    torch.testing.assert_close(module(x), 2 * before)
    assert len(exact_calls) == 2


def test_a_prompt_of_another_batch_is_not_cut_up(lib):
    module, inputs = Attention(12, heads=2), (torch.randn(2, 7, 12), torch.randn(1, 4, 12))
    expected = module(*inputs)
    torch.testing.assert_close(lib.use_attention(module)(*inputs), expected)


def test_resetting_the_back_end_undoes_the_switch(lib, exact_calls):
    model = build("FluxTransformer2DModel")
    inputs = find_inputs(model)
    lib.use_sageattn(model).reset_attention_backend()
    result_of(model, inputs)
    assert not exact_calls


@pytest.mark.parametrize("switched_first", [False, True])
def test_works_with_offloading(lib, exact_calls, switched_first):
    model = build("FluxTransformer2DModel")
    inputs = find_inputs(model)
    expected = result_of(model, inputs)
    steps = [lambda: model.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")]
    for step in [lambda: lib.use_attention(model), *steps][:: 1 if switched_first else -1]:
        step()
    assert relative_l2(result_of(model, inputs), expected) < FLOAT32_ERROR
    assert torch.equal(result_of(lib.restore_attention(model), inputs), expected)
    assert len(exact_calls) == 2


def test_switches_all_parts_of_a_pipeline_and_saves_nothing(lib, exact_calls, tmp_path):
    sizes = {"hidden_size": TEXT, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    encoder = transformers.CLIPTextModel(transformers.CLIPTextConfig(vocab_size=9, **sizes)).eval()
    parts = {"unet": build("UNet2DConditionModel"), "vae": build("AutoencoderKL"), "text_encoder": encoder}
    others = dict.fromkeys(["tokenizer", "safety_checker", "feature_extractor"])
    pipeline = diffusers.StableDiffusionPipeline(**parts, **others, scheduler=diffusers.DDIMScheduler())
    pipeline.set_progress_bar_config(disable=True)

    def image(folder):
        torch.manual_seed(0)
        pipeline.save_pretrained(tmp_path / folder)
        prompt = encoder(torch.arange(5)[None])[0]
        options = {"height": 8, "width": 8, "num_inference_steps": 2, "guidance_scale": 1, "output_type": "pt"}
        return pipeline(prompt_embeds=prompt, **options).images

    expected = image("before")
    assert lib.use_attention(pipeline) is pipeline
    assert relative_l2(image("after"), expected) < FLOAT32_ERROR
    assert lib.restore_attention(pipeline) is pipeline
    assert torch.equal(image("restored"), expected)
    assert len(exact_calls) == 1 + 2 * 20 + 1
    for path in (tmp_path / "before").rglob("*.json"):
        after = tmp_path / "after" / path.relative_to(tmp_path / "before")
        assert json.loads(after.read_text()) == json.loads(path.read_text())

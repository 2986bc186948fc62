"""`use_attention` and `restore_attention`. The sweep holds the results of every switched model to eager attention's."""

import copy
import json

import pytest
import torch
from oracle import relative_l2

transformers = pytest.importorskip("transformers")

from model_cases import CASES, Inputs  # noqa: E402
from tiny_models import build, build_eager, model_class, tiny_config  # noqa: E402


def runs_of(model, exact_calls, case="plain"):
    exact_calls.clear()
    with torch.no_grad():
        CASES[case](model, Inputs(model))
    return len(exact_calls)


def names_in(model):
    return [x.config._attn_implementation for x in model.modules() if hasattr(x, "config")]


@pytest.mark.parametrize(("model_type", "layers"), [("llama", 2), ("t5", 6), ("bart", 6), ("clip", 4)])
@pytest.mark.parametrize("earlier", ["eager", "sdpa"])
def test_switches_every_part_and_restores_it(lib, exact_calls, model_type, layers, earlier):
    model = build(model_type, tiny_config(model_type), earlier)
    before = names_in(model)
    assert lib.use_attention(model) is model
    assert runs_of(model, exact_calls) == layers
    assert lib.restore_attention(lib.use_attention(lib.use_sageattn(model))) is model
    assert names_in(model) == before
    assert runs_of(lib.restore_attention(model), exact_calls) == 0


def test_a_model_that_shares_the_config_stays_as_it_was(lib, exact_calls):
    config = tiny_config("llava")
    first, second = (model_class("llava")(config).eval() for _ in range(2))
    before = names_in(second)
    lib.use_attention(first)
    assert (runs_of(first, exact_calls), runs_of(second, exact_calls)) == (2, 0)
    assert names_in(second) == before
    assert first.config.text_config is first.model.language_model.config


def test_survives_copying_and_wrapping_and_saves_nothing(lib, exact_calls, tmp_path):
    _, model = build_eager("llama")
    model.save_pretrained(tmp_path / "before")
    lib.use_attention(torch.nn.ModuleDict({"inner": model}))
    duplicate = copy.deepcopy(model)
    assert runs_of(duplicate, exact_calls) == 2
    assert runs_of(lib.restore_attention(duplicate), exact_calls) == 0
    assert runs_of(model, exact_calls) == 2

    model.save_pretrained(tmp_path / "after")
    before, after = (json.loads((tmp_path / name / "config.json").read_text()) for name in ("before", "after"))
    assert after == before
    assert runs_of(type(model).from_pretrained(tmp_path / "after"), exact_calls) == 0


def test_a_module_that_only_holds_the_model_stays_as_it_is(lib):
    class AttentionClassifier(torch.nn.ModuleDict):
        pass

    holder = lib.use_attention(AttentionClassifier({"inner": build_eager("llama")[1]}))
    assert not any("forward" in vars(x) for x in holder.modules())


def test_a_later_choice_outlives_restore(lib, exact_calls):
    model = lib.use_attention(build_eager("llama")[1])
    model.set_attn_implementation("sdpa")
    assert runs_of(model, exact_calls) == 0
    assert lib.restore_attention(model).config._attn_implementation == "sdpa"


@pytest.mark.parametrize("model_type", ["llama", "bert", "t5", "doge"])
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_compiles_whole(lib, exact_calls, fresh_compiler, model_type, dynamic):
    _, eager = build_eager(model_type, use_cache=model_type == "llama")
    ours, inputs = lib.use_attention(copy.deepcopy(eager)), Inputs(eager)
    ours.compile(fullgraph=True, dynamic=dynamic, backend="aot_eager_decomp_partition")
    for name in ("plain", "padded on the left", "gradients, padded"):
        with torch.no_grad():
            assert relative_l2(CASES[name](ours, inputs)[0], CASES[name](eager, inputs)[0]) < 1e-4
    assert exact_calls


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("model_type", ["bert", "gpt2", "t5"])
def test_checkpoints_that_save_the_mask_drop_the_same_weights(lib, model_type, reentrant):
    model = lib.use_attention(build_eager(model_type, use_cache=False)[1]).train()
    inputs, found = Inputs(model).padded("right"), []
    for _ in range(2):
        torch.manual_seed(0)
        model.zero_grad()
        model(**inputs).logits.square().sum().backward()
        found.append(torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None]))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert relative_l2(*found) < 1e-4


@pytest.mark.parametrize("strict", [False, True])
def test_exports(lib, exact_calls, fresh_compiler, strict):
    _, eager = build_eager("llama")
    inputs = [Inputs(eager).padded(side) | {"use_cache": False} for side in ("left", "right")]
    exported = torch.export.export(lib.use_attention(copy.deepcopy(eager)), (), inputs[0], strict=strict).module()
    assert relative_l2(exported(**inputs[1]).logits, eager(**inputs[1]).logits) < 1e-4
    assert exact_calls


def test_serves_a_part_that_calls_torch_s_sdpa_and_names_those_that_it_cannot_switch(lib, exact_calls):
    sam = build("sam_vision_model", tiny_config("sam_vision_model"), "sdpa")
    parts = torch.nn.ModuleList([build_eager("llama")[1], sam, build_eager("bloom")[1]])
    with pytest.warns(UserWarning, match="^BloomAttention in ModuleList compute attention themselves"):
        lib.use_attention(parts)
    assert [runs_of(part, exact_calls) for part in parts] == [2, 2, 0]
    assert sam.config._attn_implementation == "sdpa"


def test_a_head_that_asks_for_weights_keeps_its_attention(lib, exact_calls):
    with pytest.warns(UserWarning, match="^MultiheadAttention in SiglipVisionModel"):
        model = lib.use_attention(build_eager("siglip_vision_model")[1])
    assert runs_of(model, exact_calls) == 2


def test_a_model_that_cannot_be_served_is_refused_and_left_as_it_was(lib):
    for model_type in ("bloom", "sam_vision_model", "resnet"):
        _, model = build_eager(model_type)
        with pytest.raises(ValueError, match="which does not use transformers' AttentionInterface"):
            lib.use_attention(model)
        assert set(names_in(model)) == {"eager"}
    with pytest.raises(ValueError, match="model is a Linear, which does not use"):
        lib.use_attention(torch.nn.Linear(1, 1))
    for function in (lib.use_attention, lib.use_sageattn, lib.restore_attention):
        with pytest.raises(TypeError, match="model is a str"):
            function("gpt2")


def test_switches_a_pipeline(lib, exact_calls):
    pipeline = transformers.pipeline("text-generation", "openai-community/gpt2", device="cpu")
    options = {"max_new_tokens": 2, "do_sample": False}
    expected = pipeline("The sky is", **options)
    assert lib.use_attention(pipeline)("The sky is", **options) == expected
    assert lib.restore_attention(pipeline)("The sky is", **options) == expected
    assert len(exact_calls) == 2 * 12

"""Every model type of the installed transformers that can be built tiny, beside its eager attention.

A case counts wherever eager attention can run it. It must then be right and run our op, unless it is listed here.
"""

import warnings

import pytest
import torch
from oracle import relative_l2

from builder.local import REPO_ID

transformers = pytest.importorskip("transformers")

from model_cases import CASES, Inputs  # noqa: E402
from tiny_models import OLDEST_TRANSFORMERS, build, build_eager, model_class, model_types  # noqa: E402

FLOAT32_ERROR = 1e-4


def names(text):
    return set(text.split())


# These have no attention, or compute it themselves. They get eager attention's mask, and must be right with it.
NEVER_ASK = names(
    """big_bird bit blip bloom canine convbert cpmant cvt deberta deberta-v2 dinov3_convnext donut-swin encodec
    falcon_mamba fastspeech2_conformer fastspeech2_conformer_with_hifigan flaubert flava fnet focalnet fsmt funnel glpn
    gpt_neox_japanese groupvit hgnet_v2 hiera ibert imagegpt led longformer mamba megatron-bert mgp-str mobilenet_v1
    mobilenet_v2 mobilevit mpnet mpt mra mvp nystromformer openai-gpt poolformer prophetnet pvt pvt_v2 regnet rembert
    resnet roformer rwkv sam3_lite_text_text_model sew-d speecht5 squeezebert swiftformer swinv2 tapas textnet
    timesformer timm_wrapper trocr univnet vilt visual_bert vitdet vits wavlm wavtokenizer xglm xlm xlnet yoso"""
    + " codegen layoutlmv3" * OLDEST_TRANSFORMERS
)
# These look the name up among their own attention classes, and raise as they are built.
OWN_CLASSES = names(
    "bark data2vec-vision deepseek_vl_hybrid git sam sam_hq sam_hq_vision_model sam_vision_model unlimited_ocr"
    + " falcon gptj" * OLDEST_TRANSFORMERS
)
RAISE = {}
if not OLDEST_TRANSFORMERS:
    RAISE["minimax_m3_vl_text"] = (NotImplementedError, "withholds its padding mask")
# Here eager attention itself is wrong. It lets packed sequences see each other.
EAGER_JOINS_SEQUENCES = names("afmoe biogpt gpt_oss opt" * OLDEST_TRANSFORMERS)
# These are held to "sdpa". Without a mask, Moshi's eager attention is not causal. The others use the outputs of padding
# that sees no key, where eager attention averages all values.
LIKE_SDPA = names("diffusion_gemma moonshine_streaming" + " moshi" * OLDEST_TRANSFORMERS)
# This one selects keys by positions as if they were places, and lets padding vote, so its result is not defined.
SELECTS_BY_POSITION = names("minimax_m3_vl_text" * OLDEST_TRANSFORMERS)
# Under a name with "flash", this one asks for its windows in any case.
EAGER_NEEDS_A_MASK_FOR_WINDOWS = names("moonshine_streaming")

TEXT = {"padded on the left", "padded on the right", "gradients, padded"}
GENERATION = {*TEXT, "dynamic cache", "static cache", "static cache, padded"}
DECODER = {*GENERATION, "packed in one row", "packed in two rows", "gradients, packed", "static cache, by hand"}
# So that a change to the shrinking, or to transformers, cannot empty the sweep unnoticed.
REQUIRED = {
    **dict.fromkeys(names("llama mistral gemma2 gpt2 qwen2_moe doge deepseek_v3"), DECODER),
    "llama4_text": {*TEXT, "dynamic cache", "packed in two rows"},
    **dict.fromkeys(names("t5 umt5 bart whisper deepseek_v32 gpt_oss"), GENERATION),
    **dict.fromkeys(names("bert modernbert splinter pegasus_x wav2vec2-bert clip"), TEXT),
    **dict.fromkeys(names("gemma3 paligemma qwen2_vl llava llama4"), frozenset({"images"})),
    **dict.fromkeys(names("swin beit pixtral vit bridgetower"), frozenset({"plain", "gradients"})),
}


@pytest.fixture(autouse=True)
def quiet():
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        yield
    transformers.logging.set_verbosity(verbosity)


def runnable_cases(model, inputs):
    """Each case's result, for those that the model takes."""
    results = {}
    for name, case in CASES.items():
        try:
            result = case(model, inputs)
        except Exception:
            continue
        if result and not any(x.isnan().any() for x in result):
            results[name] = result
    return results


def error_of(found, expected):
    """Some models end in a mask of infinities."""
    assert not any(x.isnan().any() for x in found)
    pairs = [[x.double().nan_to_num(0, 0, 0) for x in pair] for pair in zip(found, expected, strict=True)]
    return max(relative_l2(*pair) if pair[1].any() else float(pair[0].any()) for pair in pairs)


def eager_is_wrong(model_type, way, case):
    if model_type in EAGER_NEEDS_A_MASK_FOR_WINDOWS:
        return way == "flash3" and case in ("plain", "gradients", "static cache")
    if model_type in SELECTS_BY_POSITION:
        return case in ("padded on the left", "dynamic cache", "static cache, padded") or "packed" in case
    return model_type in EAGER_JOINS_SEQUENCES and "packed" in case


def with_weights_of(eager, model_type, config, implementation):
    model = build(model_type, config, implementation)
    model.load_state_dict(eager.state_dict())
    return model


def takes_our_flash_name(model_type):
    """Some models refuse such a name, and for others transformers swaps in another kernel."""
    kind = model_class(model_type)
    return kind._supports_flash_attn and not getattr(kind, "_compatible_flash_implementations", None)


def switched_models(lib, eager, model_type, config):
    yield REPO_ID, with_weights_of(eager, model_type, config, REPO_ID)
    if model_type in NEVER_ASK:
        return
    yield "use_attention", lib.use_attention(with_weights_of(eager, model_type, config, "eager"))
    if takes_our_flash_name(model_type):
        try:
            model = with_weights_of(eager, model_type, config, f"{REPO_ID}:flash3")
        except ValueError as error:
            assert "flash" in str(error).lower()  # noqa: PT017
        else:
            yield "flash3", model


@pytest.mark.parametrize("model_type", model_types())
def test_matches_eager_attention(lib, exact_calls, model_type):
    try:
        config, eager = build_eager(model_type)
        inputs = Inputs(eager)
    except Exception as error:
        assert model_type not in REQUIRED, error  # noqa: PT017
        pytest.skip("cannot be built tiny")
    if model_type in OWN_CLASSES:
        with pytest.raises(KeyError, match=REPO_ID):
            build(model_type, config, REPO_ID)
        return
    reference = with_weights_of(eager, model_type, config, "sdpa") if model_type in LIKE_SDPA else eager
    expected = runnable_cases(reference, inputs)
    assert REQUIRED.get(model_type, set()) <= set(expected)
    if not expected:
        pytest.skip("needs inputs of its own")

    for way, model in switched_models(lib, eager, model_type, config):
        for name, result in expected.items():
            exact_calls.clear()
            if model_type in RAISE:
                with pytest.raises(RAISE[model_type][0], match=RAISE[model_type][1]):
                    CASES[name](model, inputs)
                continue
            error = error_of(CASES[name](model, inputs), result)
            assert bool(exact_calls) == (model_type not in NEVER_ASK), (way, name)
            if error > FLOAT32_ERROR and not eager_is_wrong(model_type, way, name):
                # Then the model must amplify rounding, and eager attention be as far from float64.
                exact = CASES[name](with_weights_of(eager, model_type, config, "eager").double(), inputs)
                assert error <= 2 * error_of(result, exact), (way, name)


# All experts serve each token, so that rounding cannot change its route.
_ALL_EXPERTS = {"num_experts_per_tok": 4}
FAMILIES = {
    **{
        name: {}
        for name in names("llama mistral gemma2 gemma3 paligemma qwen2_vl gpt2 bert modernbert t5 bart whisper")
    },
    **{name: {} for name in names("vit swin clip wav2vec2-bert")},
    **dict.fromkeys(names("gpt_oss deepseek_v3 qwen2_moe"), _ALL_EXPERTS),
    "llama4_text": {"moe_layers": []},
}


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", sorted(FAMILIES))
def test_bfloat16_on_the_gpu(lib, exact_calls, model_type):
    """It may err twice as much as eager attention in bfloat16."""
    config, exact = build_eager(model_type, **FAMILIES[model_type])
    ours, plain = (with_weights_of(exact, model_type, config, x).to("cuda", torch.bfloat16) for x in (REPO_ID, "eager"))
    exact.cuda().load_state_dict(plain.state_dict())
    inputs = Inputs(exact)
    expected = runnable_cases(exact, inputs)
    assert REQUIRED.get(model_type, {"plain"}) <= set(expected)
    for name, result in expected.items():
        if eager_is_wrong(model_type, REPO_ID, name):
            continue
        exact_calls.clear()
        error = error_of(CASES[name](ours, inputs), result)
        assert {call.q.device.type for call in exact_calls} == {"cuda"}, name
        assert error <= 2 * error_of(CASES[name](plain, inputs), result), name

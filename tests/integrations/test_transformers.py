"""Models in transformers with `attn_implementation="org/attention"`, beside its eager attention."""

import copy

import pytest
import torch
from oracle import relative_l2

from builder.local import REPO_ID

transformers = pytest.importorskip("transformers")

GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"
T5, WHISPER = "google-t5/t5-small", "openai/whisper-tiny"
TEXTS = ["The capital of France is", "Once upon a time, in a village at the edge of a great forest, there lived", "Hi"]
# Large weights make the scores large, so that attention is far from a mean.
SMALL = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.1,
    # With tied embeddings, a random model repeats its last token whatever attention does.
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
WINDOW, LENGTHS, NEW_TOKENS = 24, (150, 7, 61), 20
PACKED = (102, 7, 1, 40, 68)  # also fills two rows
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "gemma2": {"sliding_window": WINDOW, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16},
    # All experts serve each token, so that rounding cannot change its route.
    "gpt_oss": {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
}
FEATURES = {"llama": "causal", "mistral": "window_left", "gemma2": "softcap", "gpt_oss": "sinks"}
FLOAT32_ERROR = 2e-5
each_model = pytest.mark.parametrize("name", MODELS)


@pytest.fixture
def calls(exact_calls):
    with torch.no_grad():
        yield exact_calls


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    """Kernels get bfloat16."""
    if request.param == "emulated":
        request.getfixturevalue("emulated")
    return request.param


class Models:
    """One random model with our attention, and with eager attention in the same dtype and in float32."""

    def __init__(self, name, place, implementation=REPO_ID, dtype=None):
        self.device = "cuda" if place == "cuda" else "cpu"
        dtype = dtype or (torch.float32 if place == "cpu" else torch.bfloat16)
        config = transformers.AutoConfig.for_model(name, **SMALL, **MODELS[name])
        self.ours, self.plain, self.exact = (
            transformers.AutoModelForCausalLM.from_config(
                copy.deepcopy(config), dtype=own, attn_implementation=attention, experts_implementation="eager"
            )
            .to(self.device)
            .eval()
            for attention, own in ((implementation, dtype), ("eager", dtype), ("eager", torch.float32))
        )
        for key, weights in self.ours.named_parameters():
            if key.endswith("sinks"):
                weights.copy_(torch.arange(len(weights)) + 2)
        for model in (self.plain, self.exact):
            model.load_state_dict(self.ours.state_dict())

    def prompts(self, lengths=LENGTHS):
        return [torch.randint(1, SMALL["vocab_size"], (length,), device=self.device) for length in lengths]

    def eager_logits(self, sequences, rows=slice(None)):
        """Of each sequence alone: in the model's dtype, and in float32."""
        return [torch.cat([x(tokens[None]).logits[0, rows] for tokens in sequences]) for x in (self.plain, self.exact)]

    def assert_logits(self, logits, sequences, rows=slice(None)):
        plain, exact = self.eager_logits(sequences, rows)
        assert relative_l2(logits, exact) <= max(2 * relative_l2(plain, exact), FLOAT32_ERROR)

    def assert_greedy(self, prompts, continuations):
        """A token may differ from the best only where rounding moves eager attention's logits as far."""
        assert [len(x) for x in continuations] == [NEW_TOKENS] * len(prompts)
        sequences = [torch.cat([prompt, new])[:-1] for prompt, new in zip(prompts, continuations)]
        plain, exact = self.eager_logits(sequences, slice(-NEW_TOKENS, None))
        shortfall = exact.amax(1) - exact.gather(1, torch.cat(continuations)[:, None])[:, 0]
        assert shortfall.max() <= 2 * (plain - exact).abs().max(), "not the greedy tokens"


def padded(sequences, side="left"):
    tokens = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_side=side)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


def forward_padded(model, sequences, side, **options):
    inputs = padded(sequences, side)
    positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    return model(**inputs, position_ids=positions, **options).logits[inputs["attention_mask"] == 1]


@pytest.mark.parametrize(("lengths", "side"), [((90, 90), "left"), (LENGTHS, "left"), (LENGTHS, "right")])
@each_model
def test_logits(calls, place, name, lengths, side):
    models = Models(name, place)
    prompts = models.prompts(lengths)
    models.assert_logits(forward_padded(models.ours, prompts, side), prompts)
    # Padding on the left becomes lengths, and on the right offsets.
    found = [(call.cache_leftpad is not None, call.cu_seqlens_q is not None) for call in calls]
    assert found == [(lengths == LENGTHS and side == "left", side == "right")] * 2


@each_model
def test_dropping_the_feature_would_show(calls, intercept, place, name):
    models = Models(name, place)
    prompts = models.prompts()
    intercept(lambda call: call._replace(**{FEATURES[name]: call._field_defaults[FEATURES[name]]}))
    plain, exact = models.eager_logits(prompts)
    assert relative_l2(forward_padded(models.ours, prompts, "left"), exact) > max(5 * relative_l2(plain, exact), 0.05)
    tokens = models.ours.generate(**padded(prompts), do_sample=False, max_new_tokens=NEW_TOKENS)
    with pytest.raises(AssertionError, match="not the greedy"):
        models.assert_greedy(prompts, list(tokens[:, -NEW_TOKENS:]))


def packed(sequences, rows):
    positions = torch.cat([torch.arange(len(x), device=x.device) for x in sequences])
    return {"input_ids": torch.cat(sequences).view(rows, -1), "position_ids": positions.view(rows, -1)}


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("way", ["positions", "with a cache", "with a mask of ones", "offsets"])
@each_model
def test_packed_sequences_do_not_see_each_other(calls, place, name, way, rows):
    models = Models(name, place)
    prompts = models.prompts(PACKED)
    options = {"use_cache": way == "with a cache"}
    if way == "with a mask of ones":
        options["attention_mask"] = torch.ones(rows, sum(PACKED) // rows, device=models.device)
    if way == "offsets":
        offsets = torch.tensor([0, *PACKED], device=models.device).cumsum(0)
        options |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 102, "max_length_k": 102}
    models.assert_logits(models.ours(**packed(prompts, rows), **options).logits.flatten(0, 1), prompts)
    assert [call.cu_seqlens_q is not None for call in calls] == [True] * 2


@pytest.mark.parametrize(
    "mode", ["eager", "checkpoints", "reentrant", "compiled", "compiled checkpoints", "compiled layers"]
)
@pytest.mark.parametrize("batch", ["packed", "packed with a cache and a mask", "padded"])
# The layers of `kernels` set a global.
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_gradients_are_those_of_each_sequence_alone(exact_calls, fresh_compiler, device, batch, mode):
    with torch.no_grad():
        models = Models("mistral", device)
    prompts, ours, backend = (
        models.prompts(PACKED),
        models.ours.train(),
        "inductor" if device == "cuda" else "aot_eager",
    )
    if "checkpoints" in mode or mode == "reentrant":
        ours.gradient_checkpointing_enable({"use_reentrant": mode == "reentrant"})
    if "compiled" in mode:
        for part in ours.model.layers if mode == "compiled layers" else [ours]:
            part.compile(fullgraph=True, backend=backend)
    if batch == "padded":
        logits = forward_padded(ours, prompts, "right", use_cache=False)
    else:
        cached = batch != "packed" and mode in ("eager", "compiled")
        ones = None if batch == "packed" else torch.ones(2, sum(PACKED) // 2, device=device)
        logits = ours(**packed(prompts, 2), attention_mask=ones, use_cache=cached).logits.flatten(0, 1)
    direction, found = torch.randn(logits.shape, device=device), []
    for model, own in zip((ours, models.plain, models.exact), (logits, *models.eager_logits(prompts))):
        (own * direction).sum().backward()
        found.append(torch.cat([x.grad.float().flatten() for x in model.parameters()]))
    assert relative_l2(found[0], found[2]) <= max(2 * relative_l2(*found[1:]), FLOAT32_ERROR)
    assert exact_calls
    assert all(call.cu_seqlens_q is not None for call in exact_calls)


@pytest.mark.parametrize("lengths", [(90, 90), LENGTHS], ids=["whole", "padded"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
@torch.no_grad()
def test_compiled_generation_is_one_graph_on_the_decode_kernels(intercept, fresh_compiler, device, name, lengths):
    # Inductor's CUDA graphs refuse a spy that keeps the calls' tensors.
    cached = []
    intercept(lambda call: cached.append(call.cache_seqlens is not None))
    models, graphs = Models(name, device), torch._dynamo.utils.counters["stats"]
    prompts, before = models.prompts(lengths), graphs["unique_graphs"]
    settings = transformers.CompileConfig(
        fullgraph=True, **({} if device == "cuda" else {"backend": "aot_eager", "mode": None})
    )
    settings._compile_all_devices = True
    options = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "cache_implementation": "static"}
    tokens = models.ours.generate(**padded(prompts), **options, compile_config=settings)
    models.assert_greedy(prompts, list(tokens[:, -NEW_TOKENS:]))
    # A sliding layer counts its tokens in a Python int, which becomes symbolic at the second step.
    assert 1 <= graphs["unique_graphs"] - before <= (1 if name == "llama" else 2)
    assert all(cached[2:])
    assert len(cached) > 2


@pytest.mark.parametrize("lengths", [(90,), LENGTHS], ids=["alone", "padded"])
@each_model
def test_generate(calls, place, name, lengths):
    models = Models(name, place)
    prompts = models.prompts(lengths)
    options = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "output_logits": True, "return_dict_in_generate": True}
    result = models.ours.generate(**padded(prompts), **options)
    continuations = list(result.sequences[:, -NEW_TOKENS:])
    models.assert_greedy(prompts, continuations)
    sequences = [torch.cat([prompt, new[:-1]]) for prompt, new in zip(prompts, continuations)]
    models.assert_logits(torch.stack(result.logits, 1).flatten(0, 1), sequences, slice(-NEW_TOKENS, None))
    assert len(calls) == 2 * NEW_TOKENS


@pytest.mark.parametrize("lengths", [(90, 90), LENGTHS], ids=["whole", "padded"])
@each_model
def test_compiled(calls, fresh_compiler, device, name, lengths):
    """gpt-oss routes its tokens with `nonzero`, so its graphs break."""
    models, whole = Models(name, device, dtype=torch.bfloat16), lengths != LENGTHS
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(models.ours, fullgraph=name != "gpt_oss", backend=backend)
    prompts = models.prompts(lengths)
    logits = compiled(torch.stack(prompts)).logits.flatten(0, 1) if whole else forward_padded(compiled, prompts, "left")
    models.assert_logits(logits, prompts)
    assert calls


def loss_curve(model, batches):
    optimizer, losses = torch.optim.AdamW(model.parameters(), 4e-4), []
    for tokens in batches:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss = model(tokens, labels=tokens.roll(2, 1), use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_training_follows_sdpa(exact_calls, fresh_compiler, device, compiled):
    """Each position is to name the token before its own, which only attention can tell it."""
    sizes = SMALL | {"vocab_size": 32, "initializer_range": 0.02}
    config, steps = transformers.AutoConfig.for_model("llama", **sizes), 200
    ours, sdpa = (
        transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation=x).to(device)
        for x in (REPO_ID, "sdpa")
    )
    sdpa.load_state_dict(ours.state_dict())
    batches = torch.randint(1, 32, (steps, 8, 32)).to(device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    found, expected = (
        loss_curve(x, batches) for x in (torch.compile(ours, backend=backend) if compiled else ours, sdpa)
    )
    assert expected[-10:].mean() < expected[0] / 3
    torch.testing.assert_close(found.view(20, -1).mean(1), expected.view(20, -1).mean(1), rtol=0.03, atol=0)
    assert len(exact_calls) == 2 * steps


def wait_after_resetting_batches(monkeypatch):
    """Later versions do this themselves. On a busy GPU, 5.17's reset of its buffers can land on the first batch."""
    from transformers.generation.continuous_batching.input_outputs import ContinuousBatchingAsyncIOs

    for name in ("__init__", "reset"):

        def and_wait(*arguments, method=getattr(ContinuousBatchingAsyncIOs, name), **keywords):  # noqa: B008
            method(*arguments, **keywords)
            torch.cuda.synchronize()

        monkeypatch.setattr(ContinuousBatchingAsyncIOs, name, and_wait)


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2"])
def test_continuous_batching(calls, monkeypatch, place, name):
    # transformers decodes through a block table only without windows, and left to itself, only on a GPU.
    if name == "llama" and place != "cuda":
        for check in ("ensure_block_table_is_available", "ensure_decode_fast_path_is_available"):
            path = f"transformers.generation.continuous_batching.initialization.{check}"
            monkeypatch.setattr(path, lambda *_, **__: None, raising=False)
    if place == "cuda":
        wait_after_resetting_batches(monkeypatch)
    models = Models(name, place, f"{REPO_ID}:flash3")
    prompts = models.prompts()
    page = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    batching = transformers.ContinuousBatchingConfig(
        **{page: 16}, num_blocks=128, max_batch_tokens=64, max_blocks_per_request=16, use_cuda_graph=place == "cuda"
    )
    generation = transformers.GenerationConfig(do_sample=False, max_new_tokens=NEW_TOKENS, eos_token_id=-1)
    results = models.ours.generate_batch(
        [x.tolist() for x in prompts], generation, continuous_batching_config=batching, progress_bar=False
    )
    by_length = {len(x.prompt_ids): x.generated_tokens for x in results.values()}
    models.assert_greedy(prompts, [prompts[0].new_tensor(by_length[len(x)]) for x in prompts])
    assert any(call.cu_seqlens_q is not None for call in calls)
    assert any(call.appended and call.block_table is not None for call in calls) == (name == "llama")


def pretrained(kind, name):
    return [kind.from_pretrained(name, attn_implementation=x).eval() for x in (REPO_ID, "eager")]


def test_pretrained_bert(calls):
    ours, eager = pretrained(transformers.AutoModelForMaskedLM, BERT)
    inputs = transformers.AutoTokenizer.from_pretrained(BERT)(TEXTS, padding=True, return_tensors="pt")
    kept = inputs["attention_mask"] == 1
    assert relative_l2(ours(**inputs).logits[kept], eager(**inputs).logits[kept]) <= FLOAT32_ERROR
    assert [call.causal for call in calls] == [False] * 12


def test_pretrained_gpt2(calls):
    ours, eager = pretrained(transformers.AutoModelForCausalLM, GPT2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2, padding_side="left", pad_token="<|endoftext|>")
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    kept = inputs["attention_mask"] == 1
    assert relative_l2(ours(**inputs).logits[kept], eager(**inputs).logits[kept]) <= FLOAT32_ERROR
    options = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "pad_token_id": tokenizer.pad_token_id}
    assert torch.equal(ours.generate(**inputs, **options), eager.generate(**inputs, **options))
    assert len(calls) == 12 * (1 + NEW_TOKENS)


def test_pretrained_t5(exact_calls):
    ours, eager = pretrained(transformers.AutoModelForSeq2SeqLM, T5)
    texts = [f"translate English to German: {text}" for text in TEXTS]
    inputs = transformers.AutoTokenizer.from_pretrained(T5)(texts, padding=True, return_tensors="pt")
    expected = eager.generate(**inputs, max_new_tokens=NEW_TOKENS)
    assert not exact_calls
    assert torch.equal(ours.generate(**inputs, max_new_tokens=NEW_TOKENS), expected)
    assert exact_calls


def test_pretrained_whisper(exact_calls):
    ours, eager = pretrained(transformers.AutoModelForSpeechSeq2Seq, WHISPER)
    seconds = torch.arange(48000) / 16000
    sounds = [(torch.sin(2 * torch.pi * pitch * seconds**1.5) * (seconds % 0.5 < 0.3)).numpy() for pitch in (200, 700)]
    inputs = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)(
        sounds, sampling_rate=16000, return_tensors="pt"
    )
    options = {"language": "en", "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    expected = eager.generate(**inputs, **options)
    assert expected.unique(dim=0).shape[0] == 2
    assert torch.equal(ours.generate(**inputs, **options), expected)
    assert exact_calls


LOAD_IN_ORDER = """
import os, sys, torch
from builder.local import load_build
from builder.manifest import BUILD
os.environ["LOCAL_KERNELS"] = f"org/attention={BUILD}:someone/copy={BUILD}"
if sys.argv[1] == "ours":
    lib = load_build()
    lib.flash_attn_varlen_func
    assert "transformers" not in sys.modules
import transformers
config = transformers.LlamaConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
for name in ("org/attention", "org/attention:flash3", "someone/copy", "org/attention"):
    transformers.AutoModel.from_config(config, attn_implementation=name)
    tables = (transformers.AttentionInterface(), transformers.AttentionMaskInterface())
    print(*(table[name].__module__.startswith(load_build().__name__) for table in tables))
"""


@pytest.mark.parametrize("first", ["ours", "transformers"])
def test_our_functions_are_registered_whichever_is_imported_first(run_python, first):
    assert run_python("-c", LOAD_IN_ORDER, first).split() == ["True"] * 8


def test_another_kernel_keeps_its_functions(lib, monkeypatch):
    table = transformers.AttentionInterface._global_mapping
    monkeypatch.setitem(table, "someone/attention", table["flash_attention_2"])
    assert lib.flash_attn_varlen_func.__name__ == "flash_attn_varlen_func"
    assert table["someone/attention"] is table["flash_attention_2"]


def test_the_example_generates_text(run_python):
    assert run_python("examples/generate.py", "One, two, three,", "--tokens", "3") == "'One, two, three, four, five'\n"

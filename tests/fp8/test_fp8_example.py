"""examples/fp8_serving.py."""

import re
import runpy

import pytest
import torch

from builder.manifest import ROOT

transformers = pytest.importorskip("transformers")


def test_a_pretrained_model_answers_and_keeps_its_perplexity(run_python):
    printed = run_python("examples/fp8_serving.py", "--rows", "1", "--length", "96", "--tokens", "2")
    exact, rounded = map(float, re.findall(r"perplexity .*: (\S+)", printed))
    assert rounded == pytest.approx(exact, rel=0.05)
    assert "France is Paris" in printed


def test_the_steps_give_what_one_pass_does(lib, device):
    """On a GPU they are replays of a graph."""
    example = runpy.run_path(f"{ROOT}/examples/fp8_serving.py")
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=128, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
    )
    config.initializer_range = 0.1
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="through_server")
    model, prompts = model.to(device), torch.randint(64, (3, 20), device=device)
    descales = example["calibrate"](model, prompts)
    server = example["Server"](model, 3, 40, descales)
    answers = server.generate(prompts, 20)
    logits = example["Server"](model, 3, 40, descales).feed(torch.cat([prompts, answers], 1))[:, 19:-1]
    assert server.lengths.tolist() == [39] * 3
    # A cached value may round the other way, and so break a near tie.
    assert (logits.amax(-1) - logits.gather(-1, answers[..., None])[..., 0]).max() < 0.2

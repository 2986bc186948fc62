"""Prefill and decode of a language model in transformers, with our attention and with its SDPA."""

import statistics
import time
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

from builder.local import REPO_ID

from .timing import ROUNDS

IMPLEMENTATIONS = {"ours": REPO_ID, "sdpa": "sdpa"}
# The sizes of Llama 3 8B. The weights are random.
SIZES: dict[str, Any] = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
PROMPTS = {
    "1 of 2048": [2048],
    "1 of 32768": [32768],
    "8 of 4096": [4096] * 8,
    "8 of 512 to 4096, padded": [512 * (index + 1) for index in range(8)],
}
DECODE_STEPS = 16
# The cosine of the two implementations' last logits. Random layers amplify any rounding.
LEAST_AGREEMENT = 0.9


def measure(device: str = "cuda") -> list[dict[str, Any]]:
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**SIZES), dtype=torch.bfloat16).eval()
    return [{"name": name, **_speeds(model, torch.tensor(lengths, device=device))} for name, lengths in PROMPTS.items()]


def _speeds(model: Any, lengths: Tensor) -> dict[str, dict[str, float]]:
    """In tokens a second, padding not counted. The first round warms up."""
    longest = int(lengths.max())
    tokens = torch.randint(model.config.vocab_size, (len(lengths), longest + DECODE_STEPS), device=lengths.device)
    mask = torch.arange(tokens.shape[1], device=lengths.device) >= longest - lengths[:, None]
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in IMPLEMENTATIONS}
    for turn in range(1 + ROUNDS):
        logits = []
        for name in list(IMPLEMENTATIONS)[:: (-1) ** turn]:
            model.set_attn_implementation(IMPLEMENTATIONS[name])
            if model.config._attn_implementation != IMPLEMENTATIONS[name]:
                raise RuntimeError(f"transformers chose {model.config._attn_implementation} in place of {name}")
            last, prefill, decode = _run(model, tokens, mask)
            logits.append(last)
            times[name].append((prefill, decode))
        agreement = torch.cosine_similarity(logits[0], logits[1], dim=-1).min()
        if not agreement > LEAST_AGREEMENT:
            raise RuntimeError(f"the implementations disagree: their logits have a cosine of {agreement:.3f}")
    counts = {"prefill": int(lengths.sum()), "decode": len(lengths) * DECODE_STEPS}
    return {
        phase: {name: count / statistics.median(x[index] for x in rounds[1:]) for name, rounds in times.items()}
        for index, (phase, count) in enumerate(counts.items())
    }


@torch.no_grad()
def _run(model: Any, tokens: Tensor, mask: Tensor) -> tuple[Tensor, float, float]:
    """The last logits, and the seconds of each phase. The tokens are given, so that all runs do the same work."""
    positions, cache, start, marks = (mask.cumsum(1) - 1).clamp(min=0), None, 0, [_finished(tokens)]
    for end in range(tokens.shape[1] - DECODE_STEPS, tokens.shape[1] + 1):
        inputs = {"attention_mask": mask[:, :end], "position_ids": positions[:, start:end], "past_key_values": cache}
        result = model(tokens[:, start:end], **inputs, use_cache=True, logits_to_keep=1)
        if cache is None:
            marks.append(_finished(tokens))
        cache, start = result.past_key_values, end
    return result.logits.float(), marks[1] - marks[0], _finished(tokens) - marks[1]


def _finished(tensor: Tensor) -> float:
    if tensor.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter()

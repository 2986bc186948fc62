"""Whole models in transformers, with our attention and with its SDPA, by the wall clock. The weights are random."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from builder.local import REPO_ID

from .wall_clock import milliseconds

SIZES: dict[str, dict[str, int]] = {
    "llama": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 8,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 65536,
    },
    "bert": {},
}
NEW_TOKENS, COMPILED_NEW_TOKENS, DOCUMENT = 24, 96, 1100

Inputs = dict[str, Any]


def _generate(model: Any, inputs: Inputs, count: int = NEW_TOKENS, **options: Any) -> Tensor:
    """The first step's logits, since a tie could part the later ones."""
    options |= {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "pad_token_id": 0}
    logits: Tensor = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True).logits[0]
    return logits


def _generate_compiled(model: Any, inputs: Inputs) -> Tensor:
    return _generate(model, inputs, COMPILED_NEW_TOKENS, cache_implementation="static")


@torch.no_grad()
def _prefill(model: Any, inputs: Inputs) -> Tensor:
    logits: Tensor = model(**inputs, logits_to_keep=1).logits
    return logits


@torch.no_grad()
def _encode(model: Any, inputs: Inputs) -> Tensor:
    states: Tensor = model(**inputs).last_hidden_state[:, 0]
    return states


def _train(model: Any, inputs: Inputs) -> Tensor:
    model.zero_grad()
    tokens = inputs["input_ids"]
    labels = tokens.masked_fill(inputs["attention_mask"] == 0, -100) if "attention_mask" in inputs else tokens
    model(**inputs, labels=labels, use_cache=False).loss.backward()
    gradient: Tensor = model.model.layers[0].self_attn.q_proj.weight.grad
    return gradient


class Job(NamedTuple):
    model: str
    run: Callable[..., Tensor]
    batch: int
    length: int
    layout: str = "whole"  # or "left" or "right" for padding to lengths from a quarter on, or "packed"
    new_lengths: bool = False  # whether each round starts where the last one's generation ended

    def inputs(self, vocabulary: int, device: str) -> Inputs:
        places = torch.arange(self.length, device=device)
        found = {"input_ids": torch.randint(1, vocabulary, (self.batch, self.length), device=device)}
        if self.layout == "packed":
            return found | {"position_ids": places[None] % DOCUMENT}
        shortest = self.length if self.layout == "whole" else self.length // 4
        kept = places < torch.linspace(shortest, self.length, self.batch, device=device)[:, None]
        return found | {"attention_mask": (kept.flip(1) if self.layout == "left" else kept).long()}


JOBS = {
    "Llama generate, 1 x 512": Job("llama", _generate, 1, 512),
    "Llama generate, 16 x 2048 padded": Job("llama", _generate, 16, 2048, "left"),
    "Llama prefill, 1 x 1024": Job("llama", _prefill, 1, 1024),
    "Llama prefill, 1 x 32768": Job("llama", _prefill, 1, 32768),
    "Llama training, 8 x 2048 padded": Job("llama", _train, 8, 2048, "right"),
    "Llama training, 8192 packed": Job("llama", _train, 1, 8192, "packed"),
    "BERT, 32 x 512 padded": Job("bert", _encode, 32, 512, "right"),
    "Llama generate, static cache, 8 x 4096 padded": Job("llama", _generate_compiled, 8, 4096, "left"),
}
JOBS |= {f"{name}, new lengths": job._replace(new_lengths=True) for name, job in JOBS.items() if job.run is _generate}


def measure(lib: ModuleType, device: str = "cuda") -> list[dict[str, Any]]:
    models = {
        kind: {
            "ours": build(kind, REPO_ID, device),
            "switched": lib.use_attention(build(kind, "sdpa", device)),
            "sdpa": build(kind, "sdpa", device),
        }
        for kind in SIZES
    }
    return [
        {"name": name, "new_lengths": job.new_lengths, **_times(job, models[job.model], device)}
        for name, job in JOBS.items()
    ]


def build(kind: str, implementation: str, device: str) -> Any:
    torch.manual_seed(0)
    auto: Any = AutoModel if kind == "bert" else AutoModelForCausalLM
    with torch.device(device):
        config = AutoConfig.for_model(kind, **SIZES[kind])
        return auto.from_config(config, dtype=torch.bfloat16, attn_implementation=implementation).eval()


def _times(job: Job, models: dict[str, Any], device: str) -> dict[str, float]:
    vocabulary = models["ours"].config.vocab_size
    inputs = job.inputs(vocabulary, device)
    if not job.new_lengths:
        return milliseconds(models, lambda _: partial(job.run, inputs=inputs), device)

    def longer(turn: int) -> Callable[[Any], Tensor]:
        return partial(job.run, inputs=job._replace(length=job.length + turn * NEW_TOKENS).inputs(vocabulary, device))

    # Whichever of our two ran second would find the lengths planned.
    return milliseconds({name: models[name] for name in ("ours", "sdpa")}, longer, device)

"""Continuous batching in transformers, with our attention and with its SDPA, by the wall clock."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig

from builder.local import REPO_ID

from .model import build
from .wall_clock import milliseconds

PAGE, STEP_TOKENS = 256, 2048


class Job(NamedTuple):
    requests: int
    longest_prompt: int  # the others are spread evenly from a quarter of it on
    new_tokens: int


JOBS = {
    "32 requests of up to 512 tokens, and 128 new": Job(32, 512, 128),
    "16 requests of up to 4096 tokens, and 32 new": Job(16, 4096, 32),
}


def measure(device: str = "cuda") -> list[dict[str, Any]]:
    models = {"ours": build("llama", f"{REPO_ID}:flash3", device), "sdpa": build("llama", "sdpa", device)}
    return [{"name": name, **_times(job, models, device)} for name, job in JOBS.items()]


def _times(job: Job, models: dict[str, Any], device: str) -> dict[str, float]:
    lengths = torch.linspace(job.longest_prompt // 4, job.longest_prompt, job.requests).int().tolist()
    prompts = [torch.randint(1, models["ours"].config.vocab_size, (length,)).tolist() for length in lengths]
    pages = (job.longest_prompt + job.new_tokens) // PAGE + 1
    # transformers 5.17 has the second name.
    page = "page_size" if "page_size" in inspect.signature(ContinuousBatchingConfig).parameters else "block_size"
    room: dict[str, Any] = {page: PAGE, "num_blocks": 2 * pages * job.requests, "max_blocks_per_request": pages}

    def serve(model: Any) -> Tensor:
        """Return how many tokens each request got, since a tie between random logits could part the tokens."""
        generation = GenerationConfig(do_sample=False, max_new_tokens=job.new_tokens, eos_token_id=-1)
        batching = ContinuousBatchingConfig(**room, max_batch_tokens=STEP_TOKENS)
        results = model.generate_batch(prompts, generation, continuous_batching_config=batching, progress_bar=False)
        counts = [len(x.generated_tokens) for x in results.values()]
        if counts != [job.new_tokens] * job.requests:
            raise RuntimeError(f"each request must get {job.new_tokens} tokens, but they got {counts}")
        return torch.tensor(counts)

    return milliseconds(models, lambda _: serve, device)

"""One eager step of models of diffusers, with our attention and with their default. The weights are random."""

import copy
from types import ModuleType
from typing import Any, NamedTuple

import diffusers
import torch
from torch import Tensor

from .wall_clock import milliseconds


class Job(NamedTuple):
    kind: str
    config: dict[str, Any]
    latents: tuple[int, ...]
    conditions: dict[str, tuple[int, ...]]


JOBS = {
    "Wan 1.3B, 4 layers, 32760 tokens": Job(
        "WanTransformer3DModel",
        {"num_layers": 4, "num_attention_heads": 12, "ffn_dim": 8960},
        (1, 16, 21, 60, 104),
        {"encoder_hidden_states": (1, 512, 4096)},
    ),
    "SD3, 8 layers, 1024 pixels": Job(
        "SD3Transformer2DModel",
        {"num_layers": 8, "num_attention_heads": 24, "caption_projection_dim": 1536},
        (2, 16, 128, 128),
        {"encoder_hidden_states": (2, 333, 4096), "pooled_projections": (2, 2048)},
    ),
    "SD 1.5's UNet, 768 pixels": Job(
        "UNet2DConditionModel", {"cross_attention_dim": 768}, (2, 4, 96, 96), {"encoder_hidden_states": (2, 77, 768)}
    ),
}


def measure(lib: ModuleType, device: str = "cuda") -> list[dict[str, Any]]:
    return [{"name": name, **_times(lib, job, device)} for name, job in JOBS.items()]


@torch.no_grad()
def _times(lib: ModuleType, job: Job, device: str) -> dict[str, float]:
    torch.manual_seed(0)
    with torch.device(device):
        model = getattr(diffusers, job.kind)(**job.config).to(device, torch.bfloat16).eval()
        latents, timestep = torch.randn(job.latents).bfloat16(), torch.full(job.latents[:1], 500)
        conditions = {name: torch.randn(shape).bfloat16() for name, shape in job.conditions.items()}

    def step(model: Any) -> Tensor:
        sample: Tensor = model(latents, timestep=timestep, **conditions).sample
        return sample

    exact, quantized = (switch(copy.deepcopy(model)) for switch in (lib.use_attention, lib.use_sageattn))
    return milliseconds({"ours": exact, "sageattn": quantized, "sdpa": model}, lambda _: step, device)

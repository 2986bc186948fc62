"""The shapes that are timed."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

TOKENS = 32768
HIDDEN_SIZE = 2048


@dataclass(frozen=True)
class Shape:
    batch: int
    length: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    causal: bool

    @property
    def operations(self) -> float:
        pairs = self.batch * self.heads * self.length**2 / (2 if self.causal else 1)
        return 2 * pairs * (self.head_dim + self.value_dim)

    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        randn = partial(torch.randn, self.batch, self.length, device="cuda", dtype=torch.bfloat16)
        return (
            randn(self.heads, self.head_dim),
            randn(self.kv_heads, self.head_dim),
            randn(self.kv_heads, self.value_dim),
        )


GRID = [
    Shape(TOKENS // length, length, HIDDEN_SIZE // dim, HIDDEN_SIZE // dim, dim, dim, causal)
    for dim in (64, 128, 256)
    for causal in (False, True)
    for length in (1024, 4096, 16384)
]

# The other native head sizes, grouped heads, small batches, and lengths that are no multiple of a tile.
OFF_GRID = [
    Shape(8, 4096, 16, 16, 96, 96, True),
    Shape(8, 4096, 16, 16, 192, 192, False),
    Shape(2, 4096, 64, 64, 192, 128, True),
    Shape(1, 1000, 32, 8, 128, 128, True),
    Shape(1, 7000, 32, 8, 128, 128, True),
    Shape(1, 4608, 24, 24, 128, 128, False),
    Shape(8, 1500, 20, 20, 64, 64, False),
    Shape(128, 197, 12, 12, 64, 64, False),
]

# Self-attention in published models, at lengths that they are run with.
MODELS = {
    "SDXL": Shape(2, 4096, 10, 10, 64, 64, False),
    "SD3 Medium": Shape(2, 4429, 24, 24, 64, 64, False),
    "FLUX.1": Shape(1, 4608, 24, 24, 128, 128, False),
    "CogVideoX-2B": Shape(1, 17776, 30, 30, 64, 64, False),
    "Wan2.1-1.3B": Shape(1, 32760, 12, 12, 128, 128, False),
    "Qwen2.5-7B": Shape(1, 3001, 28, 4, 128, 128, True),
    "Llama 3 8B": Shape(1, 7000, 32, 8, 128, 128, True),
    "Llama 3.1 8B": Shape(1, 20011, 32, 8, 128, 128, True),
}

# From just past the length at which `sageattn` starts to quantize.
GUARDED = [
    Shape(TOKENS // length, length, HIDDEN_SIZE // dim, HIDDEN_SIZE // dim, dim, dim, causal)
    for dim, causal, lengths in (
        (64, False, (8192, 16384)),
        (64, True, (16384,)),
        (128, False, (4096, 16384)),
        (128, True, (8192, 16384)),
    )
    for length in lengths
]

# Models whose sequences are too short for quantizing to pay, or whose heads are too wide for it.
EXACT_MODELS = {
    "Whisper large-v3": Shape(8, 1500, 20, 20, 64, 64, False),
    "wav2vec 2.0 large": Shape(16, 749, 16, 16, 64, 64, False),
    "ViT-B/16": Shape(128, 197, 12, 12, 64, 64, False),
    "GPT-2": Shape(12, 1024, 12, 12, 64, 64, True),
    "Gemma 7B": Shape(1, 6000, 16, 16, 256, 256, True),
}

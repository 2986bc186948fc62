"""The calls that models make, through the drop-in and through torch's SDPA, forward and in training."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .passes import compare, make_call, make_rows
from .timing import Calls, microseconds


def padding(batch: int, length: int) -> Tensor:
    lengths = torch.linspace(length // 4, length, batch, device="cuda")
    return torch.arange(length, device="cuda") < lengths[:, None, None, None]


def causal_padding(batch: int, length: int) -> Tensor:
    return padding(batch, length).expand(-1, -1, length, -1).tril()


def lowest(kept: Tensor) -> Tensor:
    return torch.zeros_like(kept, dtype=torch.bfloat16).masked_fill_(~kept, torch.finfo(torch.bfloat16).min)


def documents(length: int, size: int) -> Tensor:
    numbers = torch.arange(length, device="cuda") // size
    return (numbers[:, None] == numbers).tril()[None, None]


def learned(heads: int, length: int) -> Tensor:
    return torch.randn(1, heads, length, length, device="cuda", dtype=torch.bfloat16, requires_grad=True)


class Call(NamedTuple):
    batch: int
    heads: int
    length: int
    head_dim: int
    mask: Callable[[], Tensor | None] = lambda: None
    dropout: float = 0.0
    causal: bool = False
    dtype: torch.dtype = torch.bfloat16
    queries: int = 0  # where they are not as many as the keys
    kv_heads: int = 0  # likewise
    heads_first: bool = False  # in memory

    def contenders(self, lib: ModuleType, training: bool) -> Calls:
        """Their results are compared first, without dropout."""
        kv_heads = self.kv_heads or self.heads
        sizes = ((self.queries or self.length, self.heads), (self.length, kv_heads), (self.length, kv_heads))
        inputs = [make_rows(self.batch, *size, self.head_dim, self.dtype) for size in sizes]
        if self.heads_first:
            inputs = [x.detach().contiguous().requires_grad_() for x in inputs]
        inputs += [x for x in [self.mask()] if x is not None]
        functions = {"ours": lib.scaled_dot_product_attention, "sdpa": scaled_dot_product_attention}
        options = {"is_causal": self.causal, "enable_gqa": kv_heads < self.heads}
        checked, timed = (
            {name: make_call(partial(f, dropout_p=share, **options), inputs, training) for name, f in functions.items()}
            for share in (0.0, self.dropout)
        )
        compare(str(self), checked, "sdpa")
        return timed


CALLS = {
    "BERT padded": Call(32, 12, 512, 64, lambda: padding(32, 512)),
    "BERT padded, dropout": Call(32, 12, 512, 64, lambda: padding(32, 512), 0.1),
    "Llama padded": Call(8, 32, 2048, 128, lambda: causal_padding(8, 2048)),
    "Llama padded, finfo.min": Call(8, 32, 2048, 128, lambda: lowest(causal_padding(8, 2048))),
    "Packed documents": Call(1, 16, 8192, 128, lambda: documents(8192, 700)),
    "T5 bias": Call(16, 12, 512, 64, lambda: learned(12, 512)),
    "Static cache step": Call(8, 32, 8192, 128, lambda: padding(8, 8192), queries=1, kv_heads=8),
    "Swin": Call(2048, 6, 49, 32, lambda: learned(6, 49)),
    "SD1.5 self": Call(2, 8, 4096, 40),
    "SDXL cross": Call(4, 10, 77, 64, queries=4096),
    "Temporal": Call(8192, 8, 16, 40),
    "SigLIP": Call(32, 16, 729, 72),
    "ESM small heads": Call(32, 20, 1024, 16),
    "VAE": Call(1, 1, 16384, 512),
    "Gemma 4 global": Call(1, 16, 4096, 512, causal=True, kv_heads=2),
    "float32 ViT": Call(64, 12, 197, 64, dtype=torch.float32),
    "float32 GPT-2": Call(8, 12, 1024, 64, causal=True, dtype=torch.float32),
    "float32 GPT-2, dropout": Call(8, 12, 1024, 64, dropout=0.1, causal=True, dtype=torch.float32),
}


def measure(lib: ModuleType) -> list[dict[str, Any]]:
    return [
        {"name": name, "training": training, "us": microseconds(call.contenders(lib, training))}
        for name, call in CALLS.items()
        for training in (False, True)[: 1 + (call.queries != 1)]
    ]

"""Causal batches of uneven lengths, forward and backward, beside torch's FlashAttention 2, and 3 if it imports."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .passes import compare, make_call
from .serving import Batch
from .timing import Calls, microseconds


class Job(NamedTuple):
    lengths: list[int]
    heads: tuple[int, int, int] = (16, 16, 128)  # of Q, of K and V, and their size
    scale: float | None = None
    dropout: float = 0.0


def spread(count: int, shortest: int, longest: int) -> list[int]:
    return [shortest + (longest - shortest) * (index * 7 % count) // (count - 1) for index in range(count)]


JOBS = {
    "16 documents of 200 to 4000": Job(spread(16, 200, 4000)),
    "The same, with dropout": Job(spread(16, 200, 4000), dropout=0.1),
    "One of 16384, and 200 of 50": Job([16384] + [50] * 200),
    "2000 of 32 to 128, 12 heads of 32": Job(spread(2000, 32, 128), (12, 12, 32)),
    "4 of 1000 to 2000, 28/4 heads": Job(spread(4, 1000, 2000), (28, 4, 128)),
    "2 of 8192, at a scale of 30": Job([8192] * 2, scale=30.0),
}


def _torch_varlen(
    q: Tensor, k: Tensor, v: Tensor, *lengths: Any, dropout_p: float = 0.0, softmax_scale: Any = None
) -> Tensor:
    out: Tensor = torch.ops.aten._flash_attention_forward(
        q, k, v, *lengths, dropout_p, True, False, scale=softmax_scale
    )[0]
    return out


def _times(lib: ModuleType, name: str, job: Job) -> dict[str, float]:
    batch = Batch([(length, length) for length in job.lengths], job.heads, "cuda")
    inputs, lengths = [x.requires_grad_() for x in (batch.q, batch.k, batch.v)], (*batch.offsets, *batch.longest)
    functions: dict[str, Any] = {"ours": partial(lib.flash_attn_varlen_func, causal=True), "FA2": _torch_varlen}
    # It has no dropout.
    if find_spec("flash_attn_interface") and not job.dropout:
        functions["FA3"] = partial(import_module("flash_attn_interface").flash_attn_varlen_func, causal=True)

    def contenders(**options: Any) -> Calls:
        return {
            x: make_call(lambda *qkv, f=f: f(*qkv, *lengths, **options), inputs, True) for x, f in functions.items()
        }

    # At a large scale, two right gradients differ by their rounding alone.
    compare(name, contenders(), "FA2")
    return microseconds(contenders(softmax_scale=job.scale, **({"dropout_p": job.dropout} if job.dropout else {})))


def measure(lib: ModuleType) -> list[dict[str, Any]]:
    return [{"name": name, "us": _times(lib, name, job)} for name, job in JOBS.items()]

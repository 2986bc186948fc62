"""Causal batches of uneven lengths, forward and backward, beside the FlashAttention 2 that comes with torch."""

from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .passes import compare, make_call
from .serving import Batch
from .timing import microseconds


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


def _torch_varlen(q: Tensor, k: Tensor, v: Tensor, *lengths: Any, dropout_p: float, softmax_scale: Any) -> Tensor:
    out: Tensor = torch.ops.aten._flash_attention_forward(
        q, k, v, *lengths, dropout_p, True, False, scale=softmax_scale
    )[0]
    return out


def _times(lib: ModuleType, name: str, job: Job) -> dict[str, float]:
    batch = Batch([(length, length) for length in job.lengths], job.heads, "cuda")
    inputs, lengths = [x.requires_grad_() for x in (batch.q, batch.k, batch.v)], (*batch.offsets, *batch.longest)

    def contenders(dropout: float, scale: float | None) -> dict[str, Any]:
        functions = {"ours": partial(lib.flash_attn_varlen_func, causal=True), "FA2": _torch_varlen}
        return {
            label: make_call(lambda *x, f=f: f(*x, *lengths, dropout_p=dropout, softmax_scale=scale), inputs, True)
            for label, f in functions.items()
        }

    # At a large scale, two right gradients differ by their rounding alone.
    compare(name, contenders(0.0, None), "FA2")
    return microseconds(contenders(job.dropout, job.scale))


def measure(lib: ModuleType) -> list[dict[str, Any]]:
    return [{"name": name, "us": _times(lib, name, job)} for name, job in JOBS.items()]

"""Seeded random calls through the drop-in, to find those on which torch's SDPA is faster."""

import random
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .everyday import Call, causal_padding, documents, learned, lowest, padding
from .timing import microseconds

CALLS = 200
# Each call has about this many scores, between a launch's worth and a few milliseconds'.
FEWEST_SCORES, MOST_SCORES = 2**22, 2**29
MOST_ELEMENTS = 2**26
# There are many calls, so each is timed only for so long.
MILLISECONDS = 8
MASKS = ("padding", "causal padding", "finfo.min", "documents", "learned")


def _make_mask(kind: str, batch: int, heads: int, length: int, dtype: torch.dtype) -> Tensor:
    if kind == "learned":
        return learned(heads, length).detach().to(dtype).requires_grad_()
    if kind == "finfo.min":
        return lowest(causal_padding(batch, length)).to(dtype).clamp_(min=torch.finfo(dtype).min)
    if kind == "documents":
        return documents(length, length // 5)
    return (padding if kind == "padding" else causal_padding)(batch, length)


def draw(seed: int) -> tuple[str, Call, bool]:
    """Return a call's description, the call, and whether it trains."""
    rng = random.Random(seed)
    dtype = rng.choice([torch.bfloat16] * 6 + [torch.float16] * 3 + [torch.float32])
    head_dim, heads = (
        rng.choice([16, 32, 40, 64, 64, 64, 72, 80, 96, 128, 128, 128, 192, 256, 512]),
        rng.choice([4, 8, 12, 32]),
    )
    length = rng.choice([round(2 ** rng.uniform(4, 13)), 2 ** rng.randint(5, 13)])
    queries = rng.choice([length] * 4 + [1, round(2 ** rng.uniform(2, 12))])
    scores = FEWEST_SCORES * (MOST_SCORES / FEWEST_SCORES) ** rng.random()
    batch = max(int(min(scores / (queries * length), MOST_ELEMENTS / (max(queries, length) * head_dim)) / heads), 1)
    kind = rng.choice(["", "", *(["causal"] * 3 + list(MASKS) if queries == length else ["padding"])])
    training = queries > 1 and rng.random() < 0.5
    dropout, kv_heads = rng.choice([0, 0, 0, 0.1]) * training, rng.choice([heads, heads, heads // 4])
    call = Call(batch, heads, length, head_dim, dropout=dropout, causal=kind == "causal", dtype=dtype)
    call = call._replace(queries=queries, kv_heads=kv_heads, heads_first=rng.random() < 0.5)
    if kind in MASKS:
        call = call._replace(mask=partial(_make_mask, kind, batch, heads, length, dtype))
    sizes = f"{batch} x {queries} on {length}, {heads}/{kv_heads} heads of {head_dim}"
    words = (
        sizes,
        str(dtype).removeprefix("torch."),
        kind,
        "dropout" * bool(dropout),
        "heads first" * call.heads_first,
    )
    return ", ".join(filter(None, words)), call, training


def measure(lib: ModuleType) -> list[dict[str, Any]]:
    return [
        {"name": name, "training": training, "us": microseconds(call.contenders(lib, training), duration=MILLISECONDS)}
        for name, call, training in map(draw, range(CALLS))
    ]

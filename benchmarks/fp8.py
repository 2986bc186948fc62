"""Attention on e4m3 tensors and caches, beside cuDNN in bfloat16, and FlashAttention 3 in e4m3 if it imports."""

from dataclasses import asdict
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .peers import BASELINE, Contender, available_peers
from .serving import DECODE, DECODE_OTHERS, LLAMA, PAGE_SIZES, UNEVEN, Batch
from .shapes import GRID, Shape
from .timing import Calls, throughputs

E4M3 = torch.float8_e4m3fn
SHAPES = [shape for shape in GRID if shape.length >= 4096]
# Of the worst row. Over all rows, the error is a third of that.
ROW_ERROR = 0.08
PREFILLS = {"8 prompts of 4096": [(4096, 4096)] * 8, **{name: UNEVEN[name] for name in list(UNEVEN)[2:4]}}


def measure(lib: ModuleType) -> dict[str, Any]:
    with available_peers()[BASELINE].setting():
        decodes = [_decode(lib, *shape) for shape in (*DECODE, *DECODE_OTHERS)]
    prefills = [_prefill(lib, name, Batch(lengths, LLAMA, "cuda")) for name, lengths in PREFILLS.items()]
    return {"grid": [_dense(lib, shape) for shape in SHAPES], "decode": decodes, "prefill": prefills}


def _dense(lib: ModuleType, shape: Shape) -> dict[str, Any]:
    """All contenders get the same values, which e4m3 holds exactly."""
    (q, k, v), peers = _in_e4m3(*shape.inputs()), available_peers()
    contenders = {"ours": Contender(lambda *_: lib.attention(q, k, v, causal=shape.causal), row_error=ROW_ERROR)}
    contenders[BASELINE] = peers[BASELINE]
    if "FA3" in peers:
        contenders["FA3"] = Contender(lambda *_: peers["FA3"].attend(q, k, v, shape.causal), row_error=2 * ROW_ERROR)
    return {**asdict(shape), "tflops": throughputs(contenders, shape, [x.bfloat16() for x in (q, k, v)])}


def _rounded(batch: Batch) -> Batch:
    batch.k, batch.v = (x.to(E4M3).bfloat16() for x in (batch.k, batch.v))
    return batch


def _row(name: str, batch: Batch, calls: Calls) -> dict[str, Any]:
    work = batch.work()
    return {"name": name, **work, "cache_bytes": work["cache_bytes"] // 2, "us": batch.times(calls)}


def _in_e4m3(*tensors: Tensor) -> list[Tensor]:
    return [x.to(E4M3) for x in tensors]


def _decode(lib: ModuleType, sequences: int, keys: int, heads: tuple[int, int, int]) -> dict[str, Any]:
    batch = _rounded(Batch([(1, keys)] * sequences, heads, "cuda"))
    (q, k, v), (*caches, table) = batch.dense(), batch.paged(PAGE_SIZES[0])
    cached = partial(lib.flash_attn_with_kvcache, q, cache_seqlens=batch.integers(batch.sizes[1]))
    calls: Calls = {
        "kvcache": partial(cached, *_in_e4m3(k, v)),
        f"pages of {PAGE_SIZES[0]}": partial(cached, *_in_e4m3(*caches), block_table=table),
        BASELINE: partial(available_peers()[BASELINE].attend, q, k, v, False),
    }
    return _row("{} x {}, {}/{} heads, D={}".format(sequences, keys, *heads), batch, calls)


def _prefill(lib: ModuleType, name: str, batch: Batch) -> dict[str, Any]:
    *caches, table = _rounded(batch).paged(PAGE_SIZES[0])
    lengths = (*batch.offsets, *batch.longest)
    attend = partial(lib.flash_attn_varlen_func, batch.q, causal=True, block_table=table)
    calls: Calls = {
        "e4m3": partial(attend, *_in_e4m3(*caches), *lengths),
        "bfloat16": partial(attend, *caches, *lengths),
    }
    return _row(name, batch, calls)

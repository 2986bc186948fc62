"""`indexer_logits`' call, its plan, and its PyTorch reference."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..exact.arguments import check_count
from ..exact.call import E4M3
from ..mla.launch import divisor, view
from ..mla.plan import runs_in_pytorch
from ..runtime.checks import STRATEGIES, check_device, check_tensor, require_choice
from ..runtime.device import Gpu, family_for
from ..runtime.operand import Array, Operand
from ..runtime.program import Program
from ..runtime.staging import contiguous, readable
from ..runtime.tiling import ceil_div, round_up
from .reference import CHUNK_ELEMENTS

MAX_HEADS, MAX_HEAD_DIM = 256, 128
# As in csrc/indexer/logits.cuh: heads in a unit, units in a block, and the keys of a block's step.
UNIT_HEADS, BLOCK_UNITS, STEP_KEYS = 64, {"sm90": 8, "sm80": 4}, 128
# A block's keys repay the load of its queries, unless that leaves an SM fewer blocks than this.
BLOCK_KEYS, BLOCKS_FOR_EACH_SM, MAX_KEY_BLOCKS = 8192, 8, 65535


class Call(NamedTuple):
    """Without a batch, the first six lack their first dimension."""

    q: Array
    keys: Array
    key_scales: Array
    weights: Array
    starts: Array
    ends: Array
    block_table: Array
    strategy: str

    @property
    def width(self) -> int:
        keys: int = self.keys.shape[-2]
        return keys if self.block_table is None else keys * self.block_table.shape[1]

    def check(self) -> None:
        q, keys, table = self.q, self.keys, self.block_table
        if len(q.shape) not in ((3, 4) if table is None else (4,)):
            raise ValueError(f"q has shape {tuple(q.shape)}; it must be (B, Sq, H, D), or without pages (Sq, H, D)")
        if not (1 <= q.shape[-2] <= MAX_HEADS and 1 <= q.shape[-1] <= MAX_HEAD_DIM):
            raise ValueError(f"q has shape {tuple(q.shape)}; H must be 1 to {MAX_HEADS}, and D 1 to {MAX_HEAD_DIM}")
        check_tensor("q", q, (E4M3,), q)
        if len(keys.shape) != len(q.shape) - 1 or (table is not None and keys.shape[1] == 0):
            wanted = "(pages, page_size, D)" if table is not None else "(B, Sk, D)" if len(q.shape) == 4 else "(Sk, D)"
            raise ValueError(f"keys has shape {tuple(keys.shape)}; it must be {wanted}")
        outer = q.shape[:-3] if table is None else keys.shape[:1]
        check_tensor("keys", keys, (E4M3,), q, (*outer, keys.shape[-2], q.shape[-1]))
        check_tensor("key_scales", self.key_scales, (torch.float32,), q, keys.shape[:-1])
        check_tensor("weights", self.weights, (torch.float32,), q, q.shape[:-1])
        for name, bounds in (("starts", self.starts), ("ends", self.ends)):
            if bounds is not None:
                check_tensor(name, bounds, (torch.int32,), q, q.shape[:-2])
        if table is not None:
            check_tensor("block_table", table, (torch.int32,), q, (q.shape[0], *(table.shape or (1,))[-1:]))
        require_choice("strategy", self.strategy, STRATEGIES)

    def results(self) -> list[Any]:
        return [((*self.q.shape[:-2], self.width), torch.float32)]


def plan_indexer(program: Program, *fields: Any) -> tuple[Operand]:
    call = Call(*fields)
    call.check()
    logits = batched = program.new(*call.results()[0])
    if len(call.q.shape) == 3:
        call, batched = Call._make((*(x and x.unsqueeze(0) for x in call[:6]), *call[6:])), logits.unsqueeze(0)
    if runs_in_pytorch(call.strategy, "q", call.q, program.gpu) or program.gpu is None:
        program.call(_in_pytorch, call, batched)
    elif logits.numel():
        _launch(program, call, batched, program.gpu)
    return (logits,)


def _launch(program: Program, call: Call, logits: Operand, gpu: Gpu) -> None:
    family, needed = family_for(call.strategy, gpu)
    check_device(f"the indexer's {family} kernel", call.q.device, gpu, needed)
    q, keys = readable(program, call.q), readable(program, call.keys)
    sequences, queries, heads, head_dim = q.shape
    check_count("keys", call.width)
    check_count("queries", sequences * queries)
    block_queries = min(BLOCK_UNITS[family] // ceil_div(heads, UNIT_HEADS), queries)
    parts = ceil_div(BLOCKS_FOR_EACH_SM * gpu.multiprocessors, sequences * ceil_div(queries, block_queries))
    parts = min(max(parts, ceil_div(call.width, BLOCK_KEYS)), MAX_KEY_BLOCKS)
    arguments = {
        **{name: view(x) for name, x in (("q", q), ("weights", call.weights))},
        **{name: view(x) for name, x in (("keys", keys), ("scales", call.key_scales.unsqueeze(2)))},
        **{name: contiguous(program, x) for name, x in zip(("starts", "ends", "table"), call[4:7])},
        "logits": logits,
        **dict(zip(("sequences", "queries", "heads", "head_dim"), (sequences, queries, heads, head_dim))),
        "width": call.width,
        "table_width": call.width // keys.shape[1],
        "pages": keys.shape[0],
        "page_size": divisor(keys.shape[1]),
        "block_queries": block_queries,
        "block_keys": round_up(ceil_div(call.width, parts), STEP_KEYS),
    }
    program.launch(f"indexer_{family}", arguments)


def _in_pytorch(call: Call, logits: Tensor) -> None:
    places, page_size = torch.arange(call.width, device=logits.device), call.keys.shape[1]
    step = max(CHUNK_ELEMENTS // max(call.width * call.q.shape[2], 1), 1)
    for sequence, own in enumerate(logits if logits.numel() else ()):
        if call.block_table is None:
            keys = call.keys[sequence].float() * call.key_scales[sequence, :, None]
        else:
            pages = call.block_table[sequence]
            good, keys = (
                (pages >= 0) & (pages < len(call.keys)),
                own.new_full((len(pages), page_size, call.q.shape[3]), math.nan),
            )
            keys[good] = call.keys[pages[good]].float() * call.key_scales[pages[good], :, None]
        for q, weights, rows in zip(call.q[sequence].split(step), call.weights[sequence].split(step), own.split(step)):
            with torch.autocast(q.device.type, enabled=False):
                rows.copy_(((q.float() @ keys.flatten(0, -2).T).relu_() * weights[..., None]).sum(1))
        own.masked_fill_(places >= call.ends[sequence, :, None], -math.inf)
        if call.starts is not None:
            own.masked_fill_(places < call.starts[sequence, :, None], -math.inf)

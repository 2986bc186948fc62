"""FlashMLA's dense decode, on the kernels of paged MLA."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..exact.ragged.pieces import in_a_run
from ..runtime.checks import HALVES, STRATEGIES, check_tensor, require_choice, resolve_scale
from ..runtime.operand import Array, Operand
from ..runtime.program import Program
from . import reference
from .call import LATENT, Call
from .launch import FLASH_MLA, Extras
from .plan import choose_plan, runs_in_pytorch
from .records import check_channels


class DecodeCall(NamedTuple):
    q: Array
    k_cache: Array
    block_table: Array
    cache_seqlens: Array
    softmax_scale: float | None
    causal: bool
    strategy: str

    def check(self) -> None:
        q, cache, channels = self.q, self.k_cache, check_channels("q", self.q, ("B", "Sq", "Hq"))
        check_tensor("q", q, HALVES, q)
        check_tensor("k_cache", cache, (q.dtype,), q, like="q")
        if len(cache.shape) != 4 or cache.shape[3] != channels or cache.shape[1] == 0:
            raise ValueError(f"k_cache has shape {tuple(cache.shape)}; it must be (pages, page_size, Hk, {channels})")
        if cache.shape[2] == 0 or q.shape[2] % cache.shape[2]:
            raise ValueError(f"k_cache has {cache.shape[2]} heads; that must divide q's {q.shape[2]} heads")
        check_tensor(
            "block_table", self.block_table, (torch.int32,), q, (q.shape[0], *(self.block_table.shape or (1,))[-1:])
        )
        check_tensor("cache_seqlens", self.cache_seqlens, (torch.int32,), q, q.shape[:1])
        require_choice("strategy", self.strategy, STRATEGIES)

    def results(self) -> list[Any]:
        return decode_results(self.q)


def decode_results(q: Array, value_dim: int = LATENT) -> list[Any]:
    sequences, queries, heads, _ = q.shape
    return [((sequences, queries, heads, value_dim), q.dtype), ((sequences, heads, queries), torch.float32)]


def split_latent(rows: Operand, latent: int) -> tuple[Operand, Operand]:
    return rows.narrow(-1, 0, latent), rows.narrow(-1, latent, rows.shape[-1] - latent)


def plan_decode(program: Program, *fields: Any) -> tuple[Operand, Operand]:
    """Each head of the cache is one call."""
    given, gpu = DecodeCall(*fields), program.gpu
    given.check()
    scale = resolve_scale("softmax_scale", given.softmax_scale, given.q.shape[3])
    in_pytorch = runs_in_pytorch(given.strategy, "q", given.q, gpu)
    out, lse = (program.new(*x) for x in given.results())
    if not lse.numel():
        return out, lse
    q, rows, group = in_a_run(program, given.q), in_a_run(program, out), given.q.shape[2] // given.k_cache.shape[2]
    for head in range(given.k_cache.shape[2]):
        own_q, own_out, own_lse = (x.narrow(1, head * group, group) for x in (q, rows, lse))
        inputs: Any = (*split_latent(own_q, LATENT), *split_latent(given.k_cache.narrow(2, head, 1).squeeze(2), LATENT))
        indices = (None, None, given.block_table, given.cache_seqlens)
        call = Call._make((*inputs, *indices, *(None,) * 5, scale, given.causal, given.strategy, 0))
        if gpu is None or in_pytorch:
            program.call(_attend_in_pytorch, call, own_out, own_lse)
        else:
            extras = Extras(FLASH_MLA)
            program.check_values(Call.check_indices, call)
            choose_plan(call, gpu, extras).write(program, call, own_out, own_lse, extras)
    return out, lse


def _attend_in_pytorch(call: Call, out: Tensor, lse: Tensor) -> None:
    by_tokens = lse.new_empty(out.shape[:2])
    reference.attend(call, out, by_tokens)
    lse.copy_(by_tokens.view(lse.mT.shape).mT * math.log(2)).masked_fill_(lse == -math.inf, math.inf)

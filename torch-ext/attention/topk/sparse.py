"""FlashMLA's sparse prefill and sparse decode."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..exact.checks import DTYPES
from ..mla.call import LATENT
from ..mla.dense_decode import decode_results
from ..mla.launch import FLASH_MLA, Extras
from ..mla.plan import runs_in_pytorch
from ..mla.records import as_records, check_cache, check_channels, read_rows, row_count
from ..runtime.checks import HALVES, STRATEGIES, check_tensor, require_choice, resolve_scale
from ..runtime.operand import Array, Operand
from ..runtime.program import Program
from . import reference
from .listing import Selection, attend_as_mla, list_keys
from .plan import check_indices


class PrefillCall(NamedTuple):
    q: Array
    kv: Array
    indices: Array
    attn_sink: Array
    topk_length: Array
    sm_scale: float
    strategy: str

    def check(self) -> None:
        q, channels = self.q, check_channels("q", self.q, ("Sq", "Hq"))
        check_tensor("q", q, HALVES, q)
        check_tensor("kv", self.kv, (q.dtype,), q, (*(self.kv.shape or (1,))[:1], 1, channels), like="q")
        check_indices("indices", self.indices, q, (q.shape[0], 1))
        _check_options(self, ("topk_length",))

    def results(self) -> list[Any]:
        return [((*self.q.shape[:2], LATENT), self.q.dtype), *[(self.q.shape[:2], torch.float32)] * 2]


class DecodeCall(NamedTuple):
    q: Array
    k_cache: Array
    indices: Array
    attn_sink: Array
    extra_k_cache: Array
    extra_indices_in_kvcache: Array
    topk_length: Array
    extra_topk_length: Array
    softmax_scale: float | None
    strategy: str

    def check(self) -> None:
        q, channels = self.q, check_channels("q", self.q, ("B", "Sq", "Hq"))
        check_tensor("q", q, (torch.bfloat16,), q)
        check_cache("k_cache", self.k_cache, channels, q)
        check_indices("indices", self.indices, q, q.shape[:2])
        if self.extra_k_cache is not None and self.extra_indices_in_kvcache is not None:
            check_cache("extra_k_cache", self.extra_k_cache, channels, q)
            check_indices("extra_indices_in_kvcache", self.extra_indices_in_kvcache, q, q.shape[:2])
        elif not self.extra_k_cache is self.extra_indices_in_kvcache is self.extra_topk_length is None:
            raise ValueError("extra_k_cache and extra_indices_in_kvcache go together, and extra_topk_length needs both")
        _check_options(self, ("topk_length", "extra_topk_length"))

    def results(self) -> list[Any]:
        return decode_results(self.q)

    def sources(self) -> list[tuple[Array, Selection]]:
        both = (
            (self.k_cache, self.indices, self.topk_length),
            (self.extra_k_cache, self.extra_indices_in_kvcache, self.extra_topk_length),
        )
        return [
            (cache, Selection(indices, row_count(cache), lengths))
            for cache, indices, lengths in both
            if cache is not None
        ]


def _check_options(call: PrefillCall | DecodeCall, lengths: tuple[str, ...]) -> None:
    if call.attn_sink is not None:
        check_tensor("attn_sink", call.attn_sink, DTYPES, call.q, call.q.shape[-2:-1])
    for name in lengths:
        if getattr(call, name) is not None:
            check_tensor(name, getattr(call, name), (torch.int32,), call.q, call.q.shape[:1])
    require_choice("strategy", call.strategy, STRATEGIES)


def plan_sparse_prefill(program: Program, *fields: Any) -> tuple[Operand, Operand, Operand]:
    call = PrefillCall(*fields)
    call.check()
    scale, selection = (
        resolve_scale("sm_scale", call.sm_scale, 1),
        Selection(call.indices, call.kv.shape[0], call.topk_length),
    )
    out, maxima, lse = (program.new(*x) for x in call.results())
    if runs_in_pytorch(call.strategy, "q", call.q, program.gpu):
        program.call(_prefill_in_pytorch, call, selection, scale, out, maxima, lse)
    elif lse.numel():
        listing, extras = list_keys(program, selection), Extras(FLASH_MLA, maxima)
        attend_as_mla(program, call.q, call.kv, listing, (out, lse), call.attn_sink, (scale, call.strategy), extras)
    return out, maxima, lse


def plan_sparse_decode(program: Program, *fields: Any) -> tuple[Operand, Operand]:
    call = DecodeCall(*fields)
    call.check()
    scale, channels = resolve_scale("softmax_scale", call.softmax_scale, call.q.shape[3]), call.q.shape[3]
    out, lse = (program.new(*x) for x in call.results())
    if runs_in_pytorch(call.strategy, "q", call.q, program.gpu):
        program.call(_decode_in_pytorch, call, scale, out, lse)
    elif lse.numel():
        caches, selections = zip(*call.sources())
        extras = Extras(FLASH_MLA, None, None, *(as_records(program, x) for x in caches))
        sizes = out.as_strided((sum(x.keys for x in selections), 1, channels), (0, 0, 1))
        listing = list_keys(program, *selections)
        attend_as_mla(program, call.q, sizes, listing, (out, lse), call.attn_sink, (scale, call.strategy), extras)
    return out, lse


def _prefill_in_pytorch(
    call: PrefillCall, selection: Selection, scale: float, out: Tensor, maxima: Tensor, lse: Tensor
) -> None:
    sources = [(selection, lambda _, numbers: call.kv[numbers])]
    found = reference.attend(call.q[:, None], sources, 1, call.attn_sink, scale, out[:, None])
    _store_lse(lse, found[0][:, 0])
    maxima.copy_(found[1][:, 0])


def _decode_in_pytorch(call: DecodeCall, scale: float, out: Tensor, lse: Tensor) -> None:
    def gather(cache: Tensor, sequences: Tensor, numbers: Tensor) -> Tensor:
        return read_rows(cache, numbers, call.q.shape[3])[:, :, None]

    sources = [(selection, partial(gather, cache)) for cache, selection in call.sources()]
    _store_lse(lse, reference.attend(call.q, sources, 1, call.attn_sink, scale, out)[0].mT)


def _store_lse(target: Tensor, lse: Tensor) -> None:
    target.copy_(lse).masked_fill_(lse == -math.inf, math.inf)

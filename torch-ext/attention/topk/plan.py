"""`topk_attention`'s call, and its forward pass."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..exact import checks
from ..exact import plan as exact
from ..exact.call import Call as ExactCall
from ..exact.ragged.pieces import in_a_run
from ..mla.call import LATENTS, ROPES
from ..mla.dense_decode import decode_results
from ..mla.launch import NATURAL, Extras
from ..mla.plan import runs_in_pytorch
from ..mla.records import INTEGERS
from ..runtime.checks import HALVES, check_device, check_tensor
from ..runtime.operand import Array, Operand
from ..runtime.program import Program
from ..runtime.staging import copied, is_addressable
from ..runtime.tiling import MAX_COUNT
from . import reference
from .listing import Selection, attend_as_mla, list_keys


class Call(NamedTuple):
    q: Array
    k: Array
    v: Array
    indices: Array
    sinks: Array
    scale: float | None
    strategy: str

    def dense(self) -> ExactCall:
        return ExactCall(self.q, self.k, self.v, sinks=self.sinks, scale=self.scale, strategy=self.strategy)

    def selection(self) -> Selection:
        return Selection(self.indices, self.k.shape[1])

    def check(self) -> None:
        for name, x in zip("QKV", self):
            check_tensor(name, x, checks.DTYPES, self.q)
        checks.check(self.dense())
        check_indices("indices", self.indices, self.q, self.q.shape[:2])

    def results(self) -> list[Any]:
        return decode_results(self.q, self.v.shape[3])


def check_indices(name: str, indices: Array, q: Array, outer: tuple[int, ...]) -> None:
    check_tensor(name, indices, INTEGERS, q)
    if tuple(indices.shape[:-1]) != tuple(outer):
        raise ValueError(f"{name} has shape {tuple(indices.shape)}; it must be ({outer[0]}, {outer[1]}, topk)")


def plan_topk(program: Program, *fields: Any) -> tuple[Operand, Operand]:
    call = Call(*fields)
    call.check()
    scale, in_pytorch = call.dense().resolved_scale(), runs_in_pytorch(call.strategy, "Q", call.q, program.gpu)
    out, lse = (program.new(*x) for x in call.results())
    if in_pytorch or 0 in (*lse.shape, *call.k.shape, *call.indices.shape):
        program.call(_attend_in_pytorch, call, out, lse)
        return out, lse
    check_device("topk_attention", call.q.device, program.gpu)
    if is_latent(program, call):
        (pages,), steps = _as_pages(program, call.k)
        listing = list_keys(program, call.selection(), steps=steps)
        options = (scale, call.strategy)
        attend_as_mla(program, call.q, pages.squeeze(2), listing, (out, lse), call.sinks, options, Extras(NATURAL))
        return out, lse
    pages_of_both, steps = _as_pages(program, call.k, call.v)
    table, counts, _ = list_keys(program, call.selection(), steps=steps)
    decode = call.dense().with_inputs(in_a_run(program, call.q).unsqueeze(1), *pages_of_both)
    decode = decode._replace(block_table=table, cache_seqlens=counts, cached=True)
    by_queries = lse
    if lse.shape[2] > 1:
        by_queries = program.new(decode.lse_shape, lse.dtype)
        sequences, heads, queries = lse.shape
        program.call_last(
            Tensor.copy_, lse, by_queries.as_strided((sequences, heads, queries), (queries * heads, 1, heads))
        )
    exact.choose_plan(decode, program.gpu).write(program, decode, in_a_run(program, out).unsqueeze(1), by_queries)
    return out, lse


def is_latent(program: Program, call: Call) -> bool:
    """Say whether V is the first channels of K's one head, in sizes that the MLA kernels take."""
    k, v = call.k, call.v
    has_sizes = k.shape[2] == 1 and v.shape[3] in LATENTS and k.shape[3] - v.shape[3] in ROPES and k.dtype in HALVES
    return has_sizes and k.byte_strides() == v.byte_strides() and program.start_together(k, v)


def _as_pages(program: Program, *tensors: Operand) -> tuple[list[Operand], tuple[int, int]]:
    """View each key as a page. Gaps between them become unused pages, so that a slice of a cache is not copied."""
    sequences, keys = tensors[0].shape[:2]
    steps = [_steps(x) for x in tensors]
    count = (sequences - 1) * steps[0][0] + (keys - 1) * steps[0][1] + 1
    if len(set(steps)) > 1 or count > MAX_COUNT or not all(map(is_addressable, tensors)):
        tensors = tuple(copied(program, x) for x in tensors)
        steps, count = [_steps(tensors[0])], sequences * keys
    pages = [x.as_strided((count, 1, *x.shape[2:]), (math.gcd(*_strides(x)), 0, *x.strides[2:])) for x in tensors]
    return pages, steps[0]


def _strides(x: Operand) -> list[int]:
    return [stride // x.dtype.itemsize for stride in x.byte_strides()[:2]]


def _steps(x: Operand) -> tuple[int, int]:
    sequence, key = _strides(x)
    unit = math.gcd(sequence, key) or 1
    return sequence // unit, key // unit


def _attend_in_pytorch(call: Call, out: Tensor, lse: Tensor) -> None:
    def gather(*at: Tensor) -> Tensor:
        return torch.cat([call.v[at], call.k[at]], -1)

    scale = call.dense().resolved_scale()
    own, _ = reference.attend(call.q, [(call.selection(), gather)], call.k.shape[2], call.sinks, scale, out)
    lse.copy_((own if call.sinks is None else own.logaddexp(call.sinks.float())).mT)

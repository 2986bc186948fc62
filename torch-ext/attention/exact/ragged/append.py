"""Writing new keys and values into a cache, with rotary embeddings for the keys and the queries."""

from __future__ import annotations

import math

from ...runtime.instances import APPENDED_HEADS, ARCHS, Append
from ...runtime.operand import Operand
from ...runtime.program import Arguments, Program
from ...runtime.staging import contiguous, copied, require_distinct_elements
from ...runtime.tiling import ceil_div
from ..arguments import check_count, descale, float_kind, strided
from ..call import E4M3, Call
from . import reference
from .batch import new_rows, whole_batch, with_dense_indices
from .spans import read_spans, rotates_each_query


def append(program: Program, call: Call, in_pytorch: bool) -> Call:
    """Add the steps, and return the call that then attends, with its rotated queries."""
    caches = (call.k, call.v)
    for name, cache in zip(call.names[1:], caches):
        require_distinct_elements(name, cache)
    program.check_values(read_spans, call)
    program.writes(*caches)
    k, v = (copied(program, x) if program.overlaps(x, caches) else x for x in (call.new_k, call.new_v))
    rotated = None if call.rotary_cos is None else program.new(call.q.shape, call.out_dtype)
    if in_pytorch:
        program.call(reference.append, call, k, v, rotated)
    else:
        call = with_dense_indices(program, call)
        moves = {
            "q": _move(call.q, rotated, call.cu_seqlens_q, None),
            "k": _move(k, call.k, call.cu_seqlens_k_new, call.k_descale),
            "v": _move(v, call.v, call.cu_seqlens_k_new, call.v_descale),
        }
        _launch(program, call, moves)
    return call if rotated is None else call.with_inputs(rotated, *caches)


def _launch(program: Program, call: Call, moves: dict[str, Arguments]) -> None:
    assert program.gpu is not None
    blocks, cos = sum(move["blocks"] for move in moves.values()), contiguous(program, call.rotary_cos)
    check_count("new rows", blocks)
    check_count("keys", call.capacity)
    rotary = {
        "cos": cos,
        "sin": contiguous(program, call.rotary_sin),
        "starts": call.rotary_seqlens,
        "positions": 0 if cos is None else cos.shape[0],
        "pairs": 0 if cos is None else cos.shape[1],
        "kind": 0 if cos is None else float_kind(cos),
        "interleaved": call.rotary_interleaved,
        "advancing": rotates_each_query(call),
    }
    if blocks and call.sequences:
        arguments = {"batch": whole_batch(call), **moves, "rotary": rotary}
        program.launch(Append(ARCHS[program.gpu.capability.major]).name, arguments)


def _move(source: Operand, target: Operand | None, offsets: Operand | None, divisor: Operand | None) -> Arguments:
    """Values that are in e4m3 already are not divided."""
    *outer, heads, columns = source.shape
    return {
        "source": strided(source),
        "target": strided(target),
        "source_kind": float_kind(source),
        "target_kind": float_kind(target or source),
        "descale": None if source.dtype == E4M3 else descale(divisor),
        "rows": new_rows(offsets, outer[-1]),
        "heads": heads,
        "columns": columns,
        "blocks": 0 if target is None else math.prod(outer) * ceil_div(heads, APPENDED_HEADS),
    }

"""A quantized call as a program."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..exact.call import UNKNOWN
from ..exact.call import Call as ExactCall
from ..exact.plan import choose_plan
from ..runtime.checks import check_offsets, resolve_scale
from ..runtime.execute import execute
from ..runtime.operand import Operand
from ..runtime.program import Program
from ..runtime.staging import contiguous
from .call import Call
from .choice import choose_recipe
from .pipeline import Recipe, as_exact_takes_it
from .tensors import check_size, rows_of


def plan_sageattn(program: Program, *fields: Any) -> tuple[Operand, Operand | None, Operand | None]:
    """Plan a `Call`, which returns the output, the lse, and which heads were quantized."""
    given = Call._make(fields)
    call = given.by_rows()
    q, k, v = call[:3]
    _, queries, heads, head_dim = q.shape
    if call.is_causal and not call.has_mask and call.cu_seqlens_q is None and k.shape[1] > queries:
        # No query sees the later keys, so they must not reach the means and scales.
        k, v = k.narrow(1, 0, queries), v.narrow(1, 0, queries)
        call = call._replace(k=k, v=v)
    check_size("q", q.shape)
    check_size("k", k.shape)
    recipe, scale = choose_recipe(call, program.gpu), resolve_scale("sm_scale", call.sm_scale, head_dim)

    result = program.new((*given.q.shape[:-1], v.shape[3]), q.dtype)
    lse = program.new((call.sequences, heads, queries), torch.float32) if call.return_lse else None
    quantized = program.zero(program.new((call.sequences, heads), torch.bool)) if call.return_quantized else None
    out = result.unsqueeze(0) if call.cu_seqlens_q else rows_of("", result, call.heads_first)
    exact = call.as_exact(out=out, scale=scale)
    exact = exact._replace(**_sequences(program, call)) if call.cu_seqlens_q else exact
    if recipe is None or 0 in (q.numel(), k.numel(), call.sequences):
        exact = as_exact_takes_it(exact)
        choose_plan(exact, program.gpu).write(program, exact, exact.out, lse)
    elif exact.varlen and program.gpu is None:
        program.zero(out)
        program.call(_run_one_by_one, recipe, exact, quantized)
    else:
        recipe.write(program, exact, lse, quantized)
    return result, lse, quantized


def _sequences(program: Program, call: Call) -> dict[str, Any]:
    """Return the exact call's offsets, which are int32, and its hints."""
    fields: dict[str, Any] = {name: max(getattr(call, name), UNKNOWN) for name in ("max_seqlen_q", "max_seqlen_k")}
    for name, offsets, rows in zip(call._fields[4:6], call[4:6], call[:2]):
        # Each sequence may add a tile.
        check_size(name, (offsets.shape[0], 1, call.q.shape[2], 0))
        program.check_values(check_offsets, name, offsets, rows.shape[1])
        if offsets.dtype == torch.int32:
            fields[name] = contiguous(program, offsets)
        else:
            fields[name] = program.new(offsets.shape, torch.int32)
            program.call(_narrow_offsets, fields[name], offsets, rows.shape[1])
    return fields


def _narrow_offsets(narrow: Tensor, offsets: Tensor, total: int) -> None:
    """An offset that is out of bounds stays so."""
    narrow.copy_(offsets.clamp(-1, total + 1))


def _run_one_by_one(recipe: Recipe, call: ExactCall, quantized: Tensor | None) -> None:
    starts, key_starts = call.cu_seqlens_q.tolist(), call.cu_seqlens_k.tolist()
    for index in range(call.sequences):
        rows, keys = slice(*starts[index : index + 2]), slice(*key_starts[index : index + 2])
        if rows.start < rows.stop and keys.start < keys.stop:
            tensors = (call.q[:, rows], call.k[:, keys], call.v[:, keys], call.out[:, rows])
            own = None if quantized is None else quantized[index]
            execute(_plan_sequence, (*tensors, own), (recipe, call.scale, call.causal))


def _plan_sequence(program: Program, *arguments: Any) -> tuple[()]:
    q, k, v, out, quantized, recipe, scale, causal = arguments
    recipe.write(program, ExactCall(q, k, v, out=out, scale=scale, causal=causal, top_left=True), None, quantized)
    return ()

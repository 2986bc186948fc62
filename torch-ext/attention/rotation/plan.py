"""The program of a rotary call."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..exact.arguments import check_count, divisor, float_kind, strided
from ..exact.ragged.reference import rotated
from ..runtime.checks import check_device, check_offsets
from ..runtime.instances import ARCHS, ROTATED_HEADS, Rotate
from ..runtime.operand import ALIGNMENT, Operand
from ..runtime.program import Program
from ..runtime.staging import contiguous, require_distinct_elements
from ..runtime.tiling import ceil_div
from .call import Call


def plan_rotary(program: Program, *fields: Any) -> tuple[Operand]:
    call = Call(*fields)
    call.check()
    check_device("apply_rotary_emb", program.device, program.gpu)
    program.check_values(_check_indices, call)
    x, columns = call.x, 2 * call.cos.shape[1]
    if call.inplace:
        require_distinct_elements("x", x)
        program.writes(x)
    out = x if call.inplace else program.new(x.shape, x.dtype)
    if program.gpu is None:
        program.call(_rotate_in_pytorch, call, out)
        return (out,)
    if not call.inplace and columns < x.shape[-1]:
        program.call(Tensor.copy_, *(each.narrow(-1, columns, x.shape[-1] - columns) for each in (out, x)))
    if columns and x.numel():
        _launch(program, call, *(each if call.cu_seqlens is None else each.unsqueeze(0) for each in (x, out)))
    return (out,)


def _launch(program: Program, call: Call, source: Operand, target: Operand) -> None:
    assert program.gpu is not None
    (batch, rows, heads, _), (positions, pairs) = source.shape, call.cos.shape
    width = ALIGNMENT // source.dtype.itemsize
    by_vectors = pairs % width == 0 and source.is_tma_compatible() and target.is_tma_compatible()
    runs, groups = ceil_div(heads, ROTATED_HEADS), pairs // width if by_vectors else pairs
    threads = batch * rows * runs * groups
    check_count("groups of pairs", threads)
    work = {
        "source": strided(source),
        "target": strided(target),
        "kind": float_kind(source),
        "heads": heads,
        "interleaved": call.interleaved,
        "by_vectors": by_vectors,
        "head_runs": divisor(runs),
        "pair_groups": divisor(groups),
        "threads": threads,
    }
    tables = {
        "cos": contiguous(program, call.cos),
        "sin": contiguous(program, call.sin),
        "positions": positions,
        "pairs": pairs,
        "kind": float_kind(call.cos),
        "conjugate": call.conjugate,
    }
    tokens = {
        "offsets": contiguous(program, call.cu_seqlens),
        "first_positions": _in_32_bits(program, call.seqlen_offsets),
        "first_position": call.first_position,
        "sequences": call.sequences,
        "rows": divisor(rows),
    }
    program.launch(Rotate(ARCHS[program.gpu.capability.major]).name, {"work": work, "tables": tables, "tokens": tokens})


def _in_32_bits(program: Program, positions: Operand | None) -> Operand | None:
    """A position that does not fit must not wrap around to a good one."""
    if positions is None or positions.dtype == torch.int32:
        return contiguous(program, positions)
    narrowed, limits = program.new(positions.shape, torch.int32), torch.iinfo(torch.int32)
    program.call(lambda target, source: target.copy_(source.clamp(limits.min, limits.max)), narrowed, positions)
    return narrowed


def _sequences(call: Call) -> Iterator[tuple[Any, slice]]:
    """Yield each sequence's index into x, and its positions."""
    firsts = [call.first_position] * call.sequences if call.seqlen_offsets is None else call.seqlen_offsets.tolist()
    offsets = None if call.cu_seqlens is None else call.cu_seqlens.tolist()
    for index, first in enumerate(firsts):
        rows = call.x.shape[1] if offsets is None else offsets[index + 1] - offsets[index]
        yield index if offsets is None else slice(*offsets[index : index + 2]), slice(first, first + rows)


def _check_indices(call: Call) -> None:
    if call.cu_seqlens is not None:
        check_offsets("cu_seqlens", call.cu_seqlens, call.x.shape[0])
    for index, (_, positions) in enumerate(_sequences(call)):
        call.check_positions(f"seqlen_offsets[{index}]", positions.start, positions.stop - positions.start)


def _rotate_in_pytorch(call: Call, out: Tensor) -> None:
    out.copy_(call.x)
    for rows, positions in _sequences(call):
        sin = -call.sin[positions] if call.conjugate else call.sin[positions]
        out[rows] = rotated(call.x[rows], call.cos[positions], sin, call.interleaved)

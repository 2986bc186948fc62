"""Choosing how a call of exact attention runs, and writing that down as a program."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple, Protocol

import torch

from ..runtime.checks import check_device, check_tensor
from ..runtime.device import Gpu, family_for
from ..runtime.instances import ARCHS
from ..runtime.operand import Array, Operand
from ..runtime.program import Program
from ..runtime.staging import buffered, require_distinct_elements
from ..runtime.tiling import MAX_COUNT
from . import reference
from .call import TENSORS, UNKNOWN, Call
from .checks import check
from .dense.choice import choose_instance, may_be_short
from .dense.estimates import nanoseconds
from .dense.plan import choose_dense
from .fp8 import widened, without_fp8
from .ragged import reference as ragged_reference
from .ragged.append import append
from .ragged.choice import DECODE_TILE_ROWS, MIN_DECODE_KEYS, beats_dense, packed_nanoseconds
from .ragged.pieces import PiecesPlan
from .ragged.plan import RaggedPlan, choose_ragged
from .ragged.shape import shape_of
from .ragged.spans import read_spans


class Plan(Protocol):
    def write(self, program: Program, call: Call, out: Operand, lse: Operand | None) -> None:
        """Add the steps that fill every element of `out` and `lse`. `out` overlaps no input."""

    def describe(self, call: Call, out: Operand) -> dict[str, str]:
        """Say what those steps do, in labelled lines."""


class NoScores:
    """The plan of a call that has no query or no key."""

    def write(self, program: Program, call: Call, out: Operand, lse: Operand | None) -> None:
        program.call(reference.attend_to_nothing, call.sinks, out, lse)

    def describe(self, call: Call, out: Operand) -> dict[str, str]:
        return {"kernel": "none: there are no scores, so the output is zero"}


class ReferencePlan(NamedTuple):
    dense: bool

    def write(self, program: Program, call: Call, out: Operand, lse: Operand | None) -> None:
        program.call(reference.attend if self.dense else ragged_reference.attend, call, out, lse)

    def describe(self, call: Call, out: Operand) -> dict[str, str]:
        tiles = f"{reference.BLOCK_QUERIES} queries, in steps of {reference.BLOCK_KEYS} keys"
        return {"kernel": "reference: PyTorch ops", "tiles": tiles, "splits": "1", "copies": "one block at a time"}


class WidenedPlan(NamedTuple):
    """The plan of a call in e4m3 that has a mask."""

    gpu: Gpu | None

    def write(self, program: Program, call: Call, out: Operand, lse: Operand | None) -> None:
        call = widened(program, call)
        choose_plan(call, self.gpu).write(program, call, out, lse)

    def describe(self, call: Call, out: Operand) -> dict[str, str]:
        call = without_fp8(call, [x.like(call.out_dtype) for x in call[:3]])
        return choose_plan(call, self.gpu).describe(call, out) | {"copies": "Q, K and V, in 16 bits, for the mask"}


def plan_attention(program: Program, *fields: Any) -> tuple[Operand, Operand | None]:
    """Plan a `Call`, which returns the output and the lse."""
    call = Call._make(fields).by_rows()
    program.leave_free(call.sm_margin)
    plan = choose_plan(call, program.gpu)
    result = call.out or new_like(program, call.q, call.out_shape, call.heads_first, call.out_dtype)
    out = result if call.out is None else caller_s_out(program, call)
    lse = program.new(call.lse_shape, torch.float32) if call.return_lse else None
    if call.new_k is not None:
        given, call = call, append(program, call, in_pytorch=isinstance(plan, ReferencePlan))
        plan = plan if call.q.dtype == given.q.dtype else choose_plan(call, program.gpu)
    elif call.is_indexed:
        program.check_values(read_spans, call)
    plan.write(program, call, out, lse)
    return result.transpose(1, 2) if call.heads_first else result, lse


def plan_append(program: Program, *fields: Any) -> tuple[Operand | None]:
    """Plan only a `Call`'s append, which returns the rotated queries. Nothing is written unless all of it is good."""
    call = Call._make(fields)
    plan = choose_plan(call, program.gpu)
    rotated = append(program, call, in_pytorch=isinstance(plan, ReferencePlan)).q
    return (None if call.rotary_cos is None else rotated,)


def plan_matrices(program: Program, q: Operand, k: Operand, v: Operand, scale: float) -> tuple[Operand]:
    call, out = matrix_call(q, k, v, scale), program.new(q.shape, q.dtype)
    choose_plan(call, program.gpu).write(program, call, out.unsqueeze(1).unsqueeze(0), None)
    return (out,)


def matrix_call(q: Array, k: Array, v: Array, scale: float) -> Call:
    """View `softmax_attention`'s tensors as one head of one sequence."""
    for name, x in zip("QKV", (q, k, v)):
        check_tensor(name, x, (torch.float32,), q)
        if len(x.shape) != 2 or x.shape[1] != q.shape[1]:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; Q must be (M, d), and K and V (N, d)")
    q, k, v = (x.unsqueeze(1).unsqueeze(0) for x in (q, k, v))
    return Call(q, k, v, scale=scale)


def choose_plan(call: Call, gpu: Gpu | None) -> Plan:
    """Raise on bad input. The call is viewed `by_rows`."""
    check(call)
    call.resolved_scale()
    if call.max_seqlen_q < UNKNOWN or call.max_seqlen_k < UNKNOWN:
        name = "max_seqlen_q" if call.max_seqlen_q < UNKNOWN else "max_seqlen_k"
        raise ValueError(f"{name} is {getattr(call, name)}; it must be 0 or more")
    q, k = call.q, call.k
    family = kernel_family(call.strategy, q.device, gpu)
    if call.is_fp8 and call.has_mask:
        return WidenedPlan(gpu)
    needs_ragged = call.is_indexed or call.alibi_slopes is not None or call.attention_chunk != 0 or call.is_fp8
    dense = not needs_ragged and k.shape[0] == q.shape[0]
    if family is None or gpu is None:
        return ReferencePlan(dense)
    if 0 in q.shape or 0 in k.shape or call.sequences == 0 or call.capacity == 0:
        return NoScores()
    if call.has_pieces:
        return PiecesPlan(family, gpu)
    if not dense or call.num_splits:
        return choose_ragged(shape_of(call), family, gpu)

    if (length := max(q.shape[1], k.shape[1])) > MAX_COUNT:
        name = call.names.q if length == q.shape[1] else call.names.k
        raise ValueError(f"{name} has length {length}; the kernel takes at most {MAX_COUNT}")
    only_dense_takes = (call.has_mask and q.dtype == torch.float32) or (
        call.top_left and (call.causal or call.windowed)
    )
    if not only_dense_takes and (call.strategy != "sm90" or call.cached):
        ragged = choose_ragged(shape_of(call), family, gpu)
        if beats_dense(ragged.shape, ragged.division) and not _is_faster_dense(call, ragged, family, gpu):
            return ragged
    return choose_dense(call, family, gpu)


def _is_faster_dense(call: Call, ragged: RaggedPlan, family: str, gpu: Gpu) -> bool:
    """Packed tiles are made for long keys. A decode's plan must stay cheap, so it is not even compared."""
    shape, packed = ragged.shape, ragged.division.split
    is_decode = shape.queries * shape.group <= DECODE_TILE_ROWS and shape.most_keys >= MIN_DECODE_KEYS
    if packed is None or is_decode or not may_be_short(call, gpu):
        return False
    dense = nanoseconds(call, choose_instance(call, family, gpu)[0], gpu)
    return dense < packed_nanoseconds(shape, packed, call.has_mask_values, gpu)


@cache
def kernel_family(strategy: str, device: torch.device, gpu: Gpu | None) -> str | None:
    """None stands for the reference."""
    if strategy == "reference" or (strategy == "auto" and gpu is None and device.type == "cpu"):
        return None
    fallback = 'strategy="reference" runs it in PyTorch'
    if gpu is None:
        raise ValueError(f"strategy {strategy!r} needs CUDA tensors, but Q is on {device}; {fallback}")
    family, needed = family_for(strategy, gpu)
    check_device(f'strategy "{strategy}"', device, gpu, needed)
    if gpu.capability.major not in ARCHS:
        majors = ", ".join(f"{major}.x" for major in ARCHS)
        raise RuntimeError(f"the kernels need compute capability {majors}, not {gpu.capability}; {fallback}")
    return family


def new_like(program: Program, rows: Operand, shape: tuple[int, ...], heads_first: bool, dtype: torch.dtype) -> Operand:
    """Allocate (B, S, H, D). In memory it is (B, H, S, D) if `rows` views a caller's tensor that is contiguous so."""
    if heads_first and rows.transpose(1, 2).is_contiguous():
        return program.new((shape[0], shape[2], shape[1], shape[3]), dtype).transpose(1, 2)
    return program.new(shape, dtype)


def caller_s_out(program: Program, call: Call) -> Operand:
    """Return the caller's `out`, or a buffer for it if it overlaps an input."""
    out: Operand = call.out
    require_distinct_elements("out", out)
    program.writes(out)
    return buffered(program, out) if program.overlaps(out, (x for x in call[:TENSORS] if x is not out)) else out

"""Planning and launching the MLA kernels. The host knows sizes only; the GPU reads the offsets and divides the work."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from ..exact.call import E4M3
from ..runtime.checks import check_device
from ..runtime.device import DTYPE_CODES, Gpu, family_for
from ..runtime.operand import Operand
from ..runtime.program import Arguments, Program
from ..runtime.staging import contiguous, outputs, readable
from ..runtime.tiling import MAX_COUNT, ceil_div
from . import reference
from .call import INPUTS, LATENT, ROPE, Call

TILE_ROWS = {"sm90": 64, "sm80": 32, "tokens": 16}
# If all the requests together cannot have more keys, one launch takes the tiles as they are.
MAX_UNSCHEDULED_KEYS = 512
# The few-token kernel has a thread for each request. Past so many keys in a request, splits repay their second launch.
MAX_TOKEN_REQUESTS, MAX_WHOLE_KEYS = 512, 192
# It reads a request's keys again for each token, which pays only up to so many for each SM.
MAX_REREAD_KEYS = 256
# A lone prompt's tiles need no schedule if the SMs get between so many each.
PROMPT_WAVES = (1.5, 4)
# A split has at least this many keys, and a block seldom gets more than three.
MIN_PART_KEYS, PARTS_FOR_EACH_BLOCK = 128, 3
# With so many tiles for each SM, lists of top-k keys are too alike for a schedule to split any.
MIN_LISTED_WAVES = 3
# `Format` and `Logarithm` of csrc/mla/params.cuh.
SIXTEEN_BITS, E4M3_ROWS, RECORDS_576, RECORDS_512 = range(4)
BASE_2, NATURAL, FLASH_MLA = range(3)
# The sizes of `Counts`, `Work` and `Split` in csrc/mla/params.cuh.
COUNTS_BYTES, WORK_BYTES, SPLIT_BYTES = 16, 32, 16


class Extras(NamedTuple):
    """What FlashMLA's and the top-k functions add to a `Call`. Their lse is (sequences, heads, tokens)."""

    logarithm: int = BASE_2
    max_scores: Operand | None = None
    counter: Operand | None = None  # zeroed by the launch that listed the keys
    # With these, the call's cache only gives the sizes.
    records: Arguments | None = None
    extra_records: Arguments | None = None


NO_EXTRAS = Extras()


class Plan(NamedTuple):
    kernel: str
    slots: int  # each holds a tile or nothing
    max_parts: int  # 0 if unscheduled
    part_rows: int

    def write(self, program: Program, call: Call, out: Operand, lse: Operand, extras: Extras = NO_EXTRAS) -> None:
        assert program.gpu is not None
        (tokens, heads, latent_columns), (pages, page_size, rope_columns) = call.q_nope.shape, call.kpe_cache.shape
        q_nope, latent = readable(program, call.q_nope), readable(program, call.ckv_cache)
        q_pe, rope = (
            (readable(program, call.q_pe), readable(program, call.kpe_cache)) if rope_columns else (q_nope, latent)
        )
        lse_tokens = lse.shape[2] if len(lse.shape) == 3 else 1
        rows = self.max_parts * self.part_rows
        scratch_bytes = {
            "counts": COUNTS_BYTES,
            "work_items": (self.slots + self.max_parts) * WORK_BYTES,
            "splits": self.max_parts // 2 * SPLIT_BYTES,
            "part_out": rows * LATENT * 4,
            "part_lse": rows * 4,
        }
        arguments = {
            "q_latent": _by_token(q_nope),
            "q_rope": _by_token(q_pe),
            "out": _by_token(out),
            "latent": _by_page(latent),
            "rope": _by_page(rope),
            "latent_columns": latent_columns,
            "rope_columns": rope_columns,
            "format": _format(call, extras),
            "latent_descale": call.ckv_descale,
            "rope_descale": call.kpe_descale,
            "records": extras.records,
            "extra_records": extras.extra_records,
            "sinks": contiguous(program, call.sinks, torch.float32),
            "statistics": {
                "lse": lse,
                "max_scores": extras.max_scores,
                "heads": lse.strides[0] // lse_tokens if lse.shape[0] > 1 else heads,
                "tokens": divisor(lse_tokens),
                "logarithm": extras.logarithm,
            },
            **{name: contiguous(program, x) for name, x in zip(call._fields[4:8], call[4:8])},
            "requests": call.requests,
            "tokens": tokens,
            "index_count": call.kv_indices.numel(),
            "request_tokens": call.request_tokens,
            "table_width": call.kv_indices.shape[-1],
            "listed": extras.counter is not None,
            "pages": pages,
            "heads": divisor(heads),
            "page_size": divisor(page_size),
            "causal": call.causal,
            "dtype": DTYPE_CODES[q_nope.dtype],
            "tile_rows": TILE_ROWS[self.kernel],
            "slots": self.slots,
            "blocks": program.gpu.multiprocessors,
            "taken": program.scratch((1,), torch.int32) if rows else extras.counter,
            **{name: program.scratch((x,), torch.uint8) if rows else None for name, x in scratch_bytes.items()},
            "max_parts": self.max_parts,
            "part_rows": self.part_rows,
            "scale": call.resolved_scale(),
        }
        program.launch(f"mla_{self.kernel}", arguments)


def plan_mla(program: Program, *fields: Any) -> tuple[Operand, Operand]:
    """Plan a `Call`, which returns the output and the lse."""
    call, inputs = Call(*fields), fields[:INPUTS]
    program.leave_free(call.sm_margin)
    gpu = program.gpu
    call.check()
    call.resolved_scale()
    q, in_pytorch = call.q_nope, runs_in_pytorch(call.strategy, "q_nope", call.q_nope, gpu)
    if call.out is None:
        results = out, lse = program.new(q.shape, q.dtype), program.new(q.shape[:2], torch.float32)
    else:
        results, (out, lse) = (call.out, call.lse), outputs(program, {"out": call.out, "lse": call.lse}, inputs)
    if gpu is None or in_pytorch:
        program.call(reference.attend, call, out, lse)
    else:
        plan = choose_plan(call, gpu)
        program.check_values(Call.check_indices, call)
        if lse.numel():
            plan.write(program, call, out, lse)
    return results


def runs_in_pytorch(strategy: str, name: str, tensor: Operand, gpu: Gpu | None) -> bool:
    in_pytorch = strategy == "reference" or (strategy == "auto" and gpu is None and tensor.device.type == "cpu")
    if gpu is None and not in_pytorch:
        raise ValueError(f'strategy {strategy!r} needs CUDA tensors, but {name} is on {tensor.device}; try "reference"')
    return in_pytorch


def _format(call: Call, extras: Extras) -> int:
    if extras.records:
        return RECORDS_576 if call.q_pe.shape[2] else RECORDS_512
    return E4M3_ROWS if call.ckv_cache.dtype == E4M3 else SIXTEEN_BITS


def divisor(value: int) -> Arguments:
    """Make a `Divisor` of csrc/mla/params.cuh."""
    shift = (value - 1).bit_length()
    return {"value": value, "multiplier": 2 ** (31 + shift) // value + 1, "shift": shift}


def _by_token(operand: Operand) -> Arguments:
    token, head, _ = operand.byte_strides()
    return {"data": operand, "sequence_stride": 0, "row_stride": token, "head_stride": head}


def _by_page(operand: Operand) -> Arguments:
    page, key, _ = operand.byte_strides()
    return {"data": operand, "sequence_stride": page, "row_stride": key, "head_stride": 0}


def choose_plan(call: Call, gpu: Gpu, extras: Extras = NO_EXTRAS) -> Plan:
    strategy, needed = family_for(call.strategy, gpu)
    check_device(f"MLA's {strategy} kernel", call.q_nope.device, gpu, needed)
    tokens, heads, _ = call.q_nope.shape
    pages, page_size, _ = call.ckv_cache.shape
    keys, tile_rows = math.prod(call.kv_indices.shape) * page_size, TILE_ROWS[strategy]
    for what, count, limit in (
        ("q_nope has {} rows (T * H)", tokens * heads, MAX_COUNT),
        ("kv_indices has room for {} keys", max(keys, page_size), MAX_COUNT),
        ("kv_indptr has {} requests", call.requests, MAX_COUNT),
        ("ckv_cache has {} pages", pages, 2**31),
    ):
        if count > limit:
            raise ValueError(f"{what.format(count)}; the kernels take at most {limit}")

    is_plain = _format(call, extras) == SIXTEEN_BITS and (call.q_nope.shape[2], call.q_pe.shape[2]) == (LATENT, ROPE)
    may_split = extras.max_scores is None
    if strategy == "sm90" and is_plain and may_split and (few := _plan_few_tokens(call, keys, gpu)):
        return few
    if call.qo_indptr is None:
        request_rows = call.request_tokens * heads
        slots = call.requests * ceil_div(request_rows, tile_rows)
    else:
        # Each request may end in a short tile, as may the unowned tokens before the first and after the last.
        slots, request_rows = tokens * heads // tile_rows + call.requests + 2, tokens * heads
    max_parts = min(PARTS_FOR_EACH_BLOCK * gpu.multiprocessors, slots * ceil_div(keys, MIN_PART_KEYS))
    lone_prompt = call.requests == 1 and call.causal and keys < tokens + tokens // 8 + page_size
    balanced = lone_prompt and PROMPT_WAVES[0] <= slots / gpu.multiprocessors <= PROMPT_WAVES[1]
    balanced |= extras.counter is not None and slots >= MIN_LISTED_WAVES * gpu.multiprocessors
    scheduled = keys > MAX_UNSCHEDULED_KEYS and may_split and not balanced
    return Plan(strategy, slots, max_parts * scheduled, min(tile_rows, request_rows))


def _plan_few_tokens(call: Call, keys: int, gpu: Gpu) -> Plan | None:
    """Each SM gets at most one work item."""
    (tokens, heads, _), blocks, mean_keys = call.q_nope.shape, gpu.multiprocessors, keys / max(call.requests, 1)
    tiles = tokens * ceil_div(heads, TILE_ROWS["tokens"])
    reads_little = tokens <= call.requests or tokens * mean_keys <= MAX_REREAD_KEYS * blocks
    wants_splits = keys > MAX_UNSCHEDULED_KEYS or mean_keys > MAX_WHOLE_KEYS
    splits = wants_splits and reads_little and tiles == tokens <= blocks // 2
    if call.requests > MAX_TOKEN_REQUESTS or tiles > blocks or (keys > MAX_UNSCHEDULED_KEYS and not splits):
        return None
    return Plan("tokens", tiles, blocks * splits, heads)

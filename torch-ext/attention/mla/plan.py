"""Planning and launching the MLA kernels. The host knows sizes only; the GPU reads the offsets and divides the work."""

from __future__ import annotations

import math
from collections.abc import Sequence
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
# It reads a request's keys again for each token, and its parts are uneven. Each may cost an SM so many keys.
MAX_EXTRA_KEYS = 256
# A lone prompt's tiles need no schedule if the SMs get between so many each.
PROMPT_WAVES = (1.5, 4)
# A split has at least this many keys, and a block seldom gets more than three.
MIN_PART_KEYS, PARTS_FOR_EACH_BLOCK = 128, 3
# A step has so many keys. Starting and storing a work take as long as so many steps, and combining all parts too.
STEP_KEYS, WORK_STEPS, COMBINING_STEPS = 64, 3, 2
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
    tile_rows: int
    blocks: int  # that run at once; a pair counts as one
    slots: int  # each holds a tile or nothing
    part_rows: int
    max_parts: int = 0
    # If parts are not left to a schedule, so many slots have as many each.
    split_slots: int = 0

    def write(self, program: Program, call: Call, out: Operand, lse: Operand, extras: Extras = NO_EXTRAS) -> None:
        (tokens, heads, latent_columns), (pages, page_size, rope_columns) = call.q_nope.shape, call.kpe_cache.shape
        q_nope, latent = readable(program, call.q_nope), readable(program, call.ckv_cache)
        q_pe, rope = (
            (readable(program, call.q_pe), readable(program, call.kpe_cache)) if rope_columns else (q_nope, latent)
        )
        lse_tokens = lse.shape[2] if len(lse.shape) == 3 else 1
        rows, scheduled = self.max_parts * self.part_rows, self.max_parts > 0 and not self.split_slots
        scratch_bytes = {
            "counts": scheduled * COUNTS_BYTES,
            "work_items": scheduled * (self.slots + self.max_parts) * WORK_BYTES,
            "splits": scheduled * max(self.max_parts // 2, 1) * SPLIT_BYTES,
            "part_out": rows * LATENT * 4,
            "part_totals": rows * 8,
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
            "tile_rows": self.tile_rows,
            "slots": self.slots,
            "blocks": self.blocks,
            "taken": program.scratch((1,), torch.int32) if scheduled else extras.counter,
            "split_slots": self.split_slots,
            "slot_parts": self.max_parts // max(self.split_slots, 1),
            **{name: program.scratch((x,), torch.uint8) if x else None for name, x in scratch_bytes.items()},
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
    """Make a `Divisor` of csrc/common/divisor.cuh."""
    shift = (value - 1).bit_length()
    return {"value": value, "multiplier": 2 ** (31 + shift) // value + 1, "shift": shift}


def view(operand: Operand, byte_strides: Sequence[int] | None = None) -> Arguments:
    """Make a `View` of csrc/common/tensors.cuh."""
    strides = zip(("sequence_stride", "row_stride", "head_stride"), byte_strides or operand.byte_strides())
    return {"data": operand, **dict(strides)}


def _by_token(operand: Operand) -> Arguments:
    token, head, _ = operand.byte_strides()
    return view(operand, (0, token, head))


def _by_page(operand: Operand) -> Arguments:
    page, key, _ = operand.byte_strides()
    return view(operand, (page, key, 0))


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
    if strategy == "sm90" and is_plain and (few := _plan_few_tokens(call, keys, gpu)):
        return few
    paired = strategy == "sm90" and _pays_to_pair(call, _format(call, extras), gpu)
    tile_rows, blocks = tile_rows << paired, gpu.multiprocessors >> paired
    if call.qo_indptr is None:
        request_rows = call.request_tokens * heads
        slots = call.requests * ceil_div(request_rows, tile_rows)
    else:
        # Each request may end in a short tile, as may the unowned tokens before the first and after the last.
        slots, request_rows = tokens * heads // tile_rows + call.requests + 2, tokens * heads
    plan = Plan(strategy, tile_rows, blocks, slots, min(tile_rows, request_rows))
    if extras.counter is not None:
        return _split_last_wave(plan, ceil_div(call.kv_indices.shape[-1], STEP_KEYS))
    lone_prompt = call.requests == 1 and call.causal and keys < tokens + tokens // 8 + page_size
    if keys <= MAX_UNSCHEDULED_KEYS or (lone_prompt and PROMPT_WAVES[0] <= slots / blocks <= PROMPT_WAVES[1]):
        return plan
    return plan._replace(max_parts=min(PARTS_FOR_EACH_BLOCK * blocks, slots * ceil_div(keys, MIN_PART_KEYS)))


def _pays_to_pair(call: Call, cache_format: int, gpu: Gpu) -> bool:
    """Widening FP8 rows takes a block longer than attending to them, so two blocks share it if both have rows."""
    (_, heads, latent), rows = call.q_nope.shape, TILE_ROWS["sm90"]
    fits = cache_format != SIXTEEN_BITS and latent == LATENT and heads % 2 == 0 and gpu.multiprocessors > 1
    return fits and heads * (call.request_tokens if call.qo_indptr is None else 1) > rows


def _split_last_wave(plan: Plan, steps: int) -> Plan:
    """Lists of top-k keys are too alike to need a schedule. Only tiles that would leave SMs idle are split."""
    tiles = plan.slots % plan.blocks

    def time(parts: int) -> int:
        waves = ceil_div(tiles * parts, plan.blocks)
        return waves * (ceil_div(steps, parts) + WORK_STEPS) + (parts > 1) * COMBINING_STEPS

    most = min(PARTS_FOR_EACH_BLOCK * plan.blocks // max(tiles, 1), steps * STEP_KEYS // MIN_PART_KEYS)
    parts = min(range(1, most + 1), key=time, default=1)
    return plan._replace(max_parts=tiles * parts, split_slots=tiles) if parts > 1 else plan


def _plan_few_tokens(call: Call, keys: int, gpu: Gpu) -> Plan | None:
    """Each SM gets at most one work item."""
    (tokens, heads, _), blocks, mean_keys = call.q_nope.shape, gpu.multiprocessors, keys / max(call.requests, 1)
    tiles = tokens * ceil_div(heads, TILE_ROWS["tokens"])
    reads_little = tokens <= call.requests or tokens * mean_keys <= MAX_EXTRA_KEYS * blocks
    wants_splits = keys > MAX_UNSCHEDULED_KEYS or mean_keys > MAX_WHOLE_KEYS
    # It sets a block aside for each token's short last part, so the others' parts grow.
    stays_even = keys * tokens <= MAX_EXTRA_KEYS * blocks * (blocks - tokens)
    splits = stays_even and wants_splits and reads_little and tiles == tokens <= blocks // 2
    if call.requests > MAX_TOKEN_REQUESTS or tiles > blocks or (keys > MAX_UNSCHEDULED_KEYS and not splits):
        return None
    return Plan("tokens", TILE_ROWS["tokens"], blocks, tiles, heads, blocks * splits)

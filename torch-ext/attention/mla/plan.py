"""Choosing the MLA kernels' plan. The host knows sizes only; the GPU reads the offsets and divides the work."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..runtime.checks import check_device
from ..runtime.device import Gpu, family_for
from ..runtime.operand import Operand
from ..runtime.program import Program
from ..runtime.staging import outputs
from ..runtime.tiling import MAX_COUNT, ceil_div
from . import reference
from .call import INPUTS, LATENT, ROPE, Call
from .launch import NO_EXTRAS, SIXTEEN_BITS, Extras, Plan, cache_format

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

    stored = cache_format(call, extras)
    is_plain = stored == SIXTEEN_BITS and (call.q_nope.shape[2], call.q_pe.shape[2]) == (LATENT, ROPE)
    if strategy == "sm90" and is_plain and (few := _plan_few_tokens(call, keys, gpu)):
        return few
    paired = strategy == "sm90" and _pays_to_pair(call, stored, gpu)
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


def _pays_to_pair(call: Call, stored: int, gpu: Gpu) -> bool:
    """Widening FP8 rows takes a block longer than attending to them, so two blocks share it if both have rows."""
    (_, heads, latent), rows = call.q_nope.shape, TILE_ROWS["sm90"]
    fits = stored != SIXTEEN_BITS and latent == LATENT and heads % 2 == 0 and gpu.multiprocessors > 1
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

"""Planning and launching the MLA kernels. The host knows sizes only; the GPU reads the offsets and divides the work."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..runtime.checks import check_device
from ..runtime.device import DTYPE_CODES, Gpu, family_for
from ..runtime.operand import Operand
from ..runtime.program import Arguments, Program
from ..runtime.staging import contiguous, outputs, readable
from ..runtime.tiling import MAX_COUNT, ceil_div
from . import reference
from .call import LATENT, Call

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
# The sizes of `Counts`, `Work` and `Split` in csrc/mla/params.cuh.
COUNTS_BYTES, WORK_BYTES, SPLIT_BYTES = 16, 32, 16


class Plan(NamedTuple):
    kernel: str
    slots: int  # each holds a tile or nothing
    max_parts: int  # 0 if unscheduled
    part_rows: int

    def write(self, program: Program, call: Call, out: Operand, lse: Operand) -> None:
        assert program.gpu is not None
        q_nope, q_pe, latent, rope = (readable(program, x) for x in call[:4])
        (tokens, heads, _), (pages, page_size, _) = q_nope.shape, latent.shape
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
            "lse": lse,
            **{name: contiguous(program, x) for name, x in zip(call._fields[4:8], call[4:8])},
            "requests": call.requests,
            "tokens": tokens,
            "index_count": call.kv_indices.shape[0],
            "pages": pages,
            "heads": divisor(heads),
            "page_size": divisor(page_size),
            "causal": call.causal,
            "dtype": DTYPE_CODES[q_nope.dtype],
            "tile_rows": TILE_ROWS[self.kernel],
            "slots": self.slots,
            "blocks": program.gpu.multiprocessors,
            **{name: program.scratch((x,), torch.uint8) if rows else None for name, x in scratch_bytes.items()},
            "max_parts": self.max_parts,
            "part_rows": self.part_rows,
            "scale": call.resolved_scale(),
        }
        program.launch(f"mla_{self.kernel}", arguments)


def plan_mla(program: Program, *fields: Any) -> tuple[Operand, Operand]:
    """Plan a `Call`, which returns the output and the lse."""
    call = Call(*fields)
    program.leave_free(call.sm_margin)
    gpu = program.gpu
    call.check()
    call.resolved_scale()
    q, strategy = call.q_nope, call.strategy
    in_pytorch = strategy == "reference" or (strategy == "auto" and gpu is None and q.device.type == "cpu")
    if gpu is None and not in_pytorch:
        raise ValueError(f'strategy {strategy!r} needs CUDA tensors, but q_nope is on {q.device}; try "reference"')
    if call.out is None:
        results = out, lse = program.new(q.shape, q.dtype), program.new(q.shape[:2], torch.float32)
    else:
        results, (out, lse) = (call.out, call.lse), outputs(program, {"out": call.out, "lse": call.lse}, call[:8])
    if gpu is None or in_pytorch:
        program.call(reference.attend, call, out, lse)
    else:
        plan = choose_plan(call, gpu)
        program.check_values(Call.check_indices, call)
        if lse.numel():
            plan.write(program, call, out, lse)
    return results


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


def choose_plan(call: Call, gpu: Gpu) -> Plan:
    strategy, needed = family_for(call.strategy, gpu)
    check_device(f"MLA's {strategy} kernel", call.q_nope.device, gpu, needed)
    tokens, heads, _ = call.q_nope.shape
    pages, page_size, _ = call.ckv_cache.shape
    keys, tile_rows = call.kv_indices.shape[0] * page_size, TILE_ROWS[strategy]
    for what, count, limit in (
        ("q_nope has {} rows (T * H)", tokens * heads, MAX_COUNT),
        ("kv_indices has room for {} keys", max(keys, page_size), MAX_COUNT),
        ("kv_indptr has {} requests", call.requests, MAX_COUNT),
        ("ckv_cache has {} pages", pages, 2**31),
    ):
        if count > limit:
            raise ValueError(f"{what.format(count)}; the kernels take at most {limit}")

    if strategy == "sm90" and (few := _plan_few_tokens(call, keys, gpu)):
        return few
    if call.qo_indptr is None:
        slots, request_rows = tokens * ceil_div(heads, tile_rows), heads
    else:
        # Each request may end in a short tile, as may the unowned tokens before the first and after the last.
        slots, request_rows = tokens * heads // tile_rows + call.requests + 2, tokens * heads
    max_parts = min(PARTS_FOR_EACH_BLOCK * gpu.multiprocessors, slots * ceil_div(keys, MIN_PART_KEYS))
    lone_prompt = call.requests == 1 and call.causal and keys < tokens + tokens // 8 + page_size
    balanced = lone_prompt and PROMPT_WAVES[0] <= slots / gpu.multiprocessors <= PROMPT_WAVES[1]
    scheduled = keys > MAX_UNSCHEDULED_KEYS and not balanced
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

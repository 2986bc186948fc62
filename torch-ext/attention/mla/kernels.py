"""Planning and launching the MLA kernels. The host knows sizes only; the GPU reads the offsets and divides the work."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .._checks import check_device
from .._gpu import DTYPE_CODES, Gpu, address, family_for, find_kernel, launch
from .._operand import in_reach
from .._staging import readable
from .._tiling import MAX_COUNT, ceil_div, round_up
from .problem import LATENT, Call, Problem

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
# Of `Counts`, `Work` and `Split` in csrc/mla/params.cuh.
COUNTS_BYTES, WORK_BYTES, SPLIT_BYTES = 16, 32, 16
ELEMENT_BYTES = 2

Strides = tuple[int, ...]


@dataclass(frozen=True)
class Launch:
    problem: Problem
    gpu: Gpu
    kernel: str
    slots: int  # each holds a tile or nothing
    max_parts: int  # 0 if unscheduled
    part_rows: int

    def run(self, call: Call, scale: float, out: Tensor, lse: Tensor) -> None:
        inputs = call[:4]
        indices: tuple[Tensor | None, ...] = call[4:8]
        strides = self._strides
        if strides is None:
            inputs = (readable(inputs[0]), readable(inputs[1]), readable(inputs[2]), readable(inputs[3]))
            indices = tuple(x if x is None else x.contiguous() for x in indices)
            strides = _strides(x.stride() for x in inputs)
        *starts, size = self.scratch_offsets
        scratch = out.new_empty(size, dtype=torch.uint8) if size else None
        base = address(scratch)
        integers = (
            *(inputs[0].data_ptr(), *strides[0], inputs[1].data_ptr(), *strides[1], out.data_ptr()),
            *(*_by_token(out.stride()), inputs[2].data_ptr(), *strides[2], inputs[3].data_ptr(), *strides[3]),
            *(lse.data_ptr(), *map(address, indices), *self._sizes),
            *[base + start for start in starts],
            *(self.max_parts, self.part_rows),
        )
        launch(self._kernel, out.get_device(), integers, (scale,))

    @cached_property
    def _kernel(self) -> int:
        return find_kernel(f"mla_{self.kernel}", self.gpu.capability)

    @cached_property
    def _strides(self) -> list[Strides] | None:
        """None if an input has to be copied."""
        inputs, indices = self.problem[:4], self.problem[4:8]
        if all(map(in_reach, inputs)) and all(x is None or x.strides == (1,) for x in indices):
            return _strides(x.strides for x in inputs)
        return None

    @cached_property
    def scratch_offsets(self) -> tuple[int, ...]:
        """Where the counts, works, splits, parts' outputs and parts' lses start, and where they end."""
        rows, offsets = self.max_parts * self.part_rows, [0]
        works, splits = self.slots + self.max_parts, self.max_parts // 2
        for size in (COUNTS_BYTES, works * WORK_BYTES, splits * SPLIT_BYTES, rows * LATENT * 4, rows * 4):
            offsets.append(round_up(offsets[-1] + size, 256) if self.max_parts else 0)
        return tuple(offsets)

    @cached_property
    def _sizes(self) -> tuple[int, ...]:
        problem = self.problem
        (tokens, heads, _), (pages, page_size, _) = problem.q_nope.shape, problem.ckv_cache.shape
        return (
            *(problem.requests, tokens, problem.kv_indices.shape[0], pages, *divisor(heads), *divisor(page_size)),
            *(problem.causal, DTYPE_CODES[problem.q_nope.dtype], TILE_ROWS[self.kernel], self.slots),
            self.gpu.multiprocessors,
        )


def divisor(value: int) -> tuple[int, int, int]:
    """`Divisor` in csrc/mla/params.cuh."""
    shift = (value - 1).bit_length()
    return value, 2 ** (31 + shift) // value + 1, shift


def _strides(inputs: Iterable[Strides]) -> list[Strides]:
    """Those of a `View` for each of q_nope, q_pe, ckv_cache and kpe_cache."""
    q_nope, q_pe, *caches = inputs
    return [_by_token(q_nope), _by_token(q_pe), *((ELEMENT_BYTES * x[0], ELEMENT_BYTES * x[1], 0) for x in caches)]


def _by_token(strides: Strides) -> Strides:
    return 0, ELEMENT_BYTES * strides[0], ELEMENT_BYTES * strides[1]


def plan_launch(problem: Problem, gpu: Gpu) -> Launch:
    strategy, needed = family_for(problem.strategy, gpu)
    check_device(f"MLA's {strategy} kernel", problem.q_nope.device, gpu, needed)
    tokens, heads, _ = problem.q_nope.shape
    pages, page_size, _ = problem.ckv_cache.shape
    keys, tile_rows = problem.kv_indices.shape[0] * page_size, TILE_ROWS[strategy]
    for what, count, limit in (
        ("q_nope has {} rows (T * H)", tokens * heads, MAX_COUNT),
        ("kv_indices has room for {} keys", max(keys, page_size), MAX_COUNT),
        ("kv_indptr has {} requests", problem.requests, MAX_COUNT),
        ("ckv_cache has {} pages", pages, 2**31),
    ):
        if count > limit:
            raise ValueError(f"{what.format(count)}; the kernels take at most {limit}")

    if strategy == "sm90" and (few := _plan_few_tokens(problem, keys, gpu)):
        return few
    if problem.qo_indptr is None:
        slots, request_rows = tokens * ceil_div(heads, tile_rows), heads
    else:
        # Each request may end in a short tile, as may the unowned tokens before the first and after the last.
        slots, request_rows = tokens * heads // tile_rows + problem.requests + 2, tokens * heads
    max_parts = min(PARTS_FOR_EACH_BLOCK * gpu.multiprocessors, slots * ceil_div(keys, MIN_PART_KEYS))
    lone_prompt = problem.requests == 1 and problem.causal and keys < tokens + tokens // 8 + page_size
    balanced = lone_prompt and PROMPT_WAVES[0] <= slots / gpu.multiprocessors <= PROMPT_WAVES[1]
    scheduled = keys > MAX_UNSCHEDULED_KEYS and not balanced
    return Launch(problem, gpu, strategy, slots, max_parts * scheduled, min(tile_rows, request_rows))


def _plan_few_tokens(problem: Problem, keys: int, gpu: Gpu) -> Launch | None:
    """Each SM gets at most one work."""
    (tokens, heads, _), blocks, mean_keys = problem.q_nope.shape, gpu.multiprocessors, keys / max(problem.requests, 1)
    tiles = tokens * ceil_div(heads, TILE_ROWS["tokens"])
    reads_little = tokens <= problem.requests or tokens * mean_keys <= MAX_REREAD_KEYS * blocks
    wants_splits = keys > MAX_UNSCHEDULED_KEYS or mean_keys > MAX_WHOLE_KEYS
    splits = wants_splits and reads_little and tiles == tokens <= blocks // 2
    if problem.requests > MAX_TOKEN_REQUESTS or tiles > blocks or (keys > MAX_UNSCHEDULED_KEYS and not splits):
        return None
    return Launch(problem, gpu, "tokens", tiles, blocks * splits, heads)

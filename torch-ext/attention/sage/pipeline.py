"""The whole quantized call: two passes over K and V, then attention, which quantizes Q on the way."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._gpu import Gpu, gpu_of
from .._launches import Launch, Layout, Recording, layout_of, stand_in
from .._staging import readable
from .._tiling import round_up
from .formats import FP8, QUANTIZED_ROWS, V_PADDING, Arithmetic, Groups, Operands, Packing, Statistics, key_groups
from .kernels import Kernels
from .steps import Steps, steps_for

# Q's scales cost nothing to keep, so "per thread" gives each row its own.
EACH_ROW, EACH_WARP = Groups(8, 8), Groups(16)


class Recipe(NamedTuple):
    arithmetic: Arithmetic
    head_dim: int  # once padded
    per_thread: bool
    smooth_k: bool
    smooth_v: bool
    small_mean: float  # see `Steps.summarize`
    causal: bool

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        out: Tensor,
        lse: Tensor | None,
        packing: Packing | None = None,
    ) -> None:
        """`out` is a view of a new tensor. No input is empty."""
        q, k, v = readable(q), readable(k), readable(v)
        result = out if out.shape[3] == v.shape[3] else out.new_zeros((*out.shape[:3], v.shape[3]))
        gpu = gpu_of(q.device)
        if gpu is None:
            self.take_steps(steps_for(q), scale, q, k, v, result, lse, *(packing or ()))
        else:
            others = (k, v, result, lse, *(packing or ()))
            record(self, scale, gpu, *map(layout_of, (q, *others))).replay(q, others)
        if result is not out:
            out.copy_(result[..., : out.shape[3]])

    def take_steps(
        self,
        steps: Steps,
        scale: float,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor | None,
        *packed: Tensor,
    ) -> None:
        arithmetic, head_dim, packing = self.arithmetic, self.head_dim, Packing(*packed) if packed else None
        batch, keys, heads, _ = k.shape
        offsets = None if packing is None else packing.keys
        sequences = batch if offsets is None else offsets.shape[0] - 1

        def per_channel(wanted: bool) -> Tensor | None:
            return k.new_empty((sequences, heads, head_dim), dtype=torch.float32) if wanted else None

        def by_head(rows: int, columns: int, dtype: torch.dtype) -> Tensor:
            strides = (heads * rows * columns, columns, rows * columns, 1)
            return k.new_empty_strided((batch, rows, heads, columns), strides, dtype=dtype)

        # float16 holds float16, and float32 any sum of it. All else is scaled into range.
        scales_v = arithmetic[:2] != ("fp16", "fp32") or v.dtype != torch.float16 or self.smooth_v
        k_mean, v_mean, v_scale = per_channel(self.smooth_k), per_channel(self.smooth_v), per_channel(scales_v)
        jobs = [Statistics(v, v_mean, v_scale)] * scales_v + [Statistics(k, k_mean, None)] * self.smooth_k
        if jobs:
            steps.summarize(jobs, arithmetic.value_limit, self.small_mean, offsets)

        groups = key_groups(arithmetic.key_block, self.per_thread)
        slotted = keys if offsets is None else keys + sequences * QUANTIZED_ROWS
        k_scale = k.new_empty((batch, heads, groups.scales(slotted, groups.span)), dtype=torch.float32)
        k_int8 = by_head(keys, head_dim, torch.int8)
        counter = k.new_empty(1, dtype=torch.int32) if arithmetic.wgmma else None
        steps.to_int8(k, k_int8, k_scale, groups, k_mean, 1.0, offsets, counter)

        values = v
        if arithmetic.fp8:
            values = by_head(head_dim, round_up(keys, V_PADDING), FP8)
            steps.transpose(v, values, v_mean, v_scale)
        elif scales_v or v.shape[3] != head_dim:
            values = by_head(keys, head_dim, torch.float16)
            steps.to_float16(v, values, v_mean, v_scale, offsets)

        operands = Operands(
            *(arithmetic, q, k_int8, values, out, lse),
            q_scale=None,
            k_scale=k_scale,
            q_groups=EACH_ROW if self.per_thread else EACH_WARP,
            v_scale=v_scale,
            v_mean=v_mean,
            k_mean=k_mean,
            causal=self.causal,
            scale=scale,
            natural_lse=True,
            packing=packing,
            counter=counter,
        )
        steps.attend(operands)


@lru_cache(maxsize=1024)
def record(recipe: Recipe, scale: float, gpu: Gpu, *layouts: Layout | None) -> Recording:
    """Taking the steps costs the host more than a short call's kernels run, so it is done once for each layout."""
    operands: list[Any] = [stand_in(layout) for layout in layouts]
    launches: list[Launch] = []
    recipe.take_steps(Kernels(gpu, launches.append), scale, *operands)
    return Recording(launches, operands, gpu)

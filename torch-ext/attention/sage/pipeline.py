"""The whole quantized call: two passes over K and V, then attention, which quantizes Q on the way.

With a guard, a screen comes between the passes, and the exact kernel last.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._gpu import Gpu, gpu_of
from .._launches import Launch, Layout, Recording, layout_of, stand_in
from .._staging import readable
from .._tiling import round_up
from ..ragged.problem import Call as ExactCall
from .exact_heads import recompute, recompute_on_cpu
from .formats import (
    FP8,
    QUANTIZED_ROWS,
    V_PADDING,
    Arithmetic,
    Groups,
    Guard,
    Operands,
    Packing,
    Statistics,
    key_groups,
    slots,
)
from .kernels import Kernels
from .steps import Steps, steps_for

# Q's scales cost nothing to keep, so "per thread" gives each row its own.
EACH_ROW, EACH_WARP = Groups(8, 8), Groups(16)


class Results(NamedTuple):
    """Views of new tensors."""

    out: Tensor
    lse: Tensor | None = None
    quantized: Tensor | None = None  # contiguous bool (B, Hq)


class Recipe(NamedTuple):
    arithmetic: Arithmetic
    head_dim: int  # once padded
    per_thread: bool
    smooth_k: bool
    smooth_v: bool
    small_mean: float  # see `Steps.summarize`
    causal: bool
    exact_family: str | None  # of the kernels for what the guard refuses; None for no guard

    def run(self, q: Tensor, k: Tensor, v: Tensor, scale: float, results: Results, *offsets: Tensor) -> None:
        """No input is empty. On a GPU, a batch of one may be packed by the int32 `offsets` of queries and keys."""
        q, k, v = readable(q), readable(k), readable(v)
        (out, lse, quantized), gpu = results, gpu_of(q.device)
        padded = out if out.shape[3] == v.shape[3] else out.new_zeros((*out.shape[:3], v.shape[3]))
        verdicts = self._new_verdicts(q, k, offsets[0].shape[0] - 1 if offsets else q.shape[0])
        others: tuple[Any, ...] = (k, v, padded, lse, verdicts, *offsets)
        if gpu is None:
            self.take_steps(steps_for(q), scale, q, *others)
        else:
            record(self, scale, gpu, *map(layout_of, (q, *others))).replay(q, others)

        if verdicts is not None and self.exact_family is not None:
            rows = (q[0], k[0], v[0]) if offsets else (q, k, v)
            call = ExactCall(*rows, *offsets, causal=self.causal, top_left=True)  # type: ignore[misc,arg-type]
            if gpu is None:
                recompute_on_cpu(call, scale, padded, lse, verdicts)
            else:
                recompute(call, scale, padded[0] if offsets else padded, lse, verdicts, self.exact_family, gpu)
            if quantized is not None:
                quantized.view(len(verdicts) - 1, -1).copy_(((verdicts[1:] == 0) & (verdicts[0] >= 0))[:, None])
        if padded is not out:
            out.copy_(padded[..., : out.shape[3]])

    def take_steps(
        self,
        steps: Steps,
        scale: float,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor | None,
        verdicts: Tensor | None,
        *offsets: Tensor,
    ) -> None:
        arithmetic, head_dim = self.arithmetic, self.head_dim
        batch, keys, heads, _ = k.shape
        key_offsets = offsets[1] if offsets else None
        sequences = batch if key_offsets is None else len(key_offsets) - 1
        tiles = slots(k, key_offsets, QUANTIZED_ROWS)
        stored = keys if key_offsets is None else tiles * QUANTIZED_ROWS

        def floats(*shape: int) -> Tensor:
            return k.new_empty(shape, dtype=torch.float32)

        def per_channel(wanted: bool) -> Tensor | None:
            return floats(sequences, heads, head_dim) if wanted else None

        def by_head(rows: int, columns: int, dtype: torch.dtype) -> Tensor:
            strides = (heads * rows * columns, columns, rows * columns, 1)
            return k.new_empty_strided((batch, rows, heads, columns), strides, dtype=dtype)

        # float16 holds float16, and float32 any sum of it. All else is scaled into range.
        scales_v = arithmetic[:2] != ("fp16", "fp32") or v.dtype != torch.float16 or self.smooth_v
        reads_v, energy = scales_v or verdicts is not None, floats(sequences, heads, 2)
        of_v = Statistics(
            v,
            per_channel(self.smooth_v),
            per_channel(reads_v),
            energy if self.smooth_v or verdicts is not None else None,
        )
        # Any vector may be taken from all keys. One of K's own precision is taken without rounding.
        of_k = Statistics(k, per_channel(self.smooth_k), None, rounds_mean=True)
        if jobs := [of_v] * reads_v + [of_k] * self.smooth_k:
            steps.summarize(jobs, arithmetic.value_limit, self.small_mean, key_offsets)

        values = v
        if arithmetic.fp8:
            values = by_head(head_dim, round_up(stored, V_PADDING), FP8)
        elif scales_v or v.shape[3] != head_dim:
            values = by_head(keys, head_dim, torch.float16)
        groups, guard = key_groups(arithmetic.key_block, self.per_thread), None
        if verdicts is not None:
            guard = Guard(verdicts, floats(len(verdicts) - 1, 4), floats(tiles, heads, 2), energy)
        operands = Operands(
            *(arithmetic, q, by_head(stored, head_dim, torch.int8), values, out, lse),
            q_scale=None,
            k_scale=floats(batch, heads, groups.scales(stored, groups.span)),
            q_groups=EACH_ROW if self.per_thread else EACH_WARP,
            v_scale=of_v.scale if scales_v else None,
            v_mean=of_v.mean,
            k_mean=of_k.mean,
            causal=self.causal,
            scale=scale,
            natural_lse=True,
            packing=Packing(offsets[0], offsets[1], keys) if offsets else None,
            counter=k.new_empty(1, dtype=torch.int32) if arithmetic.wgmma else None,
            guard=guard,
        )
        steps.quantize_keys(k, operands)
        if guard is not None:
            steps.screen(operands)
        if values is not v:
            steps.quantize_values(v, operands)
        steps.attend(operands)

    def _new_verdicts(self, q: Tensor, k: Tensor, sequences: int) -> Tensor | None:
        """The exact mma.sync kernel takes a group of heads in one tile, so they share a verdict."""
        if self.exact_family is None:
            return None
        heads = q.shape[2] if self.exact_family == "sm90" else k.shape[2]
        return q.new_empty(1 + sequences * heads, dtype=torch.int32)


@lru_cache(maxsize=1024)
def record(recipe: Recipe, scale: float, gpu: Gpu, *layouts: Layout | None) -> Recording:
    """Taking the steps costs the host more than a short call's kernels run, so it is done once for each layout."""
    operands: list[Any] = [stand_in(layout) for layout in layouts]
    launches: list[Launch] = []
    recipe.take_steps(Kernels(gpu, launches.append), scale, *operands)
    return Recording(launches, operands, gpu)

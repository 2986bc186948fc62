"""The steps of quantized attention, which are launches on a GPU and calls of `reference` on the CPU.

Each writes all of its outputs. Rows are contiguous and 16-byte aligned. A source may have fewer columns than its
output, in multiples of 8; the others count as zeros. Means and channel scales are contiguous float32 (B, H, D).
A launch's arguments have the names of its kernel's `Params` in csrc/sage/.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple, cast

import torch

from ..runtime.device import DTYPE_CODES, Gpu
from ..runtime.operand import Operand
from ..runtime.program import Arguments, Program
from ..runtime.tiling import L2_SHARES, Workload
from . import reference
from .formats import Groups, Guard, Operands, Statistics, slots
from .guard import thresholds
from .tilings import choose_tiling, packed_tiling

STATISTICS_CHUNK = 512
# Hopper's FP8 accumulator truncates, which shrinks long sums of one sign. Smoothed V has few such sums.
FLUSH_KEYS = 128
FLUSH_KEYS_CENTRED = 512
# The range of weights, in powers of two, that pass the softmax's quick test where there is no lowest one.
WIDEST_RANGE = 128
NO_ORDER = dict.fromkeys(("counter", "row_tiles", "tiles", "l2_group", "blocks", "whole", "pieces"), 0)
NO_VIEW = dict.fromkeys(("data", "sequence_stride", "row_stride", "head_stride"), 0)


class Steps(NamedTuple):
    program: Program
    gpu: Gpu

    def summarize(
        self,
        job: Statistics,
        limit: float,
        small_mean: float = 0.0,
        offsets: Operand | None = None,
        after_keys: bool = False,
    ) -> None:
        """Find the channels' means and scales of a tensor that has at least one token.

        Beside a scale, a mean up to `small_mean` of the channel's largest magnitude counts as zero. With
        `after_keys`, the step before is `quantize_keys`, under whose end this one starts.
        """
        source, head_dim = job.source, (job.mean or job.scale).shape[2]
        _, tokens, heads, _ = source.shape
        floats = 3 * slots(source, offsets, STATISTICS_CHUNK) * heads * (head_dim + 1) * (tokens > STATISTICS_CHUNK)
        arguments = {
            "input": _source(source),
            **dict(zip(job._fields[1:], job[1:])),
            "parts": self.program.scratch((floats,), torch.float32, kept=False),
            "extent": _extent(source, offsets, heads, head_dim),
            "overlaps": after_keys,
            "limit": limit,
            "small_mean": small_mean,
        }
        self.program.launch("sage_channel_statistics", arguments)

    def to_int8(
        self, source: Operand, out: Operand, scale: Operand, groups: Groups, mean: Operand | None, factor: float
    ) -> None:
        """Quantize (source - mean) * factor, and write the scales."""
        self.program.launch("sage_quantize_int8", {**_int8(source, out, scale, groups, mean, None), "factor": factor})

    def quantize_keys(self, source: Operand, operands: Operands) -> None:
        """Make the operands' rotated K, its mean, scales and sizes. A GPU zeroes the counter and the summary too."""
        guard = operands.guard
        arguments = {
            **_int8(source, operands.k, operands.k_scale, operands.k_groups, operands.k_mean, operands.key_offsets),
            "sizes": guard and guard.key_sizes,
            "zeroed[0]": guard and guard.verdicts,
            "zeroed[1]": operands.counter,
        }
        self.program.launch("sage_quantize_keys", arguments)

    def screen(self, operands: Operands) -> None:
        """Set the guard's limits and first verdicts. V's values are not read."""
        self._launch_attention(f"sage_screen_d{operands.k.shape[3]}", operands, NO_ORDER)

    def quantize_values(self, source: Operand, operands: Operands) -> None:
        """Make the operands' V, unless all heads are to be exact."""
        name = "sage_transpose_to_fp8" if operands.arithmetic.fp8 else "sage_to_float16"
        self._convert(name, source, operands.v, operands.v_mean, operands.v_scale, operands.key_offsets, operands.guard)

    def to_float16(self, source: Operand, out: Operand, mean: Operand | None, scale: Operand | None) -> None:
        """Store (source - mean) / scale."""
        self._convert("sage_to_float16", source, out, mean, scale)

    def transpose(
        self, source: Operand, out: Operand, mean: Operand | None = None, scale: Operand | None = None
    ) -> None:
        """Make transposed V: unchanged, or with a scale as (source - mean) / scale in e4m3."""
        self._convert("sage_transpose" if scale is None else "sage_transpose_to_fp8", source, out, mean, scale)

    def transposed_to_fp8(
        self, source: Operand, out: Operand, mean: Operand | None, scale: Operand, tokens: int, limit: float
    ) -> None:
        """Quantize transposed V, and write its means and scales."""
        _, head_dim, heads, padded = source.shape
        extent = _extent(source, None, heads, head_dim)
        extent["tokens"]["length"] = tokens
        arguments = {"input": _source(source), "output": _view(out), "mean": mean, "scale": scale, "extent": extent}
        self.program.launch("sage_quantize_transposed", {**arguments, "padded_tokens": padded, "limit": limit})

    def attend(self, operands: Operands) -> None:
        """There is at least one query and one key. A 16-bit Q is rotated. Heads with a raised flag may be left out."""
        arithmetic, (_, keys, kv_heads, head_dim) = operands.arithmetic, operands.k.shape
        masked = operands.mask is not None
        if not arithmetic.wgmma:
            name = f"sage_mma_{arithmetic.values}_{arithmetic.summed}_d{head_dim}" + "_masked" * masked
            self._launch_attention(name, operands, NO_ORDER)
            return
        (sequences, queries, heads, _), counter = operands.q.shape, operands.counter
        if operands.packing is not None:
            tiling, offsets = packed_tiling(head_dim), operands.packing.queries
            tiles = (offsets.shape[0] - 1 + slots(operands.q, offsets, tiling.rows)) * heads
            order = (counter, 1, tiles, 1, min(tiles, self.gpu.multiprocessors), tiles, 1)
            cached_keys = self.gpu.l2_bytes // L2_SHARES // (2 * head_dim) * operands.causal
            self._launch_attention(tiling.name, operands, dict(zip(NO_ORDER, order)), cached_keys)
            return
        work = Workload(sequences * heads, heads // kv_heads, queries, keys, operands.causal)
        tiling, schedule, tail = choose_tiling(arithmetic.values, head_dim, work, self.gpu, masked)
        if schedule.dynamic and counter is None:
            counter = self.program.zero(self.program.scratch((1,), torch.int32))
        # Heads that are left out would unbalance a fixed order.
        drawn = {"counter": counter if schedule.dynamic or operands.guard else None}
        fixed = {name: x for name, x in schedule._asdict().items() if name in NO_ORDER}
        self._launch_attention(tiling.name, operands, drawn | fixed | tail._asdict())

    def _launch_attention(self, name: str, operands: Operands, order: Arguments, cached_keys: int = 0) -> None:
        (q, k, v, out), packing, guard = operands[1:5], operands.packing, operands.guard
        log2_top = math.log2(operands.reference_weight) + operands.headroom
        log2_bottom = math.log2(operands.lowest_weight) if operands.lowest_weight else -math.inf
        reach = min(log2_top - log2_bottom, WIDEST_RANGE) / 2
        arguments = {
            "q": _view(q),
            "k": _view(k),
            "v": _view(v),
            "out": _view(out),
            "q_scale": _scales(operands.q_scale),
            "k_scale": _scales(operands.k_scale),
            "v_scale": operands.v_scale,
            "v_mean": operands.v_mean,
            "k_mean": operands.k_mean,
            "lse": operands.lse,
            "queries": _sequences(q, packing.queries if packing else None),
            "keys": _sequences(k, operands.key_offsets) | ({"length": packing.total_keys} if packing else {}),
            "heads": q.shape[2],
            "kv_heads": k.shape[2],
            "q_columns": q.shape[3],
            "out_columns": out.shape[3],
            "q_dtype": DTYPE_CODES[q.dtype],
            "out_dtype": DTYPE_CODES[out.dtype],
            "causal": operands.causal,
            "per_thread": operands.per_thread,
            "q_span": operands.q_groups.span,
            "flush_keys": FLUSH_KEYS if operands.v_mean is None else FLUSH_KEYS_CENTRED,
            "order": order,
            "cached_keys": cached_keys,
            "guard": {
                "verdicts": _verdicts(guard),
                "shared_heads": guard.value_energy.shape[0] * q.shape[2] // guard.limits.shape[0] if guard else 1,
                "limits": guard and guard.limits,
                "key_sizes": guard and guard.key_sizes,
                "value_energy": guard and guard.value_energy,
            },
            "mask": operands.mask,
            "scale_log2": operands.scale_log2,
            "lse_unit": operands.lse_unit,
            "log2_top": log2_top,
            "headroom": operands.headroom,
            "log2_bottom": log2_bottom,
            "log2_middle": log2_top - reach,
            "log2_reach": reach,
            **thresholds(operands)._asdict(),
        }
        self.program.launch(name, arguments)

    def _convert(
        self,
        name: str,
        source: Operand,
        out: Operand,
        mean: Operand | None,
        scale: Operand | None,
        offsets: Operand | None = None,
        guard: Guard | None = None,
    ) -> None:
        head_dim, padded = (out.shape[3], 0) if name == "sage_to_float16" else (out.shape[1], out.shape[3])
        arguments = {"input": _source(source), "output": _view(out), "mean": mean, "scale": scale}
        extent = _extent(source, offsets, out.shape[2], head_dim)
        self.program.launch(
            name, {**arguments, "extent": extent, "padded_tokens": padded, "verdicts": _verdicts(guard)}
        )


class _InPyTorch:
    """Each method adds a step that calls the function of its name in `reference`."""

    def __init__(self, program: Program) -> None:
        self._program = program

    def __getattr__(self, name: str) -> Any:
        return partial(self._program.call, getattr(reference, name))


def steps_for(program: Program) -> Steps:
    return cast(Steps, _InPyTorch(program)) if program.gpu is None else Steps(program, program.gpu)


def _view(operand: Operand) -> Arguments:
    """A dimension of size 1 gets stride 0: packed sequences need that, and TMA would check any other."""
    return dict(zip(NO_VIEW, (operand, *operand.byte_strides())))


def _scales(operand: Operand | None) -> Arguments:
    """Scales are (B, H, groups), and the kernels see each group as a row."""
    return NO_VIEW if operand is None else _view(operand.transpose(1, 2))


def _source(operand: Operand) -> Arguments:
    return {"view": _view(operand), "columns": operand.shape[3], "dtype": DTYPE_CODES[operand.dtype]}


def _int8(
    source: Operand, out: Operand, scale: Operand, groups: Groups, mean: Operand | None, offsets: Operand | None
) -> Arguments:
    tensors = {"input": _source(source), "output": _view(out), "scale": _scales(scale), "mean": mean}
    extent = _extent(source, offsets, out.shape[2], out.shape[3])
    return {**tensors, "extent": extent, **groups._asdict(), "scale_count": scale.shape[2]}


def _verdicts(guard: Guard | None) -> Arguments:
    return {"words": guard and guard.verdicts, "count": guard.limits.shape[0] if guard else 0}


def _extent(operand: Operand, offsets: Operand | None, heads: int, head_dim: int) -> Arguments:
    return {"tokens": _sequences(operand, offsets), "heads": heads, "head_dim": head_dim}


def _sequences(operand: Operand, offsets: Operand | None) -> Arguments:
    count = operand.shape[0] if offsets is None else offsets.shape[0] - 1
    return {"offsets": offsets, "count": count, "length": operand.shape[1]}

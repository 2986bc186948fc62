"""The `Steps` as launches. Each tuple of arguments follows its kernel's `Params` in csrc/sage/."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._gpu import DTYPE_CODES, Gpu
from .._launches import Arguments, Launch
from .._tiling import Workload, ceil_div
from .formats import Groups, Operands, Statistics
from .tilings import choose_tiling

STATISTICS_CHUNK = 512
# Hopper's FP8 accumulator truncates, which shrinks long sums of one sign. Smoothed V has few such sums.
FLUSH_KEYS = 128
FLUSH_KEYS_CENTRED = 512


@dataclass(frozen=True)
class Kernels:
    gpu: Gpu
    submit: Callable[[Launch], None]

    def summarize(
        self, jobs: list[Statistics], limit: float, small_mean: float = 0.0, offsets: Tensor | None = None
    ) -> None:
        first = jobs[0]
        sequences, tokens, heads, _ = first.source.shape
        count, _, head_dim = next(x for x in (first.mean, first.scale) if x is not None).shape
        slots = (
            sequences * ceil_div(tokens, STATISTICS_CHUNK) if offsets is None else tokens // STATISTICS_CHUNK + count
        )
        part_floats = slots * heads * 3 * head_dim if tokens > STATISTICS_CHUNK else 0
        described = [
            (*_source(job.source), job.mean, job.scale, job.source.new_empty(part_floats, dtype=torch.float32))
            for job in jobs
        ]
        arguments = (*described[0], *described[-1], len(jobs), *_sequences(first.source, offsets), heads, head_dim)
        self._launch("sage_channel_statistics", arguments, limit, small_mean)

    def to_int8(
        self,
        source: Tensor,
        out: Tensor,
        scale: Tensor,
        groups: Groups,
        mean: Tensor | None = None,
        factor: float = 1.0,
        offsets: Tensor | None = None,
        counter: Tensor | None = None,
    ) -> None:
        tensors = (*_source(source), *_view(out), *_scales(scale), mean)
        arguments = (*tensors, *_sequences(source, offsets), *out.shape[2:], *groups, scale.shape[2], counter)
        self._launch("sage_quantize_int8", arguments, factor)

    def to_float16(
        self, source: Tensor, out: Tensor, mean: Tensor | None, scale: Tensor | None, offsets: Tensor | None = None
    ) -> None:
        tensors = (*_source(source), *_view(out), mean, scale)
        self._launch("sage_to_float16", (*tensors, *_sequences(source, offsets), *out.shape[2:], 0))

    def transpose(self, source: Tensor, out: Tensor, mean: Tensor | None = None, scale: Tensor | None = None) -> None:
        _, head_dim, heads, padded = out.shape
        tensors = (*_source(source), *_view(out), mean, scale)
        name = "sage_transpose" if scale is None else "sage_transpose_to_fp8"
        self._launch(name, (*tensors, *_sequences(source, None), heads, head_dim, padded))

    def transposed_to_fp8(
        self, source: Tensor, out: Tensor, mean: Tensor | None, scale: Tensor, tokens: int, limit: float
    ) -> None:
        sequences, head_dim, heads, padded = source.shape
        tensors = (*_source(source), *_view(out), mean, scale)
        self._launch("sage_quantize_transposed", (*tensors, 0, sequences, tokens, heads, head_dim, padded), limit)

    def attend(self, operands: Operands) -> None:
        arithmetic, q, k, v, out = operands[:5]
        sequences, queries, heads, q_columns = q.shape
        _, keys, kv_heads, head_dim = k.shape
        order: Arguments
        if arithmetic.wgmma:
            work = Workload(sequences * heads, heads // kv_heads, queries, keys, operands.causal)
            tiling, schedule, tail = choose_tiling(arithmetic.values, head_dim, work, self.gpu)
            counter = operands.counter if schedule.dynamic else None
            if schedule.dynamic and counter is None:
                counter = q.new_zeros(1, dtype=torch.int32)
            name, order = tiling.name, (counter, *schedule[:4], *tail)
        else:
            name, order = f"sage_mma_{arithmetic.values}_{arithmetic.summed}_d{head_dim}", (0,) * 7
        query_offsets, key_offsets = operands.packing or (None, None)
        arguments = (
            *(*_view(q), *_view(k), *_view(v), *_view(out), *_scales(operands.q_scale), *_scales(operands.k_scale)),
            *(operands.v_scale, operands.v_mean, operands.k_mean, operands.lse),
            *(*_sequences(q, query_offsets), *_sequences(k, key_offsets), heads, kv_heads, q_columns, out.shape[3]),
            *(
                DTYPE_CODES[q.dtype],
                DTYPE_CODES[out.dtype],
                operands.causal,
                operands.per_thread,
                operands.q_groups.span,
            ),
            FLUSH_KEYS if operands.v_mean is None else FLUSH_KEYS_CENTRED,
            *order,
        )
        log2_top = math.log2(operands.reference_weight) + operands.headroom
        self._launch(name, arguments, operands.scale_log2, operands.lse_unit, log2_top, operands.headroom)

    def _launch(self, name: str, arguments: Arguments, *floats: float) -> None:
        self.submit(Launch(name, arguments, floats))


def _view(tensor: Tensor) -> Arguments:
    """A dimension of size 1 gets stride 0: packed sequences need that, and TMA would check any other."""
    shape, strides, size = tensor.shape, tensor.stride(), tensor.element_size()
    return (
        tensor,
        strides[0] * size * (shape[0] > 1),
        strides[1] * size * (shape[1] > 1),
        strides[2] * size * (shape[2] > 1),
    )


def _scales(tensor: Tensor | None) -> Arguments:
    if tensor is None:
        return 0, 0, 0, 0
    first, sequence, head, group = _view(tensor)
    return first, sequence, group, head


def _source(tensor: Tensor) -> Arguments:
    return *_view(tensor), tensor.shape[3], DTYPE_CODES[tensor.dtype]


def _sequences(tensor: Tensor, offsets: Tensor | None) -> Arguments:
    sequences, tokens = tensor.shape[:2]
    return (0, sequences, tokens) if offsets is None else (offsets, offsets.shape[0] - 1, tokens)

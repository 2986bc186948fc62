"""The `Steps` as launches. Each tuple of arguments follows its kernel's `Params` in csrc/sage/."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._gpu import DTYPE_CODES, Gpu
from .._launches import Arguments, Launch
from .._tiling import L2_SHARES, Workload
from .formats import Groups, Guard, Operands, Statistics, slots
from .guard import thresholds
from .tilings import choose_tiling, packed_tiling

STATISTICS_CHUNK = 512
# Hopper's FP8 accumulator truncates, which shrinks long sums of one sign. Smoothed V has few such sums.
FLUSH_KEYS = 128
FLUSH_KEYS_CENTRED = 512
# In powers of two, of the weights that pass the softmax's quick test where there is no lowest one.
WIDEST_RANGE = 128
NO_ORDER = (0,) * 8


@dataclass(frozen=True)
class Kernels:
    gpu: Gpu
    submit: Callable[[Launch], None]

    def summarize(
        self, jobs: list[Statistics], limit: float, small_mean: float = 0.0, offsets: Tensor | None = None
    ) -> None:
        source = jobs[0].source
        head_dim = next(x for x in (jobs[0].mean, jobs[0].scale) if x is not None).shape[2]
        tokens, heads = source.shape[1:3]
        parts = slots(source, offsets, STATISTICS_CHUNK) * heads * (head_dim + 1) * (tokens > STATISTICS_CHUNK)
        described = [(*_source(job.source), *job[1:], source.new_empty(3 * parts, dtype=torch.float32)) for job in jobs]
        arguments = (*described[0], *described[-1], len(jobs), *_sequences(source, offsets), heads, head_dim)
        self._launch("sage_channel_statistics", arguments, limit, small_mean)

    def to_int8(
        self,
        source: Tensor,
        out: Tensor,
        scale: Tensor,
        groups: Groups,
        mean: Tensor | None = None,
        factor: float = 1.0,
    ) -> None:
        self._launch("sage_quantize_int8", _int8(source, out, scale, groups, mean, None), factor)

    def quantize_keys(self, source: Tensor, operands: Operands) -> None:
        guard = operands.guard
        tensors = (operands.k, operands.k_scale, operands.k_groups, operands.k_mean, operands.key_offsets)
        others = (None, None) if guard is None else (guard.key_sizes, guard.verdicts)
        self._launch("sage_quantize_keys", (*_int8(source, *tensors), *others, operands.counter))

    def screen(self, operands: Operands) -> None:
        self._launch_attention(f"sage_screen_d{operands.k.shape[3]}", operands, NO_ORDER)

    def quantize_values(self, source: Tensor, operands: Operands) -> None:
        name = "sage_transpose_to_fp8" if operands.arithmetic.fp8 else "sage_to_float16"
        self._convert(name, source, operands.v, operands.v_mean, operands.v_scale, operands.key_offsets, operands.guard)

    def to_float16(self, source: Tensor, out: Tensor, mean: Tensor | None, scale: Tensor | None) -> None:
        self._convert("sage_to_float16", source, out, mean, scale)

    def transpose(self, source: Tensor, out: Tensor, mean: Tensor | None = None, scale: Tensor | None = None) -> None:
        self._convert("sage_transpose" if scale is None else "sage_transpose_to_fp8", source, out, mean, scale)

    def transposed_to_fp8(
        self, source: Tensor, out: Tensor, mean: Tensor | None, scale: Tensor, tokens: int, limit: float
    ) -> None:
        sequences, head_dim, heads, padded = source.shape
        tensors = (*_source(source), *_view(out), mean, scale)
        self._launch("sage_quantize_transposed", (*tensors, 0, sequences, tokens, heads, head_dim, padded), limit)

    def attend(self, operands: Operands) -> None:
        arithmetic, head_dim = operands.arithmetic, operands.k.shape[3]
        if not arithmetic.wgmma:
            self._launch_attention(f"sage_mma_{arithmetic.values}_{arithmetic.summed}_d{head_dim}", operands, NO_ORDER)
            return
        q, (_, keys, kv_heads, _) = operands.q, operands.k.shape
        sequences, queries, heads, _ = q.shape
        if operands.packing is not None:
            tiling = packed_tiling(head_dim)
            tickets = (len(operands.packing.queries) - 1 + slots(q, operands.packing.queries, tiling.rows)) * heads
            cached_keys = self.gpu.l2_bytes // L2_SHARES // (2 * head_dim) * operands.causal
            blocks = min(tickets, self.gpu.multiprocessors)
            self._launch_attention(
                tiling.name, operands, (operands.counter, 1, tickets, 1, blocks, tickets, 1, cached_keys)
            )
            return
        work = Workload(sequences * heads, heads // kv_heads, queries, keys, operands.causal)
        tiling, schedule, tail = choose_tiling(arithmetic.values, head_dim, work, self.gpu)
        # Heads that are left out would unbalance a fixed order.
        counter = operands.counter if schedule.dynamic or operands.guard else None
        if schedule.dynamic and counter is None:
            counter = q.new_zeros(1, dtype=torch.int32)
        self._launch_attention(tiling.name, operands, (counter, *schedule[:4], *tail, 0))

    def _launch_attention(self, name: str, operands: Operands, order: Arguments) -> None:
        q, k, v, out = operands[1:5]
        query_offsets, key_offsets = operands.packing[:2] if operands.packing else (None, None)
        queries, keys = _sequences(q, query_offsets), _sequences(k, key_offsets)
        if operands.packing:
            keys = (*keys[:2], operands.packing.total_keys)
        guard, heads = operands.guard, q.shape[2]
        arguments = (
            *(*_view(q), *_view(k), *_view(v), *_view(out), *_scales(operands.q_scale), *_scales(operands.k_scale)),
            *(operands.v_scale, operands.v_mean, operands.k_mean, operands.lse),
            *(*queries, *keys, heads, k.shape[2], q.shape[3], out.shape[3]),
            *(DTYPE_CODES[q.dtype], DTYPE_CODES[out.dtype]),
            *(operands.causal, operands.per_thread, operands.q_groups.span),
            FLUSH_KEYS if operands.v_mean is None else FLUSH_KEYS_CENTRED,
            *order,
            *_verdicts(guard),
            *((len(guard.value_energy) * heads // len(guard.limits), *guard[1:]) if guard else (1, None, None, None)),
        )
        log2_top = math.log2(operands.reference_weight) + operands.headroom
        log2_bottom = math.log2(operands.lowest_weight) if operands.lowest_weight else -math.inf
        floats = (operands.scale_log2, operands.lse_unit, log2_top, operands.headroom, log2_bottom)
        reach = min(log2_top - log2_bottom, WIDEST_RANGE) / 2
        self._launch(name, arguments, *floats, log2_top - reach, reach, *thresholds(operands))

    def _convert(
        self,
        name: str,
        source: Tensor,
        out: Tensor,
        mean: Tensor | None,
        scale: Tensor | None,
        offsets: Tensor | None = None,
        guard: Guard | None = None,
    ) -> None:
        head_dim, padded = (out.shape[3], 0) if name == "sage_to_float16" else (out.shape[1], out.shape[3])
        tensors = (*_source(source), *_view(out), mean, scale)
        self._launch(name, (*tensors, *_sequences(source, offsets), out.shape[2], head_dim, padded, *_verdicts(guard)))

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


def _int8(
    source: Tensor, out: Tensor, scale: Tensor, groups: Groups, mean: Tensor | None, offsets: Tensor | None
) -> Arguments:
    tensors = (*_source(source), *_view(out), *_scales(scale), mean)
    return *tensors, *_sequences(source, offsets), *out.shape[2:], *groups, scale.shape[2]


def _verdicts(guard: Guard | None) -> Arguments:
    return (None, 0) if guard is None else (guard.verdicts, len(guard.limits))


def _sequences(tensor: Tensor, offsets: Tensor | None) -> Arguments:
    sequences, tokens = tensor.shape[:2]
    return (0, sequences, tokens) if offsets is None else (offsets, offsets.shape[0] - 1, tokens)

"""The `Steps` as launches. Each tuple of integers follows its kernel's `Params` in csrc/sage/."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._gpu import DTYPE_CODES, Gpu, address, find_kernel, gpu_of, launch
from .._tiling import Workload, ceil_div
from .formats import Groups, Operands, Statistics
from .tilings import choose_tiling

Integers = tuple[int, ...]

STATISTICS_CHUNK = 512
# Hopper's FP8 accumulator truncates, which shrinks long sums of one sign. Smoothed V has few such sums.
FLUSH_KEYS = 128
FLUSH_KEYS_CENTRED = 512


def summarize(jobs: list[Statistics], limit: float, small_mean: float = 0.0, offsets: Tensor | None = None) -> None:
    first = jobs[0]
    sequences, tokens, heads, _ = first.source.shape
    count, _, head_dim = next(x for x in (first.mean, first.scale) if x is not None).shape
    slots = sequences * ceil_div(tokens, STATISTICS_CHUNK) if offsets is None else tokens // STATISTICS_CHUNK + count
    job_bytes = slots * heads * 3 * head_dim * 4 if tokens > STATISTICS_CHUNK else 0
    parts = first.source.new_empty(len(jobs) * job_bytes, dtype=torch.uint8)
    described = [
        (
            *_source(job.source),
            address(job.mean),
            address(job.scale),
            parts.data_ptr() + index * job_bytes,
        )
        for index, job in enumerate(jobs)
    ]
    integers = (*described[0], *described[-1], len(jobs), *_sequences(first.source, offsets), heads, head_dim)
    _launch("sage_channel_statistics", first.source, integers, limit, small_mean)


def to_int8(
    source: Tensor,
    out: Tensor,
    scale: Tensor,
    groups: Groups,
    mean: Tensor | None = None,
    factor: float = 1.0,
    offsets: Tensor | None = None,
) -> None:
    tensors = (*_source(source), *_view(out), *_scales(scale), address(mean))
    integers = (*tensors, *_sequences(source, offsets), *out.shape[2:], *groups, scale.shape[2])
    _launch("sage_quantize_int8", source, integers, factor)


def to_float16(
    source: Tensor, out: Tensor, mean: Tensor | None, scale: Tensor | None, offsets: Tensor | None = None
) -> None:
    tensors = (*_source(source), *_view(out), address(mean), address(scale))
    _launch("sage_to_float16", source, (*tensors, *_sequences(source, offsets), *out.shape[2:], 0))


def transpose(source: Tensor, out: Tensor, mean: Tensor | None = None, scale: Tensor | None = None) -> None:
    _, head_dim, heads, padded = out.shape
    tensors = (*_source(source), *_view(out), address(mean), address(scale))
    name = "sage_transpose" if scale is None else "sage_transpose_to_fp8"
    _launch(name, source, (*tensors, *_sequences(source, None), heads, head_dim, padded))


def transposed_to_fp8(
    source: Tensor, out: Tensor, mean: Tensor | None, scale: Tensor, tokens: int, limit: float
) -> None:
    sequences, head_dim, heads, padded = source.shape
    tensors = (*_source(source), *_view(out), address(mean), address(scale))
    _launch("sage_quantize_transposed", source, (*tensors, 0, sequences, tokens, heads, head_dim, padded), limit)


def attend(operands: Operands) -> None:
    arithmetic, q, k, v, out = operands[:5]
    sequences, queries, heads, q_columns = q.shape
    _, keys, kv_heads, head_dim = k.shape
    if arithmetic.wgmma:
        work = Workload(sequences * heads, heads // kv_heads, queries, keys, operands.causal)
        tiling, schedule = choose_tiling(arithmetic.values, head_dim, work, _gpu(q))
        counter = q.new_zeros(1, dtype=torch.int32) if schedule.dynamic else None
        name, order = tiling.name, (address(counter), *schedule[:4])
    else:
        name, order = f"sage_mma_{arithmetic.values}_{arithmetic.summed}_d{head_dim}", (0,) * 5
    query_offsets, key_offsets = operands.packing or (None, None)
    integers = (
        *(*_view(q), *_view(k), *_view(v), *_view(out), *_scales(operands.q_scale), *_scales(operands.k_scale)),
        *map(address, (operands.v_scale, operands.v_mean, operands.k_mean, operands.lse)),
        *(*_sequences(q, query_offsets), *_sequences(k, key_offsets), heads, kv_heads, q_columns, out.shape[3]),
        *(DTYPE_CODES[q.dtype], DTYPE_CODES[out.dtype], operands.causal, operands.per_thread, operands.q_groups.span),
        FLUSH_KEYS if operands.v_mean is None else FLUSH_KEYS_CENTRED,
        *order,
    )
    floats = (operands.scale_log2, operands.lse_unit, math.log2(operands.reference_weight), operands.headroom)
    _launch(name, q, integers, *floats)


def _launch(name: str, on: Tensor, integers: Integers, *floats: float) -> None:
    launch(find_kernel(name, _gpu(on).capability), on.get_device(), integers, floats)


def _gpu(tensor: Tensor) -> Gpu:
    gpu = gpu_of(tensor.device)
    assert gpu is not None
    return gpu


def _view(tensor: Tensor) -> Integers:
    """A dimension of size 1 gets stride 0: packed sequences need that, and TMA would check any other."""
    shape, strides, size = tensor.shape, tensor.stride(), tensor.element_size()
    return (
        tensor.data_ptr(),
        strides[0] * size * (shape[0] > 1),
        strides[1] * size * (shape[1] > 1),
        strides[2] * size * (shape[2] > 1),
    )


def _scales(tensor: Tensor | None) -> Integers:
    if tensor is None:
        return 0, 0, 0, 0
    first, sequence, head, group = _view(tensor)
    return first, sequence, group, head


def _source(tensor: Tensor) -> Integers:
    return *_view(tensor), tensor.shape[3], DTYPE_CODES[tensor.dtype]


def _sequences(tensor: Tensor, offsets: Tensor | None) -> Integers:
    sequences, tokens = tensor.shape[:2]
    return (0, sequences, tokens) if offsets is None else (offsets.data_ptr(), offsets.shape[0] - 1, tokens)

"""The `Steps` in PyTorch, for CPU tensors. csrc/sage/scales.cuh has the same arithmetic."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..runtime.checks import FLOAT32
from ..runtime.tiling import round_up
from .formats import FP8, FP8_MAX, POWER_OF_TWO, Groups, Operands, Statistics
from .guard import judge
from .guard import screen as screen
from .masks import seen_keys
from .rotation import QUERY_GAIN, SMALLEST_RANGE, key_gain, rotate

BLOCK_QUERIES = 1024
KEY_SAMPLES = 32  # whose mean is taken from all keys
SMALLEST_INT8_RANGE = 1e-7
# How far below its highest a reference may sink, in powers of two. It keeps the sums finite.
MAX_DESCENT = 64
_EXPONENT_BITS = 0x7F800000


def summarize(
    job: Statistics, limit: float, small_mean: float = 0.0, offsets: Tensor | None = None, after_keys: bool = False
) -> None:
    assert offsets is None, "packed sequences come one at a time"
    source, mean, scale, energy, rounds_mean = job
    head_dim = next(x for x in (mean, scale) if x is not None).shape[2]
    if mean is not None:
        mean.copy_(_widened(source.sum(1, dtype=torch.float64) / source.shape[1], head_dim))
        if scale is not None:
            mean.masked_fill_(mean.abs() <= small_mean * _widened(source.abs().amax(1).float(), head_dim), 0)
        if rounds_mean:
            mean.copy_(mean.to(source.dtype))
    if energy is not None:
        squares = source.float().square().sum(3)
        energy.copy_(torch.stack([squares.double().mean(1).float(), squares.amin(1)], 2))
        if mean is not None:
            mean.masked_fill_(energy[..., 1:] < mean.square().sum(2, keepdim=True) / 2, 0)
    if scale is not None:
        largest = _centred(source, mean, head_dim).abs().amax(1)
        power_of_two = (largest.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
        scale.copy_(power_of_two if limit == POWER_OF_TWO else largest / limit)


def to_int8(source: Tensor, out: Tensor, scale: Tensor, groups: Groups, mean: Tensor | None, factor: float) -> None:
    _round(_centred(source, mean, out.shape[3]) * factor, out, scale, groups, SMALLEST_INT8_RANGE)


def quantize_keys(source: Tensor, operands: Operands) -> None:
    k, scale, groups, head_dim = operands.k, operands.k_scale, operands.k_groups, operands.k.shape[3]
    if operands.k_mean is not None:
        samples = source[:, torch.arange(1, 2 * KEY_SAMPLES, 2) * source.shape[1] // (2 * KEY_SAMPLES)]
        operands.k_mean.copy_(_widened(samples.double().mean(1).to(source.dtype), head_dim))
    _round_rotated(_centred(source, operands.k_mean, head_dim), k, scale, groups, keys=True)
    if operands.guard is not None:
        steps = scale[:, :, groups.of(torch.arange(k.shape[1]))].mT
        sizes = torch.stack([k.float().norm(dim=3) * steps, steps], 3).amax(1, keepdim=True)
        operands.guard.key_sizes.unflatten(0, (len(k), -1)).copy_(sizes)


def quantize_values(source: Tensor, operands: Operands) -> None:
    (transpose if operands.arithmetic.fp8 else to_float16)(source, operands.v, operands.v_mean, operands.v_scale)


def to_float16(source: Tensor, out: Tensor, mean: Tensor | None, scale: Tensor | None) -> None:
    out.copy_(_normalized(source, mean, scale, out.shape[3]))


def transpose(source: Tensor, out: Tensor, mean: Tensor | None = None, scale: Tensor | None = None) -> None:
    if scale is not None:
        source = _normalized(source, mean, scale, out.shape[1]).clamp(-FP8_MAX, FP8_MAX).to(FP8)
    _bits(out).zero_()
    _bits(out)[..., _positions(source.shape[1])] = _bits(source).transpose(1, 3)


def transposed_to_fp8(
    source: Tensor, out: Tensor, mean: Tensor | None, scale: Tensor, tokens: int, limit: float
) -> None:
    rows = _untransposed(source, 0, tokens)
    summarize(Statistics(rows, mean, scale), limit)
    transpose(rows, out, mean, scale)


def attend(operands: Operands) -> None:
    with torch.autocast("cpu", enabled=False):
        for start in range(0, operands.q.shape[1], BLOCK_QUERIES):
            _attend_rows(operands, torch.arange(start, min(start + BLOCK_QUERIES, operands.q.shape[1])))


def _attend_rows(operands: Operands, rows: Tensor) -> None:
    """Run the online softmax. Tensors here are (B, Hkv, query heads of a group, rows, ...)."""
    arithmetic, _, k, v, out, lse = operands[:6]
    _, keys, kv_heads, head_dim = k.shape
    k_groups = operands.k_groups
    q, q_scale = (x.unflatten(1, (kv_heads, -1)) for x in _quantized_queries(operands, rows))
    unit, weight_dtype = operands.reference_weight, FP8 if arithmetic.fp8 else torch.float16
    reference, row_sum, output = torch.full_like(q_scale, -math.inf), torch.zeros_like(q_scale), torch.zeros_like(q)
    if operands.mask is not None:
        # It may stay as it starts, and is subtracted from itself.
        reference.fill_(-FLOAT32.max)
    highest, depth = reference, math.log2(unit / operands.lowest_weight) if operands.lowest_weight else math.inf

    end = min(keys, int(rows[-1]) + 1) if operands.causal else keys
    for first in range(0, end, arithmetic.key_block):
        last = min(first + arithmetic.key_block, end)
        columns = torch.arange(first, last)
        if operands.mask is not None:
            seen = seen_keys(operands.mask, slice(int(rows[0]), int(rows[-1]) + 1), slice(first, last))
            if not seen.any():
                continue
        factor = q_scale * operands.scale_log2 * operands.k_scale[:, :, None, None, k_groups.of(columns)]
        scores = _finite((q @ _by_head(k[:, first:last]).mT) * _finite(factor))
        if operands.causal:
            scores.masked_fill_(columns > rows[:, None], -math.inf)
        if operands.mask is not None:
            scores.flatten(1, 2).masked_fill_(~seen, -math.inf)
        previous, largest = reference, scores.amax(-1, keepdim=True)
        # A row that the mask hides from all these keys keeps its reference.
        wanted = torch.where(largest == -math.inf, previous, largest).maximum(highest - MAX_DESCENT)
        reference = torch.where((wanted - previous > operands.headroom) | (previous - wanted > depth), wanted, previous)
        highest = highest.maximum(reference)
        weights, decay = (scores - reference).exp2() * unit, (previous - reference).exp2()
        row_sum = row_sum * decay + weights.sum(-1, keepdim=True)

        values = _untransposed(v, first, last) if arithmetic.fp8 else v[:, first:last]
        part = weights.to(weight_dtype).float() @ _by_head(values)
        output = output * decay + (part.half() if arithmetic.summed == "fp16_flushed" else part)
        if arithmetic.summed == "fp16":
            output = output.half().float()

    output /= row_sum
    if operands.v_scale is not None:
        output *= operands.v_scale[:, :, None, None]
    if operands.v_mean is not None:
        output += operands.v_mean[:, :, None, None]
    top_share = (highest - reference).exp2() * unit / row_sum
    if operands.mask is not None:
        output, top_share = output.masked_fill_(row_sum == 0, 0), top_share.masked_fill_(row_sum == 0, 0)
    if operands.guard is not None:
        judge(operands, *(x.flatten(1, 2) for x in (q, q_scale, top_share, output)))
    out[:, rows] = output.flatten(1, 2).transpose(1, 2)[..., : out.shape[3]].to(out.dtype)
    if lse is not None:
        log2 = reference + (row_sum / unit).log2()
        if operands.k_mean is not None:
            exact_q = _widened(operands.q[:, rows].float(), head_dim).transpose(1, 2).unflatten(1, (kv_heads, -1))
            log2 += (exact_q * operands.k_mean[:, :, None, None]).sum(-1, keepdim=True) * operands.scale_log2
        lse[:, :, rows] = log2.flatten(1, 2)[..., 0] * operands.lse_unit


def _quantized_queries(operands: Operands, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return (B, Hq, rows, D) and (B, Hq, rows, 1)."""
    q, scale, groups = operands.q[:, rows], operands.q_scale, operands.q_groups
    if scale is None:
        sequences, count, heads, _ = q.shape
        source, q = q, q.new_empty((sequences, count, heads, operands.k.shape[3]), dtype=torch.int8)
        scale = q.new_empty((sequences, heads, groups.scales(count, groups.span)), dtype=torch.float32)
        _round_rotated(_widened(source.float(), q.shape[3]), q, scale, groups, keys=False)
        rows = rows - rows[0]
    return q.transpose(1, 2).float(), scale[:, :, groups.of(rows), None]


def _round(values: Tensor, out: Tensor, scale: Tensor, groups: Groups, smallest_range: float) -> None:
    group = groups.of(torch.arange(values.shape[1]))
    row_largest = values.abs().amax(3).mT
    largest = scale.new_full(scale.shape, smallest_range)
    largest.scatter_reduce_(2, group.expand_as(row_largest), row_largest, "amax")
    scale.copy_(largest / 127)
    inverse = torch.full_like(largest, 127) / largest
    out.copy_((values * inverse[:, :, group].mT[..., None]).round().nan_to_num(0).clamp(-128, 127))


def _round_rotated(values: Tensor, out: Tensor, scale: Tensor, groups: Groups, keys: bool) -> None:
    _round(rotate(values, keys), out, scale, groups, SMALLEST_RANGE)
    scale.mul_(key_gain(out.shape[3]) if keys else QUERY_GAIN).masked_fill_(scale == math.inf, math.nan)


def _finite(tensor: Tensor) -> Tensor:
    return tensor.clamp_(-FLOAT32.max, FLOAT32.max)


def _by_head(tensor: Tensor) -> Tensor:
    """The result is contiguous, so that the products round alike whatever the input's strides."""
    return tensor.transpose(1, 2).float().contiguous()[:, :, None]


def _widened(tensor: Tensor, head_dim: int) -> Tensor:
    return pad(tensor, (0, head_dim - tensor.shape[-1]))


def _centred(source: Tensor, mean: Tensor | None, head_dim: int) -> Tensor:
    values = _widened(source.float(), head_dim)
    return values if mean is None else values - mean[:, None]


def _normalized(source: Tensor, mean: Tensor | None, scale: Tensor | None, head_dim: int) -> Tensor:
    """A channel that is all zeros, or too small to invert, is stored as zeros."""
    values = _centred(source, mean, head_dim)
    return values if scale is None else values * scale.reciprocal().masked_fill(scale < FLOAT32.tiny, 0)[:, None]


def _positions(tokens: int) -> Tensor:
    """Return where transposed V keeps each token."""
    return torch.arange(round_up(tokens, 16)).view(-1, 4, 2, 2).transpose(1, 2).flatten()[:tokens]


def _untransposed(transposed: Tensor, first: int, last: int) -> Tensor:
    """Return the tokens from `first`, a multiple of 16, to `last`."""
    return _bits(transposed)[..., first + _positions(last - first)].view(transposed.dtype).transpose(1, 3)


def _bits(tensor: Tensor) -> Tensor:
    """Indexing takes no FP8."""
    return tensor.view(torch.uint8) if tensor.dtype == FP8 else tensor

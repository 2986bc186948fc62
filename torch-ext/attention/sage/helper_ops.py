"""The `torch.library` ops behind the helpers. An int8 format is (block, span, ways)."""

from __future__ import annotations

import torch
from torch import Tensor

from .._arguments import require_choice, require_integer
from .._checks import check_device, check_tensor, resolve_scale
from .._gpu import gpu_of
from .._library import define_op
from .._no_gradients import refuse_backward
from .._staging import readable
from .._tiling import round_up
from .formats import FP8, LOG2_E, V_PADDING, Groups, Statistics
from .quantize_ops import BLOCKS, FLOATS, check_scale_max
from .steps import steps_for
from .tensors import channels, check_size, checked_rows, rows_of, shape_in

Quantized = tuple[Tensor, Tensor, Tensor, Tensor]
SPANS = (16, 32, 64, 128)


def checked_span(name: str, span: int, block_name: str, block: int) -> int:
    require_choice(block_name, require_integer(block_name, block), BLOCKS)
    require_choice(name, require_integer(name, span), tuple(size for size in SPANS if size <= block))
    return span


def _new_int8(name: str, tensor: Tensor, form: list[int], layout: bool, beside: Tensor) -> tuple[Tensor, Tensor]:
    sequences, tokens, heads, _ = checked_rows(name, tensor, layout, beside).shape
    block, span, ways = form
    require_choice("the scales' ways", ways, (1, 4, 8))
    scales = Groups(checked_span("span", span, "block", block), ways).scales(tokens, block)
    return (
        tensor.new_empty(tensor.shape, dtype=torch.int8),
        tensor.new_empty((sequences, heads, scales), dtype=torch.float32),
    )


def _quantize_qk_fake(
    q: Tensor, k: Tensor, km: Tensor | None, q_format: list[int], k_format: list[int], layout: bool, *_: object
) -> Quantized:
    result = (*_new_int8("q", q, q_format, layout, q), *_new_int8("k", k, k_format, layout, q))
    if km is not None:
        sequences, _tokens, heads, head_dim = rows_of("k", k, layout).shape
        check_tensor("km", km, FLOATS, q, shape_in(layout, sequences, 1, heads, head_dim))
    return result


def _quantize_qk(
    q: Tensor,
    k: Tensor,
    km: Tensor | None,
    q_format: list[int],
    k_format: list[int],
    layout: bool,
    fold: bool,
    sm_scale: float | None,
) -> Quantized:
    result = _quantize_qk_fake(q, k, km, q_format, k_format, layout)
    q_factor = resolve_scale("sm_scale", sm_scale, q.shape[3]) * LOG2_E if fold else 1.0
    k_mean = None if km is None else channels(rows_of("km", km, layout)[:, 0])
    q, k = _runnable("quantize_qk", "q", q, layout), _runnable("quantize_qk", "k", k, layout)
    for rows, (out, scale), form, mean, factor in (
        (q, result[:2], q_format, None, q_factor),
        (k, result[2:], k_format, k_mean, 1.0),
    ):
        if out.numel() > 0:
            steps_for(rows).to_int8(rows, rows_of("", out, layout), scale, Groups(*form[1:]), mean, factor)
    return result


def _sub_mean_fake(v: Tensor, layout: bool) -> tuple[Tensor, Tensor]:
    sequences, _, heads, head_dim = checked_rows("v", v, layout, v).shape
    return v.new_empty(v.shape, dtype=torch.float16), v.new_empty((sequences, heads, head_dim))


def _sub_mean(v: Tensor, layout: bool) -> tuple[Tensor, Tensor]:
    out, mean = _sub_mean_fake(v, layout)
    rows, unrounded = _runnable("sub_mean", "v", v, layout), torch.empty_like(mean, dtype=torch.float32)
    if v.numel() == 0:
        return out, mean.zero_()
    steps_for(v).summarize([Statistics(rows, unrounded, None)], 1.0)
    # The rounded mean is the one that attention adds back.
    steps_for(v).to_float16(rows, rows_of("", out, layout), mean.copy_(unrounded).float(), None)
    return out, mean


def _per_channel_fp8_fake(v: Tensor, layout: bool, limit: float, smooth: bool) -> tuple[Tensor, Tensor, Tensor]:
    sequences, tokens, heads, head_dim = checked_rows("v", v, layout, v).shape
    return (
        v.new_empty(shape_in(layout, sequences, head_dim, heads, round_up(tokens, V_PADDING)), dtype=FP8),
        v.new_empty((sequences, heads, head_dim), dtype=torch.float32),
        v.new_empty((sequences, heads, head_dim) if smooth else 0, dtype=torch.float32),
    )


def _per_channel_fp8(v: Tensor, layout: bool, limit: float, smooth: bool) -> tuple[Tensor, Tensor, Tensor]:
    out, scale, mean = _per_channel_fp8_fake(v, layout, limit, smooth)
    check_scale_max(limit)
    rows = _runnable("per_channel_fp8", "v", v, layout)
    if v.numel() == 0:
        return out, scale.zero_(), mean.zero_()
    steps_for(v).summarize([Statistics(rows, mean if smooth else None, scale)], limit)
    steps_for(v).transpose(rows, rows_of("", out, layout), mean if smooth else None, scale)
    return out, scale, mean


def _runnable(op: str, name: str, tensor: Tensor, layout: bool) -> Tensor:
    rows = rows_of(name, tensor, layout)
    check_device(op, tensor.device, gpu_of(tensor.device))
    check_size(name, rows.shape)
    return readable(rows)


quantize_qk_op = define_op(
    "quantize_qk(Tensor q, Tensor k, Tensor? km, int[3] q_format, int[3] k_format, bool heads_first, bool fold_scale, "
    "float? sm_scale) -> (Tensor q_int8, Tensor q_scale, Tensor k_int8, Tensor k_scale)",
    _quantize_qk,
    _quantize_qk_fake,
)
sub_mean_op = define_op("sub_mean(Tensor v, bool heads_first) -> (Tensor out, Tensor mean)", _sub_mean, _sub_mean_fake)
per_channel_fp8_op = define_op(
    "per_channel_fp8(Tensor v, bool heads_first, float scale_max, bool smooth_v) "
    "-> (Tensor out, Tensor scale, Tensor mean)",
    _per_channel_fp8,
    _per_channel_fp8_fake,
)
for _name in ("quantize_qk", "sub_mean", "per_channel_fp8"):
    refuse_backward(_name)

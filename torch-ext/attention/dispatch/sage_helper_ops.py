"""The ops behind the helpers of quantized attention. An int8 format is (block, span, ways)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.checks import check_device, check_tensor, require_choice, resolve_scale
from ..runtime.execute import execute
from ..runtime.operand import Array, Operand
from ..runtime.program import Program
from ..runtime.staging import readable
from ..runtime.tiling import round_up
from ..sage.formats import FP8, LOG2_E, V_PADDING, Groups, Statistics
from ..sage.steps import steps_for
from ..sage.tensors import channels, check_size, checked_rows, rows_of, shape_in
from .library import define_op
from .sage_quantize_ops import BLOCKS, FLOATS, check_scale_max

SPANS = (16, 32, 64, 128)
# The shape and dtype of each result.
Layouts = list[tuple[tuple[int, ...], torch.dtype]]


def check_span(name: str, span: int, block_name: str, block: int) -> None:
    require_choice(block_name, block, BLOCKS)
    require_choice(name, span, tuple(size for size in SPANS if size <= block))


def _define(schema: str, layouts: Callable[..., Layouts], write: Callable[..., None]) -> Any:
    """`layouts` checks the arguments. `write` takes a program, the results' operands, and the arguments."""
    name, tensors = schema.partition("(")[0], schema.partition("->")[0].count("Tensor")

    def plan(program: Program, *arguments: Any) -> list[Operand]:
        results = [program.new(*layout) for layout in layouts(*arguments)]
        check_device(name, program.device, program.gpu)
        write(program, results, *arguments)
        return results

    def run(*arguments: Any) -> tuple[Tensor, ...]:
        options = tuple(tuple(x) if isinstance(x, list) else x for x in arguments[tensors:])
        return execute(plan, arguments[:tensors], options)

    def fake(*arguments: Any) -> tuple[Tensor, ...]:
        return tuple(arguments[0].new_empty(shape, dtype=dtype) for shape, dtype in layouts(*arguments))

    return define_op(schema, run, fake)


def _int8_layouts(name: str, x: Array, form: Sequence[int], layout: bool, beside: Array) -> Layouts:
    sequences, tokens, heads, _ = checked_rows(name, x, layout, beside).shape
    block, span, ways = form
    require_choice("the scales' ways", ways, (1, 4, 8))
    check_span("span", span, "block", block)
    return [(x.shape, torch.int8), ((sequences, heads, Groups(span, ways).scales(tokens, block)), torch.float32)]


def _qk_layouts(
    q: Array, k: Array, km: Array, q_format: Sequence[int], k_format: Sequence[int], layout: bool, *_: object
) -> Layouts:
    layouts = _int8_layouts("q", q, q_format, layout, q) + _int8_layouts("k", k, k_format, layout, q)
    if km is not None:
        sequences, _tokens, heads, head_dim = rows_of("k", k, layout).shape
        check_tensor("km", km, FLOATS, q, shape_in(layout, sequences, 1, heads, head_dim))
    return layouts


def _write_qk(program: Program, results: list[Operand], *arguments: Any) -> None:
    q, k, km, q_format, k_format, layout, fold, sm_scale = arguments
    q_factor = resolve_scale("sm_scale", sm_scale, q.shape[3]) * LOG2_E if fold else 1.0
    k_mean = km and channels(program, rows_of("km", km, layout).squeeze(1))
    for rows, (out, scale), form, mean, factor in (
        (_rows(program, "q", q, layout), results[:2], q_format, None, q_factor),
        (_rows(program, "k", k, layout), results[2:], k_format, k_mean, 1.0),
    ):
        if out.numel() > 0:
            steps_for(program).to_int8(rows, rows_of("", out, layout), scale, Groups(*form[1:]), mean, factor)


def _sub_mean_layouts(v: Array, layout: bool) -> Layouts:
    sequences, _, heads, head_dim = checked_rows("v", v, layout, v).shape
    return [(v.shape, torch.float16), ((sequences, heads, head_dim), v.dtype)]


def _write_sub_mean(program: Program, results: list[Operand], v: Operand, layout: bool) -> None:
    (out, mean), rows = results, _rows(program, "v", v, layout)
    if v.numel() == 0:
        program.zero(mean)
        return
    # The rounded mean is the one that attention adds back.
    wide = program.new(mean.shape, torch.float32)
    steps_for(program).summarize(Statistics(rows, wide, None, rounds_mean=True), 1.0)
    steps_for(program).to_float16(rows, rows_of("", out, layout), wide, None)
    program.call(Tensor.copy_, mean, wide)


def _fp8_layouts(v: Array, layout: bool, limit: float, smooth: bool) -> Layouts:
    sequences, tokens, heads, head_dim = checked_rows("v", v, layout, v).shape
    return [
        (shape_in(layout, sequences, head_dim, heads, round_up(tokens, V_PADDING)), FP8),
        ((sequences, heads, head_dim), torch.float32),
        ((sequences, heads, head_dim) if smooth else (0,), torch.float32),
    ]


def _write_fp8(program: Program, results: list[Operand], v: Operand, layout: bool, limit: float, smooth: bool) -> None:
    check_scale_max(limit)
    (out, scale, mean), rows = results, _rows(program, "v", v, layout)
    if v.numel() == 0:
        program.zero(scale)
        program.zero(mean)
        return
    steps_for(program).summarize(Statistics(rows, mean if smooth else None, scale), limit)
    steps_for(program).transpose(rows, rows_of("", out, layout), mean if smooth else None, scale)


def _rows(program: Program, name: str, operand: Operand, layout: bool) -> Operand:
    rows = rows_of(name, operand, layout)
    check_size(name, rows.shape)
    return readable(program, rows)


quantize_qk_op = _define(
    "quantize_qk(Tensor q, Tensor k, Tensor? km, int[3] q_format, int[3] k_format, bool heads_first, bool fold_scale, "
    "float? sm_scale) -> (Tensor q_int8, Tensor q_scale, Tensor k_int8, Tensor k_scale)",
    _qk_layouts,
    _write_qk,
)
sub_mean_op = _define(
    "sub_mean(Tensor v, bool heads_first) -> (Tensor out, Tensor mean)", _sub_mean_layouts, _write_sub_mean
)
per_channel_fp8_op = _define(
    "per_channel_fp8(Tensor v, bool heads_first, float scale_max, bool smooth_v) "
    "-> (Tensor out, Tensor scale, Tensor mean)",
    _fp8_layouts,
    _write_fp8,
)

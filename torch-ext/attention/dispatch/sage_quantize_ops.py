"""The 7 low-level quantization ops. Each writes into the tensors that it is given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..runtime.checks import FLOAT32, HALVES, check_device, check_tensor, require_choice, resolve_scale
from ..runtime.execute import execute
from ..runtime.operand import Array
from ..runtime.program import Program
from ..runtime.staging import outputs, readable
from ..runtime.tiling import MAX_COUNT, round_up
from ..sage.formats import FP8, V_PADDING, Groups
from ..sage.steps import steps_for
from ..sage.tensors import channels, check_head_dim, check_size, checked_rows, rows_of, shape_in
from .autocast import cast_first_under_autocast
from .library import define_op

# Each op makes the checks that its fake makes too, and returns the rest: a function that writes its program.
Writer = Callable[[Program], None]
BLOCKS = (64, 128)
FLOATS = (*HALVES, torch.float32)


def _op(schema: str) -> Callable[[Callable[..., Writer]], Callable[..., Writer]]:
    tensors = schema.count("Tensor")

    def register(checked: Callable[..., Writer]) -> Callable[..., Writer]:
        def plan(program: Program, *arguments: Any) -> tuple[()]:
            write = checked(*arguments)
            check_device(checked.__name__, program.device, program.gpu)
            write(program)
            return ()

        def run(*arguments: Any) -> None:
            execute(plan, arguments[:tensors], arguments[tensors:])

        def fake(*arguments: Any) -> None:
            checked(*arguments)

        cast_first_under_autocast(define_op(f"{checked.__name__}({schema}, int tensor_layout) -> ()", run, fake))
        return checked

    return register


@_op("Tensor input, Tensor(a!) output, Tensor(b!) scale, float sm_scale, int block_size")
def quant_per_block_int8_cuda(
    source: Array, output: Array, scale: Array, sm_scale: float, block: int, layout: int
) -> Writer:
    return _to_int8(source, None, output, scale, sm_scale, block, block, layout)


@_op("Tensor input, Tensor mean, Tensor(a!) output, Tensor(b!) scale, int block_size")
def quant_per_block_int8_fuse_sub_mean_cuda(
    source: Array, mean: Array, output: Array, scale: Array, block: int, layout: int
) -> Writer:
    return _to_int8(source, mean, output, scale, 1.0, block, block, layout)


@_op("Tensor input, Tensor(a!) output, Tensor(b!) scale, int block_size, int warp_block_size")
def quant_per_warp_int8_cuda(source: Array, output: Array, scale: Array, block: int, span: int, layout: int) -> Writer:
    require_choice("warp_block_size", span, (16, 32))
    return _to_int8(source, None, output, scale, 1.0, block, span, layout)


@_op("Tensor input, Tensor mean, Tensor(a!) output")
def sub_mean_cuda(source: Array, mean: Array, output: Array, layout: int) -> Writer:
    rows = _checked_input(source, mean, layout)
    check_tensor("output", output, [torch.float16], source, source.shape)

    def write(program: Program) -> None:
        check_size("input", rows.shape)
        (out,) = outputs(program, {"output": output}, (source, mean))
        if out.numel() > 0:
            steps_for(program).to_float16(
                readable(program, rows), rows_of("", out, layout), channels(program, mean), None
            )

    return write


@_op("Tensor input, Tensor(a!) output")
def transpose_pad_permute_cuda(source: Array, output: Array, layout: int) -> Writer:
    rows = _checked_input(source, None, layout)
    sequences, tokens, heads, head_dim = rows.shape
    padded = rows_of("output", output, layout).shape[3]
    check_tensor("output", output, [source.dtype], source, shape_in(layout, sequences, head_dim, heads, padded))
    _check_padding("output", padded, tokens)

    def write(program: Program) -> None:
        check_size("output", (sequences, padded, heads, head_dim))
        (out,) = outputs(program, {"output": output}, [source])
        if out.numel() > 0:
            steps_for(program).transpose(readable(program, rows), rows_of("", out, layout))

    return write


@_op("Tensor input, Tensor(a!) output, Tensor(b!) scale, SymInt num_tokens, float scale_max")
def scale_fuse_quant_cuda(source: Array, output: Array, scale: Array, tokens: int, limit: float, layout: int) -> Writer:
    return _to_fp8(source, output, {"scale": scale}, tokens, limit, layout)


@_op("Tensor input, Tensor(a!) output, Tensor(b!) mean, Tensor(c!) scale, SymInt num_tokens, float scale_max")
def mean_scale_fuse_quant_cuda(
    source: Array, output: Array, mean: Array, scale: Array, tokens: int, limit: float, layout: int
) -> Writer:
    return _to_fp8(source, output, {"scale": scale, "mean": mean}, tokens, limit, layout)


def check_scale_max(limit: float) -> None:
    if not FLOAT32.tiny <= limit <= FLOAT32.max:
        raise ValueError(f"scale_max is {limit}; it must be positive and finite, such as 448 or 2.25")


def _to_int8(
    source: Array,
    mean: Array,
    output: Array,
    scale: Array,
    sm_scale: float,
    block: int,
    span: int,
    layout: int,
) -> Writer:
    require_choice("block_size", block, BLOCKS)
    rows, groups = _checked_input(source, mean, layout), Groups(span)
    sequences, tokens, heads, head_dim = rows.shape
    check_tensor("output", output, [torch.int8], source, source.shape)
    check_tensor("scale", scale, [torch.float32], source, (sequences, heads, groups.scales(tokens, block)))

    def write(program: Program) -> None:
        check_size("input", rows.shape)
        factor = resolve_scale("sm_scale", sm_scale, head_dim)
        (out, scales) = outputs(program, {"output": output, "scale": scale}, (source, mean))
        if out.numel() > 0:
            out = rows_of("", out, layout)
            steps_for(program).to_int8(readable(program, rows), out, scales, groups, channels(program, mean), factor)

    return write


def _to_fp8(
    source: Array, output: Array, per_channel: dict[str, Array], tokens: int, limit: float, layout: int
) -> Writer:
    rows = rows_of("input", source, layout)
    sequences, head_dim, heads, padded = rows.shape
    check_tensor("input", source, HALVES, source)
    check_head_dim("input", head_dim)
    check_tensor("output", output, [FP8], source, source.shape)
    for name, tensor in per_channel.items():
        check_tensor(name, tensor, [torch.float32], source, (sequences, heads, head_dim))
    if not 0 <= tokens <= padded:
        raise ValueError(f"num_tokens is {tokens}; it must be from 0 to input's {padded} positions")
    _check_padding("input", padded, tokens)

    def write(program: Program) -> None:
        check_scale_max(limit)
        if max(padded, sequences * heads * head_dim) > MAX_COUNT:
            raise ValueError(f"input has shape {tuple(source.shape)}; at most {MAX_COUNT} channels and positions fit")
        written = outputs(program, {"output": output, **per_channel}, [source])
        if tokens == 0 or output.numel() == 0:
            for tensor in written:
                program.call(torch.Tensor.zero_, tensor)
        else:
            out, scale, mean = rows_of("", written[0], layout), written[1], next(iter(written[2:]), None)
            steps_for(program).transposed_to_fp8(readable(program, rows), out, mean, scale, tokens, limit)

    return write


def _checked_input(source: Array, mean: Array, layout: int) -> Array:
    rows = checked_rows("input", source, layout, source)
    sequences, _, heads, head_dim = rows.shape
    if mean is not None:
        check_tensor("mean", mean, FLOATS, source, (sequences, heads, head_dim))
    return rows


def _check_padding(name: str, padded: int, tokens: int) -> None:
    if padded < tokens or padded % V_PADDING != 0:
        wanted = f"a multiple of {V_PADDING}, at least {round_up(tokens, V_PADDING)}"
        raise ValueError(f"{name} has {padded} positions; for {tokens} tokens that must be {wanted}")

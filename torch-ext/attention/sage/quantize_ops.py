"""The 7 low-level quantization ops. Each writes into the tensors that it is given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._arguments import require_choice
from .._checks import FLOAT32, check_device, check_tensor, resolve_scale
from .._gpu import gpu_of
from .._library import cast_first_under_autocast, define_op
from .._no_gradients import refuse_backward_through_writes
from .._staging import readable, writing
from .._tiling import MAX_COUNT, round_up
from .formats import FP8, HALVES, V_PADDING, Groups
from .steps import steps_for
from .tensors import channels, check_head_dim, check_size, checked_rows, rows_of, shape_in

# What is left to do once the arguments have passed the checks that a fake makes too.
Work = Callable[[], None]
BLOCKS = (64, 128)
FLOATS = (*HALVES, torch.float32)


def _op(schema: str) -> Callable[[Callable[..., Work]], Callable[..., Work]]:
    def register(checked: Callable[..., Work]) -> Callable[..., Work]:
        def run(*arguments: Any) -> None:
            work = checked(*arguments)
            check_device(checked.__name__, arguments[0].device, gpu_of(arguments[0].device))
            work()

        def fake(*arguments: Any) -> None:
            checked(*arguments)

        op = define_op(f"{checked.__name__}({schema}, int tensor_layout) -> ()", run, fake)
        refuse_backward_through_writes(op)
        cast_first_under_autocast(op)
        return checked

    return register


@_op("Tensor input, Tensor(a!) output, Tensor(b!) scale, float sm_scale, int block_size")
def quant_per_block_int8_cuda(
    source: Tensor, output: Tensor, scale: Tensor, sm_scale: float, block: int, layout: int
) -> Work:
    return _to_int8(source, None, output, scale, sm_scale, block, block, layout)


@_op("Tensor input, Tensor mean, Tensor(a!) output, Tensor(b!) scale, int block_size")
def quant_per_block_int8_fuse_sub_mean_cuda(
    source: Tensor, mean: Tensor, output: Tensor, scale: Tensor, block: int, layout: int
) -> Work:
    return _to_int8(source, mean, output, scale, 1.0, block, block, layout)


@_op("Tensor input, Tensor(a!) output, Tensor(b!) scale, int block_size, int warp_block_size")
def quant_per_warp_int8_cuda(source: Tensor, output: Tensor, scale: Tensor, block: int, span: int, layout: int) -> Work:
    require_choice("warp_block_size", span, (16, 32))
    return _to_int8(source, None, output, scale, 1.0, block, span, layout)


@_op("Tensor input, Tensor mean, Tensor(a!) output")
def sub_mean_cuda(source: Tensor, mean: Tensor, output: Tensor, layout: int) -> Work:
    rows = _checked_input(source, mean, layout)
    check_tensor("output", output, [torch.float16], source, source.shape)

    def work() -> None:
        check_size("input", rows.shape)
        with writing({"output": output}, (source, mean)) as (out,):
            if out.numel() > 0:
                steps_for(source).to_float16(readable(rows), rows_of("", out, layout), channels(mean), None)

    return work


@_op("Tensor input, Tensor(a!) output")
def transpose_pad_permute_cuda(source: Tensor, output: Tensor, layout: int) -> Work:
    rows = _checked_input(source, None, layout)
    sequences, tokens, heads, head_dim = rows.shape
    padded = rows_of("output", output, layout).shape[3]
    check_tensor("output", output, [source.dtype], source, shape_in(layout, sequences, head_dim, heads, padded))
    _check_padding("output", padded, tokens)

    def work() -> None:
        check_size("output", (sequences, padded, heads, head_dim))
        with writing({"output": output}, [source]) as (out,):
            if out.numel() > 0:
                steps_for(source).transpose(readable(rows), rows_of("", out, layout))

    return work


@_op("Tensor input, Tensor(a!) output, Tensor(b!) scale, SymInt num_tokens, float scale_max")
def scale_fuse_quant_cuda(
    source: Tensor, output: Tensor, scale: Tensor, tokens: int, limit: float, layout: int
) -> Work:
    return _to_fp8(source, output, {"scale": scale}, tokens, limit, layout)


@_op("Tensor input, Tensor(a!) output, Tensor(b!) mean, Tensor(c!) scale, SymInt num_tokens, float scale_max")
def mean_scale_fuse_quant_cuda(
    source: Tensor, output: Tensor, mean: Tensor, scale: Tensor, tokens: int, limit: float, layout: int
) -> Work:
    return _to_fp8(source, output, {"scale": scale, "mean": mean}, tokens, limit, layout)


def check_scale_max(limit: float) -> None:
    if not FLOAT32.tiny <= limit <= FLOAT32.max:
        raise ValueError(f"scale_max is {limit}; it must be positive and finite, such as 448 or 2.25")


def _to_int8(
    source: Tensor,
    mean: Tensor | None,
    output: Tensor,
    scale: Tensor,
    sm_scale: float,
    block: int,
    span: int,
    layout: int,
) -> Work:
    require_choice("block_size", block, BLOCKS)
    rows, groups = _checked_input(source, mean, layout), Groups(span)
    sequences, tokens, heads, head_dim = rows.shape
    check_tensor("output", output, [torch.int8], source, source.shape)
    check_tensor("scale", scale, [torch.float32], source, (sequences, heads, groups.scales(tokens, block)))

    def work() -> None:
        check_size("input", rows.shape)
        factor = resolve_scale("sm_scale", sm_scale, head_dim)
        with writing({"output": output, "scale": scale}, (source, mean)) as (out, scales):
            if out.numel() > 0:
                out = rows_of("", out, layout)
                steps_for(source).to_int8(readable(rows), out, scales, groups, channels(mean), factor)

    return work


def _to_fp8(
    source: Tensor, output: Tensor, per_channel: dict[str, Tensor], tokens: int, limit: float, layout: int
) -> Work:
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

    def work() -> None:
        check_scale_max(limit)
        if max(padded, sequences * heads * head_dim) > MAX_COUNT:
            raise ValueError(f"input has shape {tuple(source.shape)}; at most {MAX_COUNT} channels and positions fit")
        with writing({"output": output, **per_channel}, [source]) as written:
            if tokens == 0 or output.numel() == 0:
                for tensor in written:
                    tensor.zero_()
            else:
                out, scale, mean = rows_of("", written[0], layout), written[1], next(iter(written[2:]), None)
                steps_for(source).transposed_to_fp8(readable(rows), out, mean, scale, tokens, limit)

    return work


def _checked_input(source: Tensor, mean: Tensor | None, layout: int) -> Tensor:
    rows = checked_rows("input", source, layout, source)
    sequences, _, heads, head_dim = rows.shape
    if mean is not None:
        check_tensor("mean", mean, FLOATS, source, (sequences, heads, head_dim))
    return rows


def _check_padding(name: str, padded: int, tokens: int) -> None:
    if padded < tokens or padded % V_PADDING != 0:
        wanted = f"a multiple of {V_PADDING}, at least {round_up(tokens, V_PADDING)}"
        raise ValueError(f"{name} has {padded} positions; for {tokens} tokens that must be {wanted}")

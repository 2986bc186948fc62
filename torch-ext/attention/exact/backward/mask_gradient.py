"""The launch that sums a floating mask's gradient."""

from __future__ import annotations

import math

import torch

from ...runtime.device import Gpu
from ...runtime.instances import ARCHS, CELL, FLOATS, MaskGradient
from ...runtime.operand import Operand, dtype_name
from ...runtime.program import Arguments, Program
from ...runtime.tiling import ceil_div
from ..arguments import check_count, divisor, float_kind
from ..call import Call
from ..masks.plan import scores, with_four_dims

# Two blocks share an SM, and a few rounds of them even out.
BLOCKS_PER_SM = 4
_DIMS = ("sequences", "heads", "queries", "keys")


def write_mask_gradient(program: Program, call: Call, args: Arguments, grad: Operand, gpu: Gpu) -> Operand:
    """Return the sums, which have one tile along a broadcast dimension. `args` are those of the kernel for Q."""
    grad, sizes = with_four_dims(grad), (*call.lse_shape, call.capacity)
    tiles = (*sizes[:2], *(ceil_div(size, CELL) for size in sizes[2:]))
    own = [count if size > 1 else 1 for count, size in zip(tiles, grad.shape)]
    shared = [count // kept for count, kept in zip(tiles, own)]
    check_count("tiles", max(math.prod(own), math.prod(shared)))
    share = ceil_div(math.prod(shared), ceil_div(BLOCKS_PER_SM * gpu.multiprocessors, math.prod(own)))
    parts = ceil_div(math.prod(shared), share)
    rows, columns = (min(size, count * CELL) for size, count in zip(sizes[2:], own[2:]))
    sums = new_sums(program, grad, (parts, *own[:2], rows, columns))
    work = {
        "own": dict(zip(_DIMS, map(divisor, own))),
        "shared": dict(zip(_DIMS, map(divisor, shared))),
        "shared_count": math.prod(shared),
        "share": share,
        "group": divisor(call.group),
        "sums": sums_arguments(sums),
        "blocks": parts * math.prod(own),
    }
    kernel = MaskGradient(ARCHS[gpu.capability.major], dtype_name(call.q.dtype))
    program.launch(kernel.name, {"work": work, "args": args})
    return sums


def new_sums(program: Program, grad: Operand, shape: tuple[int, ...]) -> Operand:
    """`shape` starts with the parts. If nothing is left to add up, the sums are `grad` itself."""
    is_final = shape == (1, *grad.shape) and dtype_name(grad.dtype) in FLOATS
    return grad.unsqueeze(0) if is_final else program.new(shape, torch.float32)


def sums_arguments(sums: Operand) -> Arguments:
    """Make the kernels' `Sums`."""
    place = {"place": scores(sums.squeeze(0)), "part_stride": sums.byte_strides()[0]}
    return {**place, "kind": float_kind(sums), "rows": sums.shape[3], "columns": sums.shape[4]}

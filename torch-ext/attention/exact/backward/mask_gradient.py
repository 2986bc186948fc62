"""The launch that sums a floating mask's gradient."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ...runtime.device import Gpu
from ...runtime.instances import ARCHS, CELL, FLOATS, MaskGradient
from ...runtime.operand import Operand, dtype_name
from ...runtime.program import Arguments, Program
from ...runtime.tiling import ceil_div
from ..arguments import check_count, divisor
from ..call import Call
from ..masks.plan import scores, with_four_dims

# Two blocks share an SM, and a few rounds of them even out.
BLOCKS_PER_SM = 4
_DIMS = ("sequences", "heads", "queries", "keys")


def write_mask_gradient(program: Program, call: Call, args: Arguments, grad: Operand, gpu: Gpu) -> None:
    """`args` are those of the kernel for Q, which has run. Along a broadcast dimension, one tile is left to add up."""
    grad, sizes = with_four_dims(grad), (*call.lse_shape, call.capacity)
    tiles = (*sizes[:2], *(ceil_div(size, CELL) for size in sizes[2:]))
    own = [count if size > 1 else 1 for count, size in zip(tiles, grad.shape)]
    shared = [count // kept for count, kept in zip(tiles, own)]
    check_count("tiles", max(math.prod(own), math.prod(shared)))
    share = ceil_div(math.prod(shared), ceil_div(BLOCKS_PER_SM * gpu.multiprocessors, math.prod(own)))
    parts = ceil_div(math.prod(shared), share)
    rows, columns = (min(size, count * CELL) for size, count in zip(sizes[2:], own[2:]))
    work = {
        "own": dict(zip(_DIMS, map(divisor, own))),
        "shared": dict(zip(_DIMS, map(divisor, shared))),
        "shared_count": math.prod(shared),
        "share": share,
        "group": divisor(call.group),
        "sums": new_sums(program, grad, (parts, *own[:2], rows, columns)),
        "blocks": parts * math.prod(own),
    }
    kernel = MaskGradient(ARCHS[gpu.capability.major], dtype_name(call.q.dtype))
    program.launch(kernel.name, {"work": work, "args": args})


def new_sums(program: Program, grad: Operand, shape: tuple[int, ...]) -> Arguments:
    """Return the kernels' `Sums`. `shape` starts with the parts. If nothing is left to add up, they are `grad`."""
    sums = grad.unsqueeze(0)
    if shape != sums.shape or dtype_name(grad.dtype) not in FLOATS:
        sums = program.new(shape, torch.float32)
        program.call_last(_add_up, grad, sums)
    place = {"place": scores(sums.squeeze(0)), "part_stride": sums.byte_strides()[0]}
    return {**place, "kind": FLOATS.index(dtype_name(sums.dtype)), "rows": shape[3], "columns": shape[4]}


def _add_up(grad: Tensor, sums: Tensor) -> None:
    grad.copy_(sums.sum_to_size(1, *grad.shape)[0])

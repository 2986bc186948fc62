"""What Hopper's float32 backward kernels need: the inputs as triples, and for wide heads the teams' memory."""

from __future__ import annotations

import math

import torch

from ...runtime.device import Gpu
from ...runtime.instances import TRIPLE, TRIPLE_COLUMNS, SplitRows, TeamBackward
from ...runtime.operand import Operand
from ...runtime.program import Arguments, Program
from ...runtime.tiling import ceil_div
from ..arguments import check_count, divisor, view
from ..call import Call

# As in cute_kernels/backward/split_rows.py.
BLOCK_SLICES, BLOCKS_PER_SM = 32, 8
# As in cute_kernels/backward/board.py.
TEAM_WARPS, STEP_ROWS = 8, 64


def write_triples(program: Program, inputs: dict[str, Operand], gpu: Gpu) -> Arguments:
    """Return the kernels' `Triples`."""
    sources: dict[str, Arguments] = {}
    triples = {}
    for name, x in inputs.items():
        *outer, length, heads, columns = x.shape
        slices = ceil_div(columns, TRIPLE_COLUMNS)
        target = program.scratch((*outer, length, heads, slices * TRIPLE * TRIPLE_COLUMNS), torch.bfloat16)
        sizes = {"slices": divisor(slices), "heads": divisor(heads), "length": divisor(length)}
        sources[name] = {"view": view(x), "target": target, **sizes, "items": math.prod(x.shape[:-1]) * slices}
        triples[name] = view(target)
    items = max(x["items"] for x in sources.values())
    check_count("rows in all heads", items)
    blocks = min(ceil_div(items, BLOCK_SLICES), BLOCKS_PER_SM * gpu.multiprocessors)
    program.launch(SplitRows("9.0a").name, {**sources, "blocks": blocks})
    return triples


def team_size(call: Call) -> int:
    return ceil_div(max(call.q.shape[-1], call.v.shape[-1]), TRIPLE_COLUMNS)


def write_teams(program: Program, call: Call, gpu: Gpu) -> Arguments:
    """Return the kernels' `Teams`."""
    size = team_size(call)
    count = gpu.multiprocessors // size
    boards = program.scratch((count, 2, size, 2, TeamBackward.tile_rows, STEP_ROWS), torch.float32)
    counters = program.zero(program.scratch((2, count, TEAM_WARPS), torch.int32))
    return {"count": count, "size": size, "boards": boards, "counters": counters}

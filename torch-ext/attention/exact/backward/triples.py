"""The launch that splits float32 inputs for Hopper's backward kernels."""

from __future__ import annotations

import math

import torch

from ...runtime.device import Gpu
from ...runtime.instances import TRIPLE, TRIPLE_COLUMNS, SplitRows
from ...runtime.operand import Operand
from ...runtime.program import Arguments, Program
from ...runtime.tiling import ceil_div
from ..arguments import check_count, divisor, view

# As in cute_kernels/backward/split_rows.py.
BLOCK_SLICES, BLOCKS_PER_SM = 32, 8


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

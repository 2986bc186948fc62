"""Where the kernels write the gradients of Q, K and V, and what then completes those and a mask's."""

from __future__ import annotations

import math
from itertools import dropwhile
from typing import NamedTuple

from torch import Tensor

from ...runtime.device import Gpu
from ...runtime.instances import ARCHS, FLOATS, CompleteGradients
from ...runtime.operand import Operand, dtype_name
from ...runtime.program import Arguments, Program
from ...runtime.staging import writable
from ...runtime.tiling import MAX_COUNT, ceil_div
from ..arguments import check_count, divisor, float_kind, view
from ..call import Call
from ..masks.plan import with_four_dims

# As in cute_kernels/backward/complete.py.
BLOCK_ROWS, BLOCK_THREADS, BLOCKS_PER_SM = 16, 256, 8
# A thread adds a mask's parts in turn.
MAX_MASK_PARTS = 1024


class Target(NamedTuple):
    whole: Operand  # the gradient, or a buffer with padded rows for it
    written: Operand  # the same, or its parts

    @staticmethod
    def of(program: Program, grad: Operand, parts: int) -> Target:
        whole = writable(program, grad)
        *outer, heads, columns = whole.shape
        return Target(whole, whole if parts == 1 else program.scratch((*outer, heads * parts, columns), grad.dtype))

    @property
    def parts(self) -> int:
        """The kernel takes 0 for none."""
        return 0 if self.written is self.whole else self.written.shape[-2] // self.whole.shape[-2]


def mask_parts(program: Program, grad: Operand | None, sums: Operand | None) -> Arguments | None:
    """Return the kernel's `MaskParts` if it can add them up. For other broadcasts, torch's sum does."""
    if grad is None or sums is None or sums.slot == grad.slot:
        return None
    kept, parts = tuple(dropwhile(lambda size: size == 1, grad.shape)), sums.numel() // grad.numel()
    lie_in_a_row = sums.shape[len(sums.shape) - len(kept) :] == kept
    if not lie_in_a_row or parts > MAX_MASK_PARTS or grad.numel() > MAX_COUNT or dtype_name(grad.dtype) not in FLOATS:
        program.call_last(_add_up, with_four_dims(grad), sums)
        return None
    kind = float_kind(grad)
    return {"target": grad, "kind": kind, "source": sums, "parts": parts, "count": grad.numel()}


def _add_up(grad: Tensor, sums: Tensor) -> None:
    grad.copy_(sums.sum_to_size(1, *grad.shape)[0])


def complete(
    program: Program, call: Call, targets: list[Target], mask: Arguments | None, args: Arguments, gpu: Gpu
) -> None:
    """Add a launch if there are parts, or rows outside the offsets, which no block writes."""
    grads: dict[str, Arguments | None] = dict.fromkeys("qkv")
    items = ceil_div(mask["count"], BLOCK_THREADS // BLOCK_ROWS) if mask else 0
    for name, target, side in zip("qkv", targets, ("queries", "keys", "keys")):
        if target.parts or call.varlen:
            *outer, heads, _ = target.whole.shape
            sizes = {"heads": divisor(heads), "length": divisor(outer[-1]), "rows": math.prod(outer)}
            places = {"target": view(target.whole), "source": view(target.written), "side": args[side]}
            grads[name], items = {**places, **sizes, "parts": target.parts}, max(items, math.prod(outer) * heads)
    if items:
        check_count("rows in all heads", items)
        blocks = min(ceil_div(items, BLOCK_ROWS), BLOCKS_PER_SM * gpu.multiprocessors)
        others = {"kind": float_kind(call.q), "sequences": call.sequences, "blocks": blocks}
        program.launch(CompleteGradients(ARCHS[gpu.capability.major]).name, {**grads, "mask": mask, **others})

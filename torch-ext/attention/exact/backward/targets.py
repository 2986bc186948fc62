"""Where the kernels write the gradients of Q, K and V, and what then completes those."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...runtime.device import Gpu
from ...runtime.instances import ARCHS, FLOATS, CompleteGradients
from ...runtime.operand import Operand, dtype_name
from ...runtime.program import Arguments, Program
from ...runtime.staging import writable
from ...runtime.tiling import ceil_div
from ..arguments import check_count, divisor, view
from ..call import Call

# As in cute_kernels/backward/complete.py.
BLOCK_ROWS, BLOCKS_PER_SM = 16, 8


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


def complete(program: Program, call: Call, targets: list[Target], args: Arguments, gpu: Gpu) -> None:
    """Add a launch if there are parts, or rows outside the offsets, which no block writes."""
    grads: dict[str, Arguments | None] = dict.fromkeys("qkv")
    items = 0
    for name, target, side in zip("qkv", targets, ("queries", "keys", "keys")):
        if target.parts or call.varlen:
            *outer, heads, _ = target.whole.shape
            sizes = {"heads": divisor(heads), "length": divisor(outer[-1]), "rows": math.prod(outer)}
            places = {"target": view(target.whole), "source": view(target.written), "side": args[side]}
            grads[name], items = {**places, **sizes, "parts": target.parts}, max(items, math.prod(outer) * heads)
    if items:
        check_count("rows in all heads", items)
        blocks = min(ceil_div(items, BLOCK_ROWS), BLOCKS_PER_SM * gpu.multiprocessors)
        others = {"kind": FLOATS.index(dtype_name(call.q.dtype)), "sequences": call.sequences, "blocks": blocks}
        program.launch(CompleteGradients(ARCHS[gpu.capability.major]).name, {**grads, **others})

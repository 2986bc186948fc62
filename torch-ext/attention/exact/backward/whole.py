"""The one launch for sequences that fit a tile."""

from __future__ import annotations

from ...runtime.device import Gpu
from ...runtime.instances import WholeBackward
from ...runtime.operand import Operand
from ...runtime.program import Arguments, Program
from ...runtime.tiling import ceil_div
from ..arguments import check_count
from ..call import Call
from ..masks.plan import with_four_dims
from .mask_gradient import new_sums, sums_arguments


def write_whole(
    program: Program, call: Call, instance: WholeBackward, args: Arguments, grad_mask: Operand | None, gpu: Gpu
) -> Operand | None:
    """Return the sums of the mask's gradient. All blocks run at once, unless there are more heads than that allows."""
    share = ceil_div(call.sequences, max(gpu.resident_blocks(instance) * gpu.multiprocessors // call.heads, 1))
    parts, sums, sums_each = ceil_div(call.sequences, share), None, False
    check_count("tiles", max(parts * call.heads, call.sequences))
    if grad_mask is not None:
        grad_mask = with_four_dims(grad_mask)
        sums_each = grad_mask.shape[0] > 1
        shape = (1, call.sequences if sums_each else parts, call.heads, call.queries, call.capacity)
        sums = new_sums(program, grad_mask, shape)
    work = {"share": share, "sums": sums and sums_arguments(sums), "sums_each": sums_each, "blocks": parts * call.heads}
    program.launch(instance.name, {"work": work, "args": args})
    return sums

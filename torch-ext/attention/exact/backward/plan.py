"""A backward pass as a program."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ...runtime.device import Gpu
from ...runtime.instances import BackwardInstance, Float32Backward, FusedBackward, TeamBackward, WholeBackward
from ...runtime.operand import Operand
from ...runtime.program import Arguments, Program
from ...runtime.staging import contiguous, readable
from ...runtime.tiling import ceil_div
from ..arguments import check_count, divisor, dropout, lse_view, slope_stride, view, window
from ..call import Call
from ..masks.plan import MaskReading, skips_tiles
from ..plan import kernel_family, new_like
from ..ragged.pieces import clear_unused_keys, cut, in_a_run, lse_in_a_run
from . import reference
from .call import BackwardCall, Gradients
from .choice import BackwardPlan, choose_backward, most_blocks, sums_columns
from .mask_gradient import write_mask_gradient
from .sizes import batch_size, slots
from .targets import Target, complete, mask_parts
from .triples import write_teams, write_triples
from .whole import write_whole

# As in cute_kernels/backward/arguments.py.
ROW_STATS_FLOATS = 4
# As in cute_kernels/backward/fused/scratch.py.
SCANNING_BLOCKS = 128


def plan_backward(program: Program, *fields: Any) -> tuple[Operand | None, ...]:
    """Plan a `BackwardCall`, which returns its `Gradients`."""
    backward = BackwardCall.join(fields).by_rows()
    program.leave_free(backward.forward.sm_margin)
    call, gpu = backward.forward, program.gpu
    family = kernel_family(call.strategy, call.q.device, gpu)
    call.resolved_scale()
    q, k, v = (new_like(program, x, x.shape, call.heads_first, x.dtype) for x in call[:3])
    mask, sinks = (
        x and program.new(x.shape, x.dtype) for x in (call.mask if backward.mask_gradient else None, call.sinks)
    )
    grads = Gradients(q, k, v, mask, sinks)
    if family is None or gpu is None or 0 in (*call.q.shape, *call.k.shape, call.sequences):
        program.call(reference.differentiate, backward, grads)
    elif call.has_pieces:
        if call.seqused_k is not None:
            program.call_last(clear_unused_keys, k, v, call.seqused_k, call.cu_seqlens_k)
        _write(program, *_in_pieces(program, backward, grads), family, gpu)
    else:
        _write(program, backward, grads, family, gpu)
    return (*(x.transpose(1, 2) if call.heads_first else x for x in (q, k, v)), mask, sinks)


def _in_pieces(program: Program, backward: BackwardCall, grads: Gradients) -> tuple[BackwardCall, Gradients]:
    given = backward.forward
    call, pieces = cut(program, given, covers_keys=True)
    k, v, grad_out, out, *own = (
        in_a_run(program, x) for x in (*given[1:3], backward.grad_out, backward.out, *grads[:3])
    )
    grad_lse, lse = (x and lse_in_a_run(program, x, given) for x in (backward.grad_lse, backward.lse))
    call = call._replace(k=k, v=v, cu_seqlens_k=pieces.first_keys)
    return BackwardCall(grad_out, grad_lse, out, lse, False, backward.partial, call), Gradients._make(
        (*own, *grads[3:])
    )


def _write(program: Program, backward: BackwardCall, grads: Gradients, family: str, gpu: Gpu) -> None:
    given = backward.forward
    q, k, v, out, grad_out = (readable(program, x) for x in (*given[:3], backward.out, backward.grad_out))
    offsets = {name: contiguous(program, x) for name, x in given.indices.items()}
    call = given._replace(q=q, k=k, v=v, scale=given.resolved_scale(), **offsets)
    plan = choose_backward(call, family, gpu, backward.mask_gradient, backward.partial)
    lse, grad_lse = contiguous(program, backward.lse), contiguous(program, backward.grad_lse)
    mask = None
    if call.has_mask:
        with_table = skips_tiles(call, backward=True)
        mask = MaskReading(program, call, with_table, bool(plan.fused), by_keys=True, shifts_rows=not backward.partial)
    cuts = plan.parts * plan.shares
    targets = [Target.of(program, grad, parts) for grad, parts in zip(grads, (1, cuts, cuts))]
    inputs = {"q": q, "k": k, "v": v, "grad_out": grad_out}
    args = {
        **{name: view(x) for name, x in inputs.items()},
        "out": view(out),
        "lse": lse_view(lse, call),
        "grad_lse": grad_lse,
        "sinks": contiguous(program, call.sinks, torch.float32),
        "slopes": contiguous(program, call.alibi_slopes, torch.float32),
        "slope_stride": slope_stride(call),
        "row_stats": _row_stats(program, call, lse, grad_lse, grads.sinks),
        **{f"grad_{name}": view(target.written) for name, target in zip("qkv", targets)},
        "large_lse": program.scratch((1,), torch.int32) if plan.fused else None,
        "sequences": call.sequences,
        "heads": call.heads,
        "group": call.group // plan.parts,
        "parts": plan.parts,
        "shares": divisor(plan.shares),
        **window(call),
        "top_left": call.top_left,
        "partial": backward.partial,
        "mask": mask and mask.arguments,
        "dropout": dropout(call),
        "scale": call.scale,
        "softcap": call.softcap or 0.0,
    }
    if isinstance(plan.deterministic, WholeBackward):
        args |= _lists(None, plan.deterministic, 1) | _sides(call, plan, plan.deterministic, gpu)
        sums = write_whole(program, call, plan.deterministic, args, grads.mask, gpu)
    else:
        args = _write_tiled(program, call, plan, mask, inputs, args, gpu)
        sums = grads.mask and write_mask_gradient(program, call, args, grads.mask, gpu)
    complete(program, call, targets, mask_parts(program, grads.mask, sums), args, gpu)


def _write_tiled(
    program: Program,
    call: Call,
    plan: BackwardPlan,
    mask: MaskReading | None,
    inputs: dict[str, Operand],
    args: Arguments,
    gpu: Gpu,
) -> Arguments:
    """Return the arguments of the deterministic kernels."""
    instance, fused = plan.deterministic, plan.fused
    needs_values = program.scratch((1,), torch.int32) if fused and call.has_mask_values else None
    # Kernels with the same tiles share their lists.
    list_tiles = mask and cache(partial(mask.list_tiles, needs_values=needs_values))
    lists = _lists(list_tiles, instance, args["group"])
    if fused:
        own = args | _lists(list_tiles, fused, args["group"]) | _sides(call, plan, fused, gpu)
        program.launch(
            fused.name, {**_fused(program, call, fused, plan, gpu), "needs_values": needs_values, "args": own}
        )
    args = args | lists | _sides(call, plan, instance, gpu)
    own = {"triples": write_triples(program, inputs, gpu)} if isinstance(instance, Float32Backward) else {}
    if isinstance(instance, TeamBackward):
        own["teams"] = write_teams(program, call, gpu)
    program.launch(instance.name, {**own, "args": args})
    return args


def _lists(list_tiles: Any, instance: BackwardInstance, group: int) -> Arguments:
    names = {"q": "query_lists", "kv": "key_lists", "k": "key_lists", "v": "value_lists"}
    lists = dict.fromkeys(names.values())
    for gradients in instance.kernels if list_tiles else ():
        sizes, by_keys = (instance.tile_rows, instance.step_rows(gradients)), gradients != "q"
        lists[names[gradients]] = list_tiles(*sizes, by_keys=by_keys, members=group if by_keys else 1)
    return lists


def _row_stats(
    program: Program, call: Call, lse: Operand, grad_lse: Operand | None, grad_sinks: Operand | None
) -> Operand:
    """The last of each query's floats is its term of the sink's gradient."""
    shape = (*lse.shape, ROW_STATS_FLOATS)
    if grad_sinks is None:
        return program.scratch(shape, torch.float32)
    stats = program.new(shape, torch.float32)
    terms = stats.narrow(-1, ROW_STATS_FLOATS - 1, 1).squeeze(len(lse.shape))
    if call.varlen:
        program.call(_start_sink_terms, terms, lse, grad_lse)
    program.call_last(_sum_sink_terms, grad_sinks, terms)
    return stats


def _start_sink_terms(terms: Tensor, lse: Tensor, grad_lse: Tensor | None) -> None:
    """The kernels leave out the rows outside the offsets, whose lse is the sink itself."""
    terms.zero_() if grad_lse is None else terms.copy_(grad_lse.masked_fill(lse == -torch.inf, 0))


def _sum_sink_terms(grad_sinks: Tensor, terms: Tensor) -> None:
    grad_sinks.copy_(terms.sum((0, 2) if terms.dim() == 3 else 1))


def _fused(program: Program, call: Call, instance: FusedBackward, plan: BackwardPlan, gpu: Gpu) -> Arguments:
    batch, grad_heads = batch_size(call), call.heads // call.group * plan.parts
    key_tiles = slots(call, call.capacity, instance.tile_rows) // batch * plan.shares
    head_slots = slots(call, call.queries, instance.step_queries) // batch
    count, own_slots = batch * grad_heads, call.heads // grad_heads * head_slots
    rows = own_slots * instance.step_queries
    words = {
        "terms": 2 * count * rows,
        "places": 4 * count * own_slots,
        "targets": 4 * count * own_slots,
        "sums": sums_columns(instance) * plan.held * rows,
        "tile_counter": 1,
        "slot_counter": 1,
        "progress": 2 * count,
        "flags": SCANNING_BLOCKS,
    }
    batch_heads = {
        "total": count,
        "held": divisor(plan.held),
        "prepared": plan.prepared,
        "heads": grad_heads,
        "key_tiles": key_tiles,
        "head_slots": head_slots,
        "slots": divisor(own_slots),
    }
    scratch = {name: program.scratch((size,), torch.float32) for name, size in words.items()}
    grid = {"workers": min(gpu.multiprocessors, count * key_tiles), "l2_group": plan.l2_group}
    return {"grid": grid, "scratch": {**scratch, "batch_heads": batch_heads}}


def _sides(call: Call, plan: BackwardPlan, instance: BackwardInstance, gpu: Gpu) -> Arguments:
    sides, slot_queries = {}, instance.step_queries if instance is plan.fused else instance.tile_rows
    for name, offsets, rows, tile_rows in (
        ("queries", call.cu_seqlens_q, call.queries, slot_queries),
        ("keys", call.cu_seqlens_k, call.capacity, instance.tile_rows),
    ):
        blocks = most_blocks(call, plan, name == "keys", gpu)
        sides[name] = {"offsets": offsets, "rows": rows, "slots": slots(call, rows, tile_rows), "most_blocks": blocks}
        check_count("rows", rows)
        check_count("tiles", sides[name]["slots"] * call.heads)
        check_count("steps", call.heads * ceil_div(rows, instance.step_queries))
    return sides

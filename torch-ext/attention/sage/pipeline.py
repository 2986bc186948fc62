"""The quantized steps of a call: a pass over K and two over V, then attention, which quantizes Q on the way.

With a guard, a screen comes before the last pass, and the exact kernel last.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..exact import reference
from ..exact.call import Call
from ..exact.dense.plan import choose_dense
from ..exact.masks.plan import MaskReading
from ..exact.ragged.choice import undivided
from ..exact.ragged.plan import RaggedPlan
from ..exact.ragged.shape import shape_of
from ..runtime.operand import Operand
from ..runtime.program import Program
from ..runtime.staging import readable, writable
from ..runtime.tiling import round_up
from . import formats
from .formats import Arithmetic, Groups, Guard, Operands, Packing, Statistics, key_groups, slots
from .masks import mask_arguments
from .steps import steps_for

# Q's scales cost nothing to keep, so "per thread" gives each row its own.
EACH_ROW, EACH_WARP = Groups(8, 8), Groups(16)


class Recipe(NamedTuple):
    arithmetic: Arithmetic
    head_dim: int  # once padded
    per_thread: bool
    smooth_k: bool
    smooth_v: bool
    small_mean: float  # see `Steps.summarize`
    exact_family: str | None  # of the kernels for what the guard refuses; None for no guard

    def write(self, program: Program, given: Call, lse: Operand | None, quantized: Operand | None) -> None:
        """The call is the exact one, with an `out`. Its tensors are 4-D even with offsets, and not empty."""
        q, k, v = (readable(program, x) for x in given[:3])
        call = given._replace(q=q, k=k, v=v, scale=given.resolved_scale(), out=writable(program, given.out))
        if self.exact_family is None:
            self._write_steps(program, call, lse, None)
            return
        # The ragged mma.sync kernel takes a group of heads in one tile, so they share a verdict.
        count = 1 + call.sequences * (q if self.exact_family == "sm90" or call.has_mask else k).shape[2]
        verdicts = (program.scratch if quantized is None else program.new)((count,), torch.int32)
        gpu, mask, reading = program.gpu, call if call.has_mask else None, None
        if gpu is not None and call.has_mask:
            reading = MaskReading(program, call, with_table=True, with_bits=True)
            mask = mask_arguments(program, call, reading, self.arithmetic.key_block)  # type: ignore[assignment]
        self._write_steps(program, call, lse, verdicts, mask)

        # The exact kernels read the verdicts themselves, so the host never waits.
        call = as_exact_takes_it(call)
        if gpu is None:
            program.call(_recompute_flagged, call, call.out, lse, verdicts)
        elif call.has_mask:
            choose_dense(call, self.exact_family, gpu).write(program, call, call.out, lse, verdicts, reading)
        else:
            plan = RaggedPlan(shape := shape_of(call), undivided(shape, self.exact_family, gpu), gpu)
            plan.write(program, call, call.out, lse, verdicts)
        if quantized is not None:
            program.call(_find_quantized, quantized, verdicts)

    def _write_steps(
        self, program: Program, call: Call, lse: Operand | None, verdicts: Operand | None, mask: Any = None
    ) -> None:
        arithmetic, head_dim, steps = self.arithmetic, self.head_dim, steps_for(program)
        q, k, v, sequences, key_offsets = call.q, call.k, call.v, call.sequences, call.cu_seqlens_k
        batch, keys, heads, _ = k.shape
        tiles = slots(k, key_offsets, formats.QUANTIZED_ROWS)
        stored = keys if key_offsets is None else tiles * formats.QUANTIZED_ROWS

        def floats(*shape: int) -> Operand:
            return program.scratch(shape, torch.float32)

        def per_channel(wanted: bool) -> Operand | None:
            return floats(sequences, heads, head_dim) if wanted else None

        def by_head(rows: int, columns: int, dtype: torch.dtype) -> Operand:
            return program.scratch((batch, heads, rows, columns), dtype).transpose(1, 2)

        # float16 holds float16, and float32 any sum of it. All else is scaled into range.
        scales_v = arithmetic[:2] != ("fp16", "fp32") or v.dtype != torch.float16 or self.smooth_v
        reads_v = scales_v or verdicts is not None
        energy = floats(sequences, heads, 2) if self.smooth_v or verdicts is not None else None
        of_v = Statistics(v, per_channel(self.smooth_v), per_channel(reads_v), energy)

        groups, guard = key_groups(arithmetic.key_block, self.per_thread), None
        if verdicts is not None:
            guard = Guard(verdicts, floats(verdicts.shape[0] - 1, 4), floats(tiles, heads, 2), energy)
        operands = Operands(
            *(arithmetic, q, by_head(stored, head_dim, torch.int8), v, call.out, lse),
            q_scale=None,
            k_scale=floats(batch, heads, groups.scales(stored, groups.span)),
            q_groups=EACH_ROW if self.per_thread else EACH_WARP,
            v_scale=of_v.scale if scales_v else None,
            v_mean=of_v.mean,
            k_mean=per_channel(self.smooth_k),
            causal=call.causal,
            scale=call.resolved_scale(),
            natural_lse=True,
            packing=Packing(call.cu_seqlens_q, key_offsets, keys) if call.varlen else None,
            counter=program.scratch((1,), torch.int32) if arithmetic.wgmma else None,
            guard=guard,
            mask=mask,
        )
        steps.quantize_keys(k, operands)
        if reads_v:
            steps.summarize(of_v, arithmetic.value_limit, self.small_mean, key_offsets, True)
        # Only now, so that it reuses the statistics' scratch memory.
        if arithmetic.fp8:
            operands = operands._replace(v=by_head(head_dim, round_up(stored, formats.V_PADDING), formats.FP8))
        elif scales_v or v.shape[3] != head_dim:
            operands = operands._replace(v=by_head(keys, head_dim, torch.float16))
        if guard is not None:
            steps.screen(operands)
        if operands.v is not v:
            steps.quantize_values(v, operands)
        steps.attend(operands)


def as_exact_takes_it(call: Call) -> Call:
    """With offsets, exact attention's tensors have no batch."""
    if not call.varlen:
        return call
    return call.with_inputs(*(x.squeeze(0) for x in call[:3]))._replace(out=call.out.squeeze(0))


def _find_quantized(quantized: Tensor, verdicts: Tensor) -> None:
    """Heads that share a verdict lie side by side."""
    quantized.view(len(verdicts) - 1, -1).copy_(((verdicts[1:] == 0) & (verdicts[0] >= 0))[:, None])


def _recompute_flagged(call: Call, out: Tensor, lse: Tensor | None, verdicts: Tensor) -> None:
    quantized = out.new_empty((len(out), call.heads), dtype=torch.bool)
    _find_quantized(quantized, verdicts)
    if quantized.all():
        return
    exact, exact_lse = torch.empty_like(out), out.new_empty(call.lse_shape, dtype=torch.float32)
    reference.attend(call, exact, exact_lse)
    out.copy_(torch.where(quantized[:, None, :, None], out, exact))
    if lse is not None:
        lse.copy_(torch.where(quantized[..., None], lse, exact_lse))

"""A plan of the MLA kernels, and their arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..exact.call import E4M3
from ..runtime.device import DTYPE_CODES
from ..runtime.operand import Operand
from ..runtime.program import Arguments, Program
from ..runtime.staging import contiguous, readable
from .call import LATENT, Call

# `Format` and `Logarithm` of csrc/mla/params.cuh.
SIXTEEN_BITS, E4M3_ROWS, RECORDS_576, RECORDS_512 = range(4)
BASE_2, NATURAL, FLASH_MLA = range(3)
# The sizes of `Counts`, `Work` and `Split` in csrc/mla/params.cuh.
COUNTS_BYTES, WORK_BYTES, SPLIT_BYTES = 16, 32, 16


class Extras(NamedTuple):
    """What FlashMLA's and the top-k functions add to a `Call`. Their lse is (sequences, heads, tokens)."""

    logarithm: int = BASE_2
    max_scores: Operand | None = None
    counter: Operand | None = None  # zeroed by the launch that listed the keys
    # With these, the call's cache only gives the sizes.
    records: Arguments | None = None
    extra_records: Arguments | None = None


NO_EXTRAS = Extras()


class Plan(NamedTuple):
    kernel: str
    tile_rows: int
    blocks: int  # that run at once; a pair counts as one
    slots: int  # each holds a tile or nothing
    part_rows: int
    max_parts: int = 0
    # If parts are not left to a schedule, so many slots have as many each.
    split_slots: int = 0

    def write(self, program: Program, call: Call, out: Operand, lse: Operand, extras: Extras = NO_EXTRAS) -> None:
        (tokens, heads, latent_columns), (pages, page_size, rope_columns) = call.q_nope.shape, call.kpe_cache.shape
        q_nope, latent = readable(program, call.q_nope), readable(program, call.ckv_cache)
        q_pe, rope = (
            (readable(program, call.q_pe), readable(program, call.kpe_cache)) if rope_columns else (q_nope, latent)
        )
        lse_tokens = lse.shape[2] if len(lse.shape) == 3 else 1
        rows, scheduled = self.max_parts * self.part_rows, self.max_parts > 0 and not self.split_slots
        scratch_bytes = {
            "counts": scheduled * COUNTS_BYTES,
            "work_items": scheduled * (self.slots + self.max_parts) * WORK_BYTES,
            "splits": scheduled * max(self.max_parts // 2, 1) * SPLIT_BYTES,
            "part_out": rows * LATENT * 4,
            "part_totals": rows * 8,
        }
        arguments = {
            "q_latent": _by_token(q_nope),
            "q_rope": _by_token(q_pe),
            "out": _by_token(out),
            "latent": _by_page(latent),
            "rope": _by_page(rope),
            "latent_columns": latent_columns,
            "rope_columns": rope_columns,
            "format": cache_format(call, extras),
            "latent_descale": call.ckv_descale,
            "rope_descale": call.kpe_descale,
            "records": extras.records,
            "extra_records": extras.extra_records,
            "sinks": contiguous(program, call.sinks, torch.float32),
            "statistics": {
                "lse": lse,
                "max_scores": extras.max_scores,
                "heads": lse.strides[0] // lse_tokens if lse.shape[0] > 1 else heads,
                "tokens": divisor(lse_tokens),
                "logarithm": extras.logarithm,
            },
            **{name: contiguous(program, x) for name, x in zip(call._fields[4:8], call[4:8])},
            "requests": call.requests,
            "tokens": tokens,
            "index_count": call.kv_indices.numel(),
            "request_tokens": call.request_tokens,
            "table_width": call.kv_indices.shape[-1],
            "listed": extras.counter is not None,
            "pages": pages,
            "heads": divisor(heads),
            "page_size": divisor(page_size),
            "causal": call.causal,
            "dtype": DTYPE_CODES[q_nope.dtype],
            "tile_rows": self.tile_rows,
            "slots": self.slots,
            "blocks": self.blocks,
            "taken": program.scratch((1,), torch.int32) if scheduled else extras.counter,
            "split_slots": self.split_slots,
            "slot_parts": self.max_parts // max(self.split_slots, 1),
            **{name: program.scratch((x,), torch.uint8) if x else None for name, x in scratch_bytes.items()},
            "max_parts": self.max_parts,
            "part_rows": self.part_rows,
            "scale": call.resolved_scale(),
        }
        program.launch(f"mla_{self.kernel}", arguments)


def cache_format(call: Call, extras: Extras) -> int:
    if extras.records:
        return RECORDS_576 if call.q_pe.shape[2] else RECORDS_512
    return E4M3_ROWS if call.ckv_cache.dtype == E4M3 else SIXTEEN_BITS


def divisor(value: int) -> Arguments:
    """Make a `Divisor` of csrc/common/divisor.cuh."""
    shift = (value - 1).bit_length()
    return {"value": value, "multiplier": 2 ** (31 + shift) // value + 1, "shift": shift}


def view(operand: Operand, byte_strides: Sequence[int] | None = None) -> Arguments:
    """Make a `View` of csrc/common/tensors.cuh."""
    strides = zip(("sequence_stride", "row_stride", "head_stride"), byte_strides or operand.byte_strides())
    return {"data": operand, **dict(strides)}


def _by_token(operand: Operand) -> Arguments:
    token, head, _ = operand.byte_strides()
    return view(operand, (0, token, head))


def _by_page(operand: Operand) -> Arguments:
    page, key, _ = operand.byte_strides()
    return view(operand, (page, key, 0))

"""The `Batch` of cute_kernels/ragged/batch.py, which says where each sequence lies."""

from __future__ import annotations

from ...runtime.operand import Operand
from ...runtime.program import Arguments, Program
from ...runtime.staging import copied
from ...runtime.tiling import MAX_COUNT
from ..arguments import divisor, window
from ..call import Call


def with_dense_indices(program: Program, call: Call) -> Call:
    """Copy each index tensor whose last dimension has gaps."""
    if not call.is_indexed:
        return call
    copies = {name: copied(program, x) for name, x in call.indices.items() if x.strides[-1] != 1}
    return call._replace(**copies) if copies else call  # type: ignore[arg-type]


def batch(call: Call) -> Arguments:
    table, shape = call.block_table, call.k.shape
    return {
        "query_offsets": call.cu_seqlens_q,
        "key_offsets": call.cu_seqlens_k,
        "lengths": call.cache_seqlens,
        "left_pads": call.cache_leftpad,
        "slots": call.cache_batch_idx,
        "table": table,
        "table_stride": 0 if table is None else table.strides[0],
        "sequences": call.sequences,
        "queries": call.queries,
        "capacity": call.capacity,
        "stored": shape[0] if len(shape) == 4 else 1,
        "slot_count": call.slot_count,
        "appended": call.appended,
        "top_left": call.top_left and (call.varlen or call.causal or call.windowed),
        # A mask counts keys from the first, so none may be skipped before a window.
        "alignment": 2**30 if call.has_mask else 1,
        "page": divisor(None if table is None else shape[1]),
        **window(call),
    }


def whole_batch(call: Call) -> Arguments:
    """Its spans keep the keys before the window."""
    return batch(call) | {"left": MAX_COUNT, "right": MAX_COUNT}


def new_rows(offsets: Operand | None, rows: int) -> Arguments:
    return {"offsets": offsets, "rows": rows}

"""All that can be wrong with a `Call`. Sizes may be symbolic, so lengths are compared only with one another."""

from __future__ import annotations

import torch

from ..runtime.checks import FLOAT32, STRATEGIES, check_mask, check_shapes, check_tensor, require_choice
from ..runtime.operand import Array, dtype_name
from .call import UNBOUNDED, Call
from .masks.prepared import check_prepared

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
MAX_HEAD_DIM = 1280
MAX_SPLITS = 256


def check(call: Call) -> None:
    """Raise on bad input. The call is viewed `by_rows`."""
    indices = call.indices if call.is_indexed else {}
    if indices or call.appended != 0 or call.new_k is not None:
        _check_combination(call, set(indices))
    _check_inputs(call)
    if indices:
        _check_indices(call, indices)
    _check_options(call)
    _check_optional_tensors(call)
    if call.new_k is not None:
        _check_append(call)


def _check_combination(call: Call, given: set[str]) -> None:
    offsets = {"cu_seqlens_q", "cu_seqlens_k"}
    if given & offsets and (call.cached or given - {"block_table"} != offsets):
        raise ValueError("cu_seqlens_q and cu_seqlens_k go together, and with no index but block_table")
    for name in given & {"cache_batch_idx", "cache_leftpad"}:
        if "block_table" in given:
            raise ValueError(f"{name} was given with block_table; a paged cache takes None")
    if call.cache_seqlens is None and call.new_k is not None:
        raise ValueError("cache_seqlens is None; it must say where k and v go in the cache")
    if call.appended < 0 or (call.cache_seqlens is None and call.appended != 0):
        raise ValueError(f"appended is {call.appended}; it must be 0 or more, and 0 without cache_seqlens")


def _check_inputs(call: Call) -> None:
    q, k, v, names, paged = call.q, call.k, call.v, call.names, call.block_table is not None
    query_dims = 4 if call.cu_seqlens_q is None else 3
    key_dims = 4 if paged else query_dims
    check_tensor(names.q, q, DTYPES, q)
    check_tensor(names.k, k, (q.dtype,), q, like=names.q)
    check_tensor(names.v, v, (q.dtype,), q, like=names.q)
    for name, x, dims in ((names.q, q, query_dims), (names.k, k, key_dims), (names.v, v, key_dims)):
        if len(x.shape) != dims:
            layout = "total" if dims == 3 else "pages, page_size" if paged and x is not q else "B, S"
            raise ValueError(f"{name} has shape {tuple(x.shape)}; it must be ({layout}, H, D)")
    if paged or call.cached:
        if v.shape[0] != k.shape[0]:
            raise ValueError(f"{names.v} has {v.shape[0]} slots or pages; it must have {k.shape[0]}")
        check_shapes((k.shape[0], *q.shape[-3:]), k.shape, v.shape, MAX_HEAD_DIM, names)
    elif query_dims == 3:
        check_shapes((1, *q.shape), (1, *k.shape), (1, *v.shape), MAX_HEAD_DIM, names)
    else:
        check_shapes(q.shape, k.shape, v.shape, MAX_HEAD_DIM, names)
    if call.cached and not paged and call.cache_batch_idx is None and k.shape[0] < q.shape[0]:
        raise ValueError(f"k_cache has {k.shape[0]} slots; it must have one for each of {q.shape[0]} sequences")


def _check_indices(call: Call, indices: dict[str, Array]) -> None:
    offsets = call.cu_seqlens_q
    if offsets is not None and (len(offsets.shape) != 1 or offsets.shape[0] == 0):
        raise ValueError(f"cu_seqlens_q has shape {tuple(offsets.shape)}; it must be (B + 1,)")
    if call.block_table is not None and len(call.block_table.shape) != 2:
        raise ValueError(f"block_table has shape {tuple(call.block_table.shape)}; it must be (B, pages)")
    for name, x in indices.items():
        rows = call.sequences + 1 if name.startswith("cu_") else call.sequences
        check_tensor(name, x, (torch.int32,), call.q, (rows, x.shape[1]) if name == "block_table" else (rows,))


def _check_options(call: Call) -> None:
    require_choice("strategy", call.strategy, STRATEGIES)
    if call.window_left < UNBOUNDED or call.window_right < UNBOUNDED:
        window = (call.window_left, call.window_right)
        raise ValueError(f"{call.names.window} is {window}; each side must be 0 or more, or -1 for no bound")
    if call.softcap is not None and not FLOAT32.tiny <= call.softcap <= FLOAT32.max:
        none = "None" if call.caller == "attention" else "0 for none"
        raise ValueError(f"softcap is {call.softcap}; it must be positive and finite in float32, or {none}")
    if not 0 <= call.dropout_p <= 1:
        raise ValueError(f"dropout_p is {call.dropout_p}; it must be 0 to 1")
    if (call.seed is None) != (call.dropout_p == 0):
        raise ValueError(f"dropout_p is {call.dropout_p}; a seed goes with any but 0, and only then")
    if not 0 <= call.num_splits <= MAX_SPLITS:
        raise ValueError(f"num_splits is {call.num_splits}; it must be 1 to {MAX_SPLITS}, or 0 to have it chosen")
    if call.top_left and (
        call.alibi_slopes is not None or not call.has_backward or (call.num_splits != 0 and not call.varlen)
    ):
        raise ValueError("top_left takes no cache, block_table or alibi_slopes, and num_splits only with offsets")


def _check_optional_tensors(call: Call) -> None:
    q = call.q
    if call.seed is not None:
        check_tensor("seed", call.seed, (torch.int64,), q, (1,))
    if not call.mask_table is call.mask_bits is call.mask_facts is None:
        scores = (*call.lse_shape, call.k.shape[1])
        check_prepared(call.names.mask, call.mask_table, call.mask_bits, call.mask_facts, q, scores)
    if call.mask is not None:
        check_mask(call.names.mask, call.mask, q, (*call.lse_shape, call.k.shape[1]))
    if call.sinks is not None:
        _check_floats(call.names.sinks, call.sinks, q, (call.heads,))
    if call.alibi_slopes is not None:
        by_sequence = len(call.alibi_slopes.shape) == 2
        _check_floats("alibi_slopes", call.alibi_slopes, q, (call.sequences,) * by_sequence + (call.heads,))
    if call.out is not None:
        check_tensor("out", call.out, (q.dtype,), q, call.out_shape)


def _check_floats(name: str, x: Array, beside: Array, shape: tuple[int, ...]) -> None:
    if not x.dtype.is_floating_point:
        raise TypeError(f"{name} is {dtype_name(x.dtype)}; it must be floating")
    check_tensor(name, x, (x.dtype,), beside, shape)


def _check_append(call: Call) -> None:
    q, cos, sin = call.q, call.rotary_cos, call.rotary_sin
    for name, new, cache in (("k", call.new_k, call.k), ("v", call.new_v, call.v)):
        check_tensor(name, new, (cache.dtype,), q, (call.sequences, call.appended, *cache.shape[2:]))
    if cos is None or sin is None:
        if cos is not sin:
            raise ValueError("only one of rotary_cos and rotary_sin was given; pass both or neither")
        return
    check_tensor("rotary_cos", cos, DTYPES, q)
    if len(cos.shape) != 2 or 2 * cos.shape[1] > q.shape[3]:
        raise ValueError(f"rotary_cos has shape {tuple(cos.shape)}; it must be (positions, at most {q.shape[3] // 2})")
    check_tensor("rotary_sin", sin, (cos.dtype,), q, cos.shape)

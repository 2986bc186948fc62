"""All that can be wrong with a `Call`. Sizes may be symbolic, so lengths are compared only with one another."""

from __future__ import annotations

import torch

from ..runtime.checks import FLOAT32, HALVES, STRATEGIES, check_mask, check_shapes, check_tensor, require_choice
from ..runtime.instances import MAX_FP8_HEAD_DIM
from ..runtime.operand import Array, dtype_name
from .call import DESCALES, E4M3, UNBOUNDED, Call
from .masks.prepared import check_prepared

DTYPES = (*HALVES, torch.float32)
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
    if call.cached and call.block_table is call.cache_batch_idx is None and call.k.shape[0] < call.sequences:
        slots = f"{call.names.k} has {call.k.shape[0]} slots"
        raise ValueError(f"{slots}; it must have one for each of {call.sequences} sequences")
    _check_options(call)
    _check_optional_tensors(call)
    if not call.q_descale is call.k_descale is call.v_descale is None:
        _check_descales(call)
    if call.new_k is not None:
        _check_append(call)


def _check_combination(call: Call, given: set[str]) -> None:
    if "cu_seqlens_k" in given and (call.cached or given & {"cache_seqlens", "cache_leftpad", "cache_batch_idx"}):
        raise ValueError("cu_seqlens_k was given with a cache's own indices; of those, only block_table goes with it")
    if ("cu_seqlens_q" in given) != ("cu_seqlens_k" in given) and not call.cached:
        raise ValueError("cu_seqlens_q and cu_seqlens_k go together, except that a cache takes cu_seqlens_q alone")
    if "seqused_k" in given and call.reads_cache:
        raise ValueError("seqused_k was given with a cache, which takes cache_seqlens instead")
    for name in given & {"cu_seqlens_k_new", "rotary_seqlens"}:
        if call.cache_seqlens is None:
            raise ValueError(f"{name} was given without cache_seqlens; it applies only when appending")
    if call.cache_seqlens is None and call.new_k is not None:
        raise ValueError("cache_seqlens is None; it must say where k and v go in the cache")
    if call.appended < 0 or (call.cache_seqlens is None and call.appended != 0):
        raise ValueError(f"appended is {call.appended}; it must be 0 or more, and 0 without cache_seqlens")


def _check_inputs(call: Call) -> None:
    q, k, v, names, paged = call.q, call.k, call.v, call.names, call.block_table is not None
    query_dims = 4 if call.cu_seqlens_q is None else 3
    key_dims, most_columns = 4 if paged or call.cu_seqlens_k is None else 3, _check_dtypes(call)
    for name, x, dims in ((names.q, q, query_dims), (names.k, k, key_dims), (names.v, v, key_dims)):
        if len(x.shape) != dims:
            layout = "total" if dims == 3 else "pages, page_size" if paged and x is not q else "B, S"
            raise ValueError(f"{name} has shape {tuple(x.shape)}; it must be ({layout}, H, D)")
    if paged or call.cached:
        if v.shape[0] != k.shape[0]:
            raise ValueError(f"{names.v} has {v.shape[0]} slots or pages; it must have {k.shape[0]}")
        check_shapes((k.shape[0], *q.shape[-3:]), k.shape, v.shape, most_columns, names)
    elif query_dims == 3:
        check_shapes((1, *q.shape), (1, *k.shape), (1, *v.shape), most_columns, names)
    else:
        check_shapes(q.shape, k.shape, v.shape, most_columns, names)


def _check_dtypes(call: Call) -> int:
    """Return the largest head size that they allow. torch's own functions, which we stand in for, take no FP8."""
    q, k, names, fp8 = call.q, call.k, call.names, () if call.heads_first else (E4M3,)
    check_tensor(names.q, q, DTYPES if q.dtype.itemsize > 1 else DTYPES + fp8, q)
    if fp8 and q.dtype in HALVES and k.dtype.itemsize == 1:
        check_tensor(names.k, k, (q.dtype, *fp8), q)
    else:
        check_tensor(names.k, k, (q.dtype,), q, like=names.q)
    check_tensor(names.v, call.v, (k.dtype,), q, like=names.k if call.is_fp8 else names.q)
    return MAX_FP8_HEAD_DIM if call.is_fp8 else MAX_HEAD_DIM


def _check_descales(call: Call) -> None:
    wanted = (call.sequences, call.k.shape[-2])
    for name, x in zip(DESCALES, call.descales):
        if x is None:
            continue
        if not call.is_fp8:
            raise ValueError(f"{name} was given, but {call.names.k} is {dtype_name(call.k.dtype)}; only FP8 takes one")
        check_tensor(name, x, (torch.float32,), call.q)
        if len(x.shape) > 2 or any(size != 1 and size != full for size, full in zip(x.shape[::-1], wanted[::-1])):
            raise ValueError(f"{name} has shape {tuple(x.shape)}; it must broadcast to (B, Hkv), which is {wanted}")


def _check_indices(call: Call, indices: dict[str, Array]) -> None:
    offsets = call.cu_seqlens_q
    if offsets is not None and (len(offsets.shape) != 1 or offsets.shape[0] == 0):
        raise ValueError(f"cu_seqlens_q has shape {tuple(offsets.shape)}; it must be (B + 1,)")
    if call.block_table is not None and len(call.block_table.shape) != 2:
        raise ValueError(f"{call.names.table} has shape {tuple(call.block_table.shape)}; it must be (B, pages)")
    for name, x in indices.items():
        rows = call.sequences + 1 if name.startswith("cu_") else call.sequences
        if name == "block_table":
            shape = (rows, x.shape[1]) if call.cache_batch_idx is None else None
            check_tensor(call.names.table, x, (torch.int32,), call.q, shape)
        else:
            check_tensor(name, x, (torch.int32,), call.q, (rows,))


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
    for name, value in (("attention_chunk", call.attention_chunk), ("sm_margin", call.sm_margin)):
        if value < 0:
            raise ValueError(f"{name} is {value}; it must be 0 or more")
    if call.has_pieces and (call.top_left or call.seed is not None or call.alibi_slopes is not None):
        raise ValueError("attention_chunk, seqused_* and cu_seqlens_k_new take no top_left, dropout or alibi_slopes")
    if call.top_left and (
        call.alibi_slopes is not None or call.reads_cache or (call.num_splits != 0 and not call.varlen)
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
        check_tensor("out", call.out, (call.out_dtype,), q, call.out_shape)


def _check_floats(name: str, x: Array, beside: Array, shape: tuple[int, ...]) -> None:
    if not x.dtype.is_floating_point:
        raise TypeError(f"{name} is {dtype_name(x.dtype)}; it must be floating")
    check_tensor(name, x, (x.dtype,), beside, shape)


def _check_append(call: Call) -> None:
    q, cos, sin = call.q, call.rotary_cos, call.rotary_sin
    rows = (call.sequences, call.appended) if call.cu_seqlens_k_new is None else (call.appended,)
    for name, new, cache in (("k", call.new_k, call.k), ("v", call.new_v, call.v)):
        check_tensor(name, new, (E4M3, *HALVES) if call.is_fp8 else (cache.dtype,), q, (*rows, *cache.shape[2:]))
    if cos is None or sin is None:
        if cos is not sin:
            raise ValueError("only one of rotary_cos and rotary_sin was given; pass both or neither")
        return
    check_tensor("rotary_cos", cos, DTYPES + (E4M3,) * call.is_fp8, q)
    if len(cos.shape) != 2 or 2 * cos.shape[1] > q.shape[-1]:
        raise ValueError(f"rotary_cos has shape {tuple(cos.shape)}; it must be (positions, at most {q.shape[-1] // 2})")
    check_tensor("rotary_sin", sin, (cos.dtype,), q, cos.shape)

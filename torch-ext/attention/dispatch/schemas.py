"""The ops of exact attention each show a part of its one `Call`. These functions convert between the two."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..exact.call import Call
from ..exact.masks.prepared import Facts
from .subclasses import refuse_causal_bias

_SHARED = "Tensor? q_descale=None, Tensor? k_descale=None, Tensor? v_descale=None, SymInt sm_margin=0"
DENSE_OPTIONS = (
    "float? scale=None, bool causal=False, Tensor? mask=None, SymInt window_left=-1, SymInt window_right=-1, "
    "float? softcap=None, Tensor? sinks=None, bool return_lse=False, str strategy='auto', bool top_left=False, "
    "float dropout_p=0.0, Tensor? seed=None, bool heads_first=False, "
    f"Tensor? mask_table=None, Tensor? mask_bits=None, SymInt[]? mask_facts=None, {_SHARED}"
)
RAGGED_OPTIONS = (
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? cache_seqlens, Tensor? cache_leftpad, "
    "Tensor? cache_batch_idx, Tensor? block_table, Tensor? alibi_slopes, Tensor? s_aux, Tensor? seed, "
    "float dropout_p, float? softmax_scale, "
    "bool causal, SymInt window_left, SymInt window_right, float softcap, SymInt max_seqlen_q, SymInt max_seqlen_k, "
    "bool cached, SymInt appended, SymInt num_splits, str strategy, bool deterministic, bool return_lse, "
    f"bool top_left=False, {_SHARED}, Tensor? seqused_q=None, Tensor? seqused_k=None, Tensor? cu_seqlens_k_new=None, "
    "Tensor? rotary_seqlens=None, SymInt attention_chunk=0"
)


def _fields(options: str) -> tuple[str, ...]:
    """Return the field of `Call` for each of an op's arguments."""
    names = (argument.split()[1].partition("=")[0] for argument in options.split(", "))
    return "q", "k", "v", *({"s_aux": "sinks", "softmax_scale": "scale"}.get(name, name) for name in names)


DENSE_FIELDS, RAGGED_FIELDS = _fields(DENSE_OPTIONS), _fields(RAGGED_OPTIONS)
APPEND_FIELDS = ("new_k", "new_v", "rotary_cos", "rotary_sin", "rotary_interleaved")


def is_dense(call: Call) -> bool:
    """Say whether the dense ops can show all of the call."""
    ragged = call.varlen or call.reads_cache or call.has_pieces or call.alibi_slopes is not None
    return not ragged and call.num_splits == 0 and not call.deterministic


def op_arguments(call: Call, fields: tuple[str, ...], return_lse: bool) -> list[Any]:
    arguments = [getattr(call, name) for name in fields]
    arguments[fields.index("return_lse")] = return_lse
    if call.mask_facts is not None:
        arguments[fields.index("mask_facts")] = list(call.mask_facts)
    if "cached" in fields and call.softcap is None:
        arguments[fields.index("softcap")] = 0.0
    return arguments


def dense_call(*arguments: Any, out: Tensor | None = None) -> Call:
    call = Call(**dict(zip(DENSE_FIELDS, arguments)), out=out)
    # Whoever calls an op directly has been through none of the functions' checks.
    refuse_causal_bias("mask", call.mask)
    return call if call.mask_facts is None else call._replace(mask_facts=Facts(*call.mask_facts))


def ragged_call(*arguments: Any, **others: Any) -> Call:
    fields = dict(zip(RAGGED_FIELDS, arguments), **others)
    fields["softcap"] = fields["softcap"] or None
    return Call(**fields, caller="kvcache" if fields["cached"] else "flash")


def append_call(*arguments: Any) -> Call:
    return ragged_call(*arguments[len(APPEND_FIELDS) :], **dict(zip(APPEND_FIELDS, arguments)))

"""A call of exact attention, whichever function or op it came through."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..runtime.checks import resolve_scale
from ..runtime.operand import Array

UNBOUNDED = UNKNOWN = -1
E4M3 = torch.float8_e4m3fn
INDICES = (
    *("cu_seqlens_q", "cu_seqlens_k", "cache_seqlens", "cache_leftpad", "cache_batch_idx", "block_table"),
    *("seqused_q", "seqused_k", "cu_seqlens_k_new", "rotary_seqlens"),
)
DESCALES = ("q_descale", "k_descale", "v_descale")


class Names(NamedTuple):
    """The caller's own names for the arguments, so that errors can use them."""

    q: str
    k: str
    v: str
    scale: str
    mask: str = "attn_mask"
    sinks: str = "s_aux"
    window: str = "window_size"
    table: str = "block_table"


NAMES = {
    "attention": Names("Q", "K", "V", "scale", "mask", "sinks", "window"),
    "sdpa": Names("query", "key", "value", "scale"),
    "flex": Names("query", "key", "value", "scale", "block_mask"),
    "flash": Names("q", "k", "v", "softmax_scale"),
    "kvcache": Names("q", "k_cache", "v_cache", "softmax_scale"),
    "flash3": Names("q", "k", "v", "softmax_scale"),
    "kvcache3": Names("q", "k_cache", "v_cache", "softmax_scale", table="page_table"),
}


class Call(NamedTuple):
    """Q is (B, Sq, Hq, D), K is (B, Sk, Hkv, D), and V is (B, Sk, Hkv, Dv).

    With its offsets, Q has no B. With theirs, neither have K and V unless they have pages. The tensors come first.
    """

    q: Array
    k: Array
    v: Array
    mask: Array = None
    sinks: Array = None
    alibi_slopes: Array = None
    seed: Array = None  # of dropout
    out: Array = None
    cu_seqlens_q: Array = None
    cu_seqlens_k: Array = None
    cache_seqlens: Array = None
    cache_leftpad: Array = None
    cache_batch_idx: Array = None
    block_table: Array = None
    seqused_q: Array = None
    seqused_k: Array = None
    cu_seqlens_k_new: Array = None
    rotary_seqlens: Array = None
    new_k: Array = None  # both are appended to the cache first
    new_v: Array = None
    rotary_cos: Array = None
    rotary_sin: Array = None
    mask_table: Array = None  # both are a prepared mask's, and then `mask` is its values or None
    mask_bits: Array = None
    q_descale: Array = None
    k_descale: Array = None
    v_descale: Array = None

    scale: float | None = None
    causal: bool = False
    window_left: int = UNBOUNDED
    window_right: int = UNBOUNDED
    softcap: float | None = None
    dropout_p: float = 0.0
    return_lse: bool = False
    strategy: str = "auto"
    caller: str = "attention"  # a key of NAMES
    top_left: bool = False  # align the causal mask and the window to a sequence's first key, not its last
    heads_first: bool = False  # Q, K, V and the output are (B, H, S, D), and the output is laid out like Q
    max_seqlen_q: int = UNKNOWN  # both only guide the plan
    max_seqlen_k: int = UNKNOWN
    cached: bool = False  # K and V are a cache
    appended: int = 0  # keys after each sequence's `cache_seqlens`; with `cu_seqlens_k_new`, of all together
    rotary_interleaved: bool = True
    num_splits: int = 0
    deterministic: bool = False  # of the gradients
    mask_facts: Any = None  # a prepared mask's `Facts`
    attention_chunk: int = 0
    sm_margin: int = 0

    def with_inputs(self, q: Array, k: Array, v: Array) -> Call:
        return Call(q, k, v, *self[3:])

    def by_rows(self) -> Call:
        """View Q, K and V as (B, S, H, D). All that follows expects them so."""
        if not self.heads_first:
            return self
        for name, x in zip(self.names, self[:3]):
            if len(x.shape) != 4:
                raise ValueError(f"{name} has shape {tuple(x.shape)}; it must be (B, H, S, D)")
        return self.with_inputs(self.q.transpose(1, 2), self.k.transpose(1, 2), self.v.transpose(1, 2))

    @property
    def names(self) -> Names:
        return NAMES[self.caller]

    @property
    def indices(self) -> dict[str, Array]:
        """The index tensors that are given."""
        return {name: x for name, x in zip(INDICES, self[_FIRST_INDEX:]) if x is not None}

    @property
    def is_indexed(self) -> bool:
        without_offsets = self.cu_seqlens_q is self.cu_seqlens_k is self.block_table is None
        without_lengths = self.cache_seqlens is self.seqused_q is self.seqused_k is self.cu_seqlens_k_new is None
        without_others = self.cache_leftpad is self.cache_batch_idx is self.rotary_seqlens is None
        return not (without_offsets and without_lengths and without_others)

    @property
    def has_pieces(self) -> bool:
        """Whether the kernels need its sequences cut into plain ones."""
        return self.attention_chunk != 0 or not self.seqused_q is self.seqused_k is self.cu_seqlens_k_new is None

    @property
    def is_fp8(self) -> bool:
        """Whether K and V are in e4m3, which Q may be too."""
        return bool(self.k.dtype == E4M3)

    @property
    def descales(self) -> tuple[Array, Array, Array]:
        return self.q_descale, self.k_descale, self.v_descale

    @property
    def out_dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.q.dtype
        return torch.bfloat16 if dtype == E4M3 else dtype

    @property
    def has_mask(self) -> bool:
        return self.mask is not None or self.mask_table is not None

    @property
    def has_mask_values(self) -> bool:
        return self.mask is not None and self.mask.dtype.is_floating_point

    def visited_share(self, tile_rows: int) -> float:
        """Estimate the share of such tiles that the mask leaves. Only a prepared one says."""
        return 1.0 if self.mask_facts is None else self.mask_facts.share(tile_rows)

    @property
    def varlen(self) -> bool:
        return self.cu_seqlens_q is not None

    @property
    def sequences(self) -> int:
        count: int = self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1
        return count

    @property
    def queries(self) -> int:
        """The queries of each sequence, or with offsets of all together."""
        return self.q.shape[-3]

    @property
    def capacity(self) -> int:
        """The position where any sequence's keys must end."""
        keys: int = self.k.shape[-3]
        return keys if self.block_table is None else keys * self.block_table.shape[1]

    @property
    def slot_count(self) -> int:
        """The sequences that K and V, or else the block table, have room for."""
        if self.block_table is not None:
            return self.block_table.shape[0]
        return self.k.shape[0] if len(self.k.shape) == 4 else 1

    @property
    def heads(self) -> int:
        return self.q.shape[-2]

    @property
    def group(self) -> int:
        return self.q.shape[-2] // self.k.shape[-2]

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.q.shape[:-1], self.v.shape[-1])

    @property
    def lse_shape(self) -> tuple[int, ...]:
        return (*self.q.shape[:-3], self.q.shape[-2], self.q.shape[-3])

    @property
    def windowed(self) -> bool:
        return self.window_left != UNBOUNDED or self.window_right != UNBOUNDED

    @property
    def reads_cache(self) -> bool:
        return (
            self.cached
            or not self.cache_seqlens is self.cache_leftpad is self.cache_batch_idx is self.block_table is None
        )

    @property
    def without_backward(self) -> str | None:
        """Name what has no backward pass, if anything."""
        if self.is_fp8:
            return f"attention with {self.names.q if self.q.dtype == E4M3 else self.names.k} in float8_e4m3fn"
        return "attention over a cache" if self.reads_cache else None

    def resolved_scale(self) -> float:
        return resolve_scale(self.names.scale, self.scale, self.q.shape[-1])

    def bounds(self) -> tuple[int, int]:
        """In a dense call, query i sees the keys from i plus the second to i plus the first; at most (Sk, -Sq)."""
        queries, keys = self.q.shape[1], self.k.shape[1]
        left, right = self.window_left, 0 if self.causal else self.window_right
        middle = 0 if self.top_left else keys - queries
        return (
            keys if right == UNBOUNDED else min(middle + right, keys),
            -queries if left == UNBOUNDED else max(middle - left, -queries),
        )


TENSORS = Call._fields.index("scale")
_FIRST_INDEX = Call._fields.index(INDICES[0])

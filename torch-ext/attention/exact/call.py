"""A call of exact attention, whichever function or op it came through."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..runtime.checks import resolve_scale
from ..runtime.operand import Array

UNBOUNDED = UNKNOWN = -1
INDICES = ("cu_seqlens_q", "cu_seqlens_k", "cache_seqlens", "cache_leftpad", "cache_batch_idx", "block_table")


class Names(NamedTuple):
    """The caller's own names for the arguments, so that errors can use them."""

    q: str
    k: str
    v: str
    scale: str
    mask: str = "attn_mask"
    sinks: str = "s_aux"
    window: str = "window_size"


NAMES = {
    "attention": Names("Q", "K", "V", "scale", "mask", "sinks", "window"),
    "sdpa": Names("query", "key", "value", "scale"),
    "flex": Names("query", "key", "value", "scale", "block_mask"),
    "flash": Names("q", "k", "v", "softmax_scale"),
    "kvcache": Names("q", "k_cache", "v_cache", "softmax_scale"),
}


class Call(NamedTuple):
    """Q is (B, Sq, Hq, D), K is (B, Sk, Hkv, D), and V is (B, Sk, Hkv, Dv).

    With offsets, Q has no B, and neither have K and V unless they have pages. The tensors come first.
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
    new_k: Array = None  # both are appended to the cache first
    new_v: Array = None
    rotary_cos: Array = None
    rotary_sin: Array = None
    mask_table: Array = None  # both are a prepared mask's, and then `mask` is its values or None
    mask_bits: Array = None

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
    appended: int = 0  # keys after each sequence's `cache_seqlens`
    rotary_interleaved: bool = True
    num_splits: int = 0
    deterministic: bool = False  # of the gradients
    mask_facts: Any = None  # a prepared mask's `Facts`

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
        return not (without_offsets and self.cache_seqlens is self.cache_leftpad is self.cache_batch_idx is None)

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
    def has_backward(self) -> bool:
        return (
            not self.cached
            and self.cache_seqlens is self.cache_leftpad is self.cache_batch_idx is self.block_table is None
        )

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

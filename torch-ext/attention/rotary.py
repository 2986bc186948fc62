"""Rotary embeddings, with the names and arguments of `flash_attn.layers.rotary`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .api.arguments import fx_node, optional_tensor, require_flag, require_integer, require_tensor
from .dispatch.rotary import rotate
from .dispatch.route import repeat
from .rotation.call import Call

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
]


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Turn each pair of channels (a, b) into (a*cos - b*sin, a*sin + b*cos), in float32. `x` has a gradient.

    Args:
        x: (B, S, H, D), or (total, H, D) with `cu_seqlens`; in float16, bfloat16 or float32, with any strides.
        cos: (positions, pairs), in any of those dtypes. Channels from 2 * pairs on stay as they are.
        sin: like `cos`.
        interleaved: a pair is two neighbours, and not channels i and i + pairs.
        inplace: write the result into `x`, and return that.
        seqlen_offsets: the position of each sequence's first row; one number, or a tensor (B,).
        cu_seqlens: (B + 1,) in int32. Positions restart in each sequence, and rows outside all of them stay.
        max_seqlen: is not needed, and changes nothing.
    """
    if isinstance(x, Proxy):
        return fx_node(apply_rotary_emb, locals())
    origin = (apply_rotary_emb, x, cos, sin, interleaved, inplace, seqlen_offsets, cu_seqlens)
    if known := repeat(origin):
        return known[0]
    for_each = isinstance(seqlen_offsets, Tensor) and seqlen_offsets.dim() > 0
    call = Call(
        require_tensor("x", x),
        require_tensor("cos", cos),
        require_tensor("sin", sin),
        seqlen_offsets if for_each else None,
        optional_tensor("cu_seqlens", cu_seqlens),
        0 if for_each else require_integer("seqlen_offsets", seqlen_offsets),
        require_flag("interleaved", interleaved),
        inplace=require_flag("inplace", inplace),
    )
    return rotate(call, origin)[0]


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Turn Q and K in place, and return `qkv`. It is (B, S, 3, H, D), or (B, S, Hq + 2 * Hkv, D) with `num_heads_q`.

    K has its own tables if `cos_k` and `sin_k` are given. The other arguments are `apply_rotary_emb`'s.
    """
    places: tuple[int | slice, int | slice] = (0, 1)
    if require_tensor("qkv", qkv).dim() == 4 and num_heads_q is not None:
        heads = require_integer("num_heads_q", num_heads_q)
        if not 0 < heads < qkv.shape[2] or (qkv.shape[2] - heads) % 2:
            raise ValueError(f"num_heads_q is {heads}; of qkv's {qkv.shape[2]} heads, it must leave as many for K as V")
        places = slice(heads), slice(heads, (qkv.shape[2] + heads) // 2)
    elif qkv.dim() != 5 or qkv.shape[2] != 3:
        raise ValueError(f"qkv has shape {tuple(qkv.shape)}; it must be (B, S, 3, H, D), or 4-D with num_heads_q")
    if (cos_k is None) != (sin_k is None):
        raise ValueError("only one of cos_k and sin_k is set; pass both, or neither")
    if cos_k is not None and require_tensor("cos_k", cos_k).shape != require_tensor("cos", cos).shape:
        raise ValueError(f"cos_k has shape {tuple(cos_k.shape)}; it must be {tuple(cos.shape)}, like cos")
    # K goes first, so that nothing is written before its own tables are checked.
    k_tables = (cos, sin) if cos_k is None or sin_k is None else (cos_k, sin_k)
    apply_rotary_emb(qkv[:, :, places[1]], *k_tables, interleaved, True, seqlen_offsets)
    apply_rotary_emb(qkv[:, :, places[0]], cos, sin, interleaved, True, seqlen_offsets)
    return qkv


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Turn K in place, and return `kv`, which is (B, S, 2, H, D). The other arguments are `apply_rotary_emb`'s."""
    if require_tensor("kv", kv).dim() != 5 or kv.shape[2] != 2:
        raise ValueError(f"kv has shape {tuple(kv.shape)}; it must be (B, S, 2, H, D)")
    apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, True, seqlen_offsets)
    return kv


class RotaryEmbedding(nn.Module):
    """Turns the first `dim` channels of Q and K. Pair i turns by `base ** (-2i / dim)` radians for each position.

    `scale_base` adds xPos's decay. The tables are kept in float32, under the names that models' subclasses use.
    """

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        if require_integer("dim", dim) < 0 or dim % 2:
            raise ValueError(f"dim is {dim}; it must be even, and at least 0")
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        # Loaders leave unsaved buffers uninitialised, so this one is filled at its first use, on the other's device.
        self.register_buffer("inv_freq", None, persistent=False)
        self.register_buffer("_on_own_device", torch.empty(0, device=device), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Tensor | None = None
        self._sin_cached: Tensor | None = None
        self._cos_k_cached: Tensor | None = None
        self._sin_k_cached: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        found: Any = super().__getattr__(name)
        if name == "inv_freq" and found is None:
            with torch.inference_mode(False):
                found = self._compute_inv_freq(self._on_own_device.device)
            if not found.is_meta:
                self._buffers[name] = found
        return found

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Turn `qkv` in place; or with `kv`, Q (B, S, H, D) and that. The tables grow to `max_seqlen` if it is set."""
        if max_seqlen is None:
            longest = qkv.shape[1] if kv is None else max(qkv.shape[1], kv.shape[1])
            max_seqlen = self._seq_len_cached if isinstance(seqlen_offset, Tensor) else seqlen_offset + longest
        if not max_seqlen and isinstance(seqlen_offset, Tensor):
            raise ValueError("seqlen_offset is a Tensor, so the tables' length is not known; pass max_seqlen")
        self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        cos, sin, cos_k, sin_k = self._cos_cached, self._sin_cached, self._cos_k_cached, self._sin_k_cached
        assert cos is not None
        assert sin is not None
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q)
        k_tables = (cos, sin) if cos_k is None or sin_k is None else (cos_k, sin_k)
        kv = apply_rotary_emb_kv_(kv, *k_tables, self.interleaved, seqlen_offset)
        return apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset), kv

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return self.base ** (torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / -self.dim)

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        if self._cos_cached is not None and seqlen <= self._seq_len_cached and self._cos_cached.device == device:
            return
        # Tables that were made in inference mode could not serve a later backward pass.
        with torch.inference_mode(False):
            self._seq_len_cached = length = max(seqlen, self._seq_len_cached)
            positions = torch.arange(length, device=device, dtype=torch.float32)[:, None]
            # Casting the module may have rounded the buffer.
            stored = self.inv_freq
            is_exact = stored.dtype == torch.float32 and not stored.is_meta
            angles = positions * (stored.to(device) if is_exact else self._compute_inv_freq(device))
            cos, sin = angles.cos(), angles.sin()
            if self.scale_base is not None:
                rates = (torch.arange(0, self.dim, 2, device=device) / self.dim + 0.4) / 1.4
                decay = rates ** ((positions - length // 2) / self.scale_base)
                self._cos_k_cached, self._sin_k_cached = cos / decay, sin / decay
                cos, sin = cos * decay, sin * decay
            self._cos_cached, self._sin_cached = cos, sin

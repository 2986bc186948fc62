"""An MLA call, and all that can be wrong with one."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..exact.call import E4M3
from ..exact.checks import DTYPES
from ..runtime.checks import HALVES, STRATEGIES, check_offsets, check_tensor, require_choice, resolve_scale
from ..runtime.operand import Array
from ..runtime.tiling import ceil_div

LATENT, ROPE = 512, 64
LATENTS, ROPES = (128, 256, LATENT), (0, 32, ROPE)
# The default scale is that of the uncompressed heads.
SCALE_DIM = 192


class Call(NamedTuple):
    """The tensors come first. Without `qo_indptr`, all requests have equally many queries.

    Without `kv_indptr`, which only our own planners leave out, `kv_indices` has a row for each request.
    """

    q_nope: Array
    q_pe: Array
    ckv_cache: Array
    kpe_cache: Array
    qo_indptr: Array
    kv_indptr: Array
    kv_indices: Array
    kv_lens: Array
    sinks: Array
    ckv_descale: Array
    kpe_descale: Array
    out: Array  # the caller's own, or None together with `lse`
    lse: Array
    sm_scale: float | None
    causal: bool
    strategy: str
    sm_margin: int = 0

    def resolved_scale(self) -> float:
        return resolve_scale("sm_scale", self.sm_scale, SCALE_DIM)

    def check_indices(self) -> None:
        """Reads the indices, and names the first bad entry. Pages past a request's length may hold anything."""
        pages, page_size, _ = self.ckv_cache.shape
        if self.qo_indptr is not None:
            check_offsets("qo_indptr", self.qo_indptr, self.q_nope.shape[0], "queries")
        if self.kv_indptr is not None:
            check_offsets("kv_indptr", self.kv_indptr, self.kv_indices.shape[0], "entries of kv_indices")
        offsets, indices = self.page_offsets(), self.kv_indices.flatten().cpu()
        lengths, table = ("cache_seqlens", "block_table") if self.kv_indptr is None else ("kv_lens", "kv_indices")
        outside = (indices < 0) | (indices >= pages)
        for request, keys in enumerate(self.key_counts()):
            first, last = offsets[request : request + 2]
            if not 0 <= keys <= (last - first) * page_size:
                room = f"{(last - first) * page_size}, what its pages hold"
                raise ValueError(f"{lengths}[{request}] is {keys}; it must be from 0 to {room}")
            for index in (first + outside[first : first + ceil_div(keys, page_size)].nonzero()[:1, 0]).tolist():
                entry = f"{request}, {index - first}" if self.kv_indptr is None else index
                raise ValueError(f"{table}[{entry}] is {indices[index]}; the cache has {pages} pages, from 0")

    def page_offsets(self) -> list[int]:
        if self.kv_indptr is None:
            return [request * self.kv_indices.shape[1] for request in range(self.requests + 1)]
        return list(self.kv_indptr.tolist())

    def key_counts(self) -> list[int]:
        counts = self.kv_indptr.long().diff() * self.ckv_cache.shape[1] if self.kv_lens is None else self.kv_lens
        return list(counts.tolist())

    def check(self) -> None:
        """Raise on bad input. Sizes may be symbolic."""
        q, cache = self.q_nope, self.ckv_cache
        for name, operand, sizes in (("q_nope", q, LATENTS), ("q_pe", self.q_pe, ROPES)):
            if len(operand.shape) != 3 or all(operand.shape[2] != size for size in sizes):
                raise ValueError(
                    f"{name} has shape {tuple(operand.shape)}; it must be (T, H, {' or '.join(map(str, sizes))})"
                )
        if len(cache.shape) != 3 or cache.shape[2] != q.shape[2]:
            raise ValueError(f"ckv_cache has shape {tuple(cache.shape)}; it must be (pages, page_size, {q.shape[2]})")
        if cache.shape[1] == 0:
            raise ValueError("ckv_cache has page size 0; it must be at least 1")
        check_tensor("q_nope", q, HALVES, q)
        check_tensor("q_pe", self.q_pe, [q.dtype], q, (*q.shape[:2], self.q_pe.shape[2]))
        check_tensor("ckv_cache", cache, [q.dtype] + [E4M3] * (cache.dtype.itemsize == 1), q)
        check_tensor("kpe_cache", self.kpe_cache, [cache.dtype], q, (*cache.shape[:2], self.q_pe.shape[2]))
        if self.sinks is not None:
            check_tensor("sinks", self.sinks, DTYPES, q, q.shape[1:2])
        for name, descale in (("ckv_descale", self.ckv_descale), ("kpe_descale", self.kpe_descale)):
            if descale is not None:
                if cache.dtype != E4M3:
                    raise ValueError(f"{name} was given, but ckv_cache has 16 bits; only FP8 takes one")
                check_tensor(name, descale, [torch.float32], q, (1,) * len(descale.shape))

        for name, indices, least in (("qo_indptr", self.qo_indptr, 1), ("kv_indices", self.kv_indices, 0)):
            if indices is not None:
                check_tensor(name, indices, [torch.int32], q)
                if len(indices.shape) != 1 or indices.shape[0] < least:
                    meaning = "(requests + 1,)" if least else "1-D"
                    raise ValueError(f"{name} has shape {tuple(indices.shape)}; it must be {meaning}")
        check_tensor("kv_indptr", self.kv_indptr, [torch.int32], q, (self.requests + 1,))
        if self.kv_lens is not None:
            check_tensor("kv_lens", self.kv_lens, [torch.int32], q, (self.requests,))
        require_choice("strategy", self.strategy, STRATEGIES)
        if self.out is not None:
            check_tensor("out", self.out, [q.dtype], q, q.shape)
            check_tensor("lse", self.lse, [torch.float32], q, q.shape[:2])

    @property
    def requests(self) -> int:
        count: int = self.q_nope.shape[0] if self.qo_indptr is None else self.qo_indptr.shape[0] - 1
        if self.kv_indptr is None:
            count = self.kv_indices.shape[0]
        return count

    @property
    def request_tokens(self) -> int:
        """The queries of each request, if there is no `qo_indptr`."""
        count: int = self.q_nope.shape[0] // max(self.requests, 1)
        return count


INPUTS, TENSORS = map(Call._fields.index, ("out", "sm_scale"))

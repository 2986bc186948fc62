"""An MLA call, and all that can be wrong with one."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..runtime.checks import STRATEGIES, check_offsets, check_tensor, require_choice, resolve_scale
from ..runtime.operand import Array
from ..runtime.tiling import ceil_div

LATENT, ROPE = 512, 64
# The default scale is that of the uncompressed heads.
SCALE_DIM = 192
HALVES = (torch.float16, torch.bfloat16)


class Call(NamedTuple):
    """The tensors come first. Without `qo_indptr`, each request has one query."""

    q_nope: Array
    q_pe: Array
    ckv_cache: Array
    kpe_cache: Array
    qo_indptr: Array
    kv_indptr: Array
    kv_indices: Array
    kv_lens: Array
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
        check_offsets("kv_indptr", self.kv_indptr, self.kv_indices.shape[0], "entries of kv_indices")
        offsets, indices = self.kv_indptr.tolist(), self.kv_indices.cpu()
        outside = (indices < 0) | (indices >= pages)
        for request, keys in enumerate(self.key_counts()):
            first, last = offsets[request : request + 2]
            if not 0 <= keys <= (last - first) * page_size:
                room = f"{(last - first) * page_size}, what its pages hold"
                raise ValueError(f"kv_lens[{request}] is {keys}; it must be from 0 to {room}")
            for index in (first + outside[first : first + ceil_div(keys, page_size)].nonzero()[:1, 0]).tolist():
                raise ValueError(f"kv_indices[{index}] is {indices[index]}; the cache has {pages} pages, from 0")

    def key_counts(self) -> list[int]:
        counts = self.kv_indptr.long().diff() * self.ckv_cache.shape[1] if self.kv_lens is None else self.kv_lens
        return list(counts.tolist())

    def check(self) -> None:
        """Raise on bad input. Sizes may be symbolic."""
        q, cache = self.q_nope, self.ckv_cache
        for name, operand, meaning in (("q_nope", q, "T, H"), ("ckv_cache", cache, "pages, page_size")):
            if len(operand.shape) != 3 or operand.shape[2] != LATENT:
                raise ValueError(f"{name} has shape {tuple(operand.shape)}; it must be ({meaning}, {LATENT})")
        if cache.shape[1] == 0:
            raise ValueError("ckv_cache has page size 0; it must be at least 1")
        check_tensor("q_nope", q, HALVES, q)
        check_tensor("q_pe", self.q_pe, [q.dtype], q, (*q.shape[:2], ROPE))
        check_tensor("ckv_cache", cache, [q.dtype], q)
        check_tensor("kpe_cache", self.kpe_cache, [q.dtype], q, (*cache.shape[:2], ROPE))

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
        return count


TENSORS = Call._fields.index("sm_scale")

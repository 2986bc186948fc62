"""What transformers asks of a mask function, and the pattern that this stands for.

The rule comes as a function of (batch, head, query, key). transformers composes it from causality, a window, chunks,
packed sequences and blocks of image tokens, and sets `use_vmap` if the model has added a rule of its own. Its parts
cannot be read under `torch.compile`, so they are found from the other arguments, and by trying it on a few keys for
each query.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

from ...exact.call import UNBOUNDED
from .pattern import NO_WINDOW, Pattern, with_lengths


class Request(NamedTuple):
    """The fields up to `device` are the arguments of transformers' `sdpa_mask`."""

    batch_size: int
    q_length: int
    kv_length: int
    q_offset: int | Tensor
    kv_offset: int
    mask_function: Callable[..., Tensor]
    attention_mask: Tensor | None
    use_vmap: bool
    device: torch.device | str
    causal: bool
    local_size: int | None  # of a window or a chunk
    only_local: bool  # whether the rule has no part but `causal` and a window of that size
    stable: bool  # whether this is a step of a cache that is made for compiling

    def evaluate(self) -> Tensor:
        """bool (B, 1, Sq, Sk)."""
        arguments = dict(zip(self._fields[:9], self[:9]))
        mask: Tensor = sys.modules["transformers.masking_utils"].sdpa_mask(**arguments, allow_is_causal_skip=False)
        return mask

    def pattern(self, readable: bool) -> Pattern:
        """`readable` says whether the host may look at the tensors' values."""
        queries, keys, offset = self.q_length, self.kv_length, self.q_offset
        if self.only_local and not self.causal and self.local_size is None:
            return with_lengths(Pattern(keys, kept=self._kept(keys)), queries)
        if isinstance(offset, Tensor) and not readable and self._is_bare_causal():
            stops = (offset + queries - self.kv_offset).clamp(max=keys).to(torch.int32).repeat(self.batch_size)
            return Pattern(keys, True, dense=self.evaluate(), spans=(None, stops))
        if queries == 1 and (isinstance(offset, Tensor) or self.stable or not self.only_local):
            return with_lengths(Pattern(keys, kept=self.evaluate()[:, 0, 0]), queries, self.stable)
        found = None if isinstance(offset, Tensor) and not readable else self._structure(readable)
        return Pattern(keys, dense=self.evaluate()) if found is None else with_lengths(found, queries)

    def _is_bare_causal(self) -> bool:
        return self.only_local and self.causal and self.local_size is None and self.attention_mask is None

    def _structure(self, readable: bool) -> Pattern | None:
        # The keys up to the last query's own.
        offset = int(self.q_offset) if isinstance(self.q_offset, Tensor) else self.q_offset
        keys = offset + self.q_length - self.kv_offset
        if keys > self.kv_length or (keys < self.kv_length and not self.causal):
            return None
        pattern = Pattern(keys, self.causal, self._window(keys), self._kept(keys))
        if self.only_local:
            return pattern
        if self.use_vmap or offset != 0 or self.kv_offset != 0:
            return None
        return self._with_sequence_ids(pattern, readable)

    def _window(self, keys: int) -> tuple[int, int]:
        """A chunk lies within a window of its size."""
        size = self.local_size
        # Comparing sizes would make torch.compile start over when they cross.
        if size is None or (not torch.compiler.is_compiling() and keys <= size):
            return NO_WINDOW
        return (size - 1, UNBOUNDED) if self.causal else (size, size)

    def _kept(self, keys: int) -> Tensor | None:
        if self.attention_mask is None:
            return None
        kept = self.attention_mask[:, self.kv_offset : self.kv_offset + keys].bool()
        kept = kept if kept.shape[1] == keys else pad(kept, (0, keys - kept.shape[1]))
        return kept[: self.batch_size].expand(self.batch_size, -1)

    def _with_sequence_ids(self, pattern: Pattern, readable: bool) -> Pattern | None:
        """A token that does not see the one before it starts a sequence or a chunk."""
        # A range that Inductor cannot see through: in torch 2.11, its C++ for a shifted one as an index is invalid.
        places = torch.arange(self.q_length, device=self.device).clamp(max=1).cumsum(0)[:, None]
        unions = _UnionDetector()
        with unions:
            continues = self._sees(places[1:], places[:-1])[..., 0]
        pattern = pattern._replace(sequence_ids=pad((~continues).cumsum(1), (1, 0)))
        holds = self._agrees_with(pattern, places) if readable else not unions.found
        return pattern if holds else None

    def _agrees_with(self, pattern: Pattern, places: Tensor) -> bool:
        """Probe distances of all orders of size. Blocks of image tokens show in that a query sees the key after it."""
        left, right = (self.q_length if side == UNBOUNDED else side for side in pattern.window)
        right, steps = 0 if self.causal else right, [2**bit for bit in range(self.q_length.bit_length())]
        distances = places.new_tensor([0, -left, -left - 1, right, right + 1, *steps, *(-step for step in steps)])
        keys, ids = (places + distances).clamp(0, self.q_length - 1), pattern.sequence_ids
        assert ids is not None
        expected = (ids[:, places] == ids[:, keys]) & (keys >= places - left) & (keys <= places + right)
        return torch.equal(self._sees(places, keys), expected)

    def _sees(self, queries: Tensor, keys: Tensor) -> Tensor:
        """bool (B, S, n), from indices of (S, 1) and (S, n)."""
        rows = torch.arange(self.batch_size, device=self.device)[:, None, None]
        return self.mask_function(rows, torch.zeros_like(rows[:1]), queries[None], keys[None]).expand(
            self.batch_size, *keys.shape
        )


class _UnionDetector(TorchFunctionMode):
    """Finds blocks where no value can be read: only transformers' `or_masks` starts from zeros."""

    def __init__(self) -> None:
        self.found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.new_zeros:
            self.found = True
        return func(*args, **(kwargs or {}))

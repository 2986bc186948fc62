"""A ragged call, without its data, and all that can be wrong with one."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._arguments import require_choice
from .._checks import FLOAT32, check_shapes, check_tensor
from .._operand import Operand, describe, dtype_name
from ..exact.dropout import check_dropout
from ..exact.problem import DTYPES, MAX_HEAD_DIM, STRATEGIES, UNBOUNDED

MAX_SPLITS = 256
INDICES = ("cu_seqlens_q", "cu_seqlens_k", "cache_seqlens", "cache_leftpad", "cache_batch_idx", "block_table")
UNKNOWN = -1


class Call(NamedTuple):
    """The ops' arguments, in their order."""

    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    cache_seqlens: Tensor | None = None
    cache_leftpad: Tensor | None = None
    cache_batch_idx: Tensor | None = None
    block_table: Tensor | None = None
    alibi_slopes: Tensor | None = None
    s_aux: Tensor | None = None
    seed: Tensor | None = None
    dropout_p: float = 0.0
    softmax_scale: float | None = None
    causal: bool = False
    window_left: int = UNBOUNDED
    window_right: int = UNBOUNDED
    softcap: float = 0.0
    max_seqlen_q: int = UNKNOWN  # both only guide the plan
    max_seqlen_k: int = UNKNOWN
    cached: bool = False  # whether K and V are a cache
    appended: int = 0  # keys after each sequence's `cache_seqlens`
    num_splits: int = 0
    strategy: str = "auto"
    deterministic: bool = False  # of the gradients
    return_lse: bool = False
    top_left: bool = False  # align the causal mask and the window to each sequence's first key, not its last

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self[:12]

    @property
    def indices(self) -> tuple[Tensor | None, ...]:
        return self[3:9]

    def problem(self, operand: Callable[[Tensor], Operand] = describe) -> Problem:
        return tuple.__new__(Problem, (*[None if x is None else operand(x) for x in self.tensors], *self[12:]))


class Problem(NamedTuple):
    """A `Call`, field for field, with its tensors described."""

    q: Operand
    k: Operand
    v: Operand
    cu_seqlens_q: Operand | None
    cu_seqlens_k: Operand | None
    cache_seqlens: Operand | None
    cache_leftpad: Operand | None
    cache_batch_idx: Operand | None
    block_table: Operand | None
    alibi_slopes: Operand | None
    s_aux: Operand | None
    seed: Operand | None
    dropout_p: float
    softmax_scale: float | None
    causal: bool
    window_left: int
    window_right: int
    softcap: float
    max_seqlen_q: int
    max_seqlen_k: int
    cached: bool
    appended: int
    num_splits: int
    strategy: str
    deterministic: bool
    return_lse: bool
    top_left: bool

    @property
    def indices(self) -> dict[str, Operand]:
        """Those that are given."""
        return {name: operand for name, operand in zip(INDICES, self[3:9]) if operand is not None}

    @property
    def varlen(self) -> bool:
        return self.cu_seqlens_q is not None

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def queries(self) -> int:
        """Of each sequence; in a varlen call, of all."""
        return self.q.shape[-3]

    @property
    def heads(self) -> int:
        return self.q.shape[-2]

    @property
    def group(self) -> int:
        return self.heads // self.k.shape[-2]

    @property
    def capacity(self) -> int:
        """Where any sequence's keys must end."""
        return self.k.shape[-3] * (1 if self.block_table is None else self.block_table.shape[1])

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.q.shape[:-1], self.v.shape[-1])

    @property
    def lse_shape(self) -> tuple[int, ...]:
        return (*self.q.shape[:-3], self.heads, self.queries)

    @property
    def names(self) -> tuple[str, str, str]:
        return ("q", "k_cache", "v_cache") if self.cached else ("q", "k", "v")

    def check(self) -> None:
        """Raise on bad input. Sizes may be symbolic, so lengths are compared only with one another."""
        self._check_combination()
        self._check_values()
        self._check_indices()
        self._check_options()

    def _check_combination(self) -> None:
        given = set(self.indices)
        offsets = {"cu_seqlens_q", "cu_seqlens_k"}
        if given & offsets and (self.cached or given - {"block_table"} != offsets):
            raise ValueError("cu_seqlens_q and cu_seqlens_k go together, and with no index but block_table")
        for name in given & {"cache_batch_idx", "cache_leftpad"}:
            if "block_table" in given:
                raise ValueError(f"{name} was given with block_table; a paged cache takes None")
        if self.top_left and (given != offsets or self.alibi_slopes is not None):
            raise ValueError("top_left needs cu_seqlens_q and cu_seqlens_k, and takes no block_table or alibi_slopes")
        if self.appended < 0 or (self.cache_seqlens is None and self.appended != 0):
            raise ValueError(f"appended is {self.appended}; it must be 0 or more, and 0 without cache_seqlens")

    def _check_values(self) -> None:
        paged, q = self.block_table is not None, self.q
        query_layout = "(total, H, D)" if self.varlen else "(B, S, H, D)"
        key_layout = "(pages, page_size, H, D)" if paged else query_layout
        batched = []
        for name, operand, layout in zip(self.names, self[:3], (query_layout, key_layout, key_layout)):
            check_tensor(name, operand, DTYPES if operand is q else (q.dtype,), q)
            if len(operand.shape) != layout.count(",") + 1:
                raise ValueError(f"{name} has shape {tuple(operand.shape)}; it must be {layout}")
            batched.append(operand._replace(shape=(1, *operand.shape)[-4:]))
        if paged or self.cached:
            batched[0] = q._replace(shape=(self.k.shape[0], *q.shape[-3:]))
        if (paged or self.cached) and self.v.shape[0] != self.k.shape[0]:
            raise ValueError(f"{self.names[2]} has {self.v.shape[0]} slots or pages; it must have {self.k.shape[0]}")
        check_shapes(batched[0], batched[1], batched[2], MAX_HEAD_DIM, self.names)
        if self.cached and not paged and self.cache_batch_idx is None and self.k.shape[0] < q.shape[0]:
            raise ValueError(
                f"k_cache has {self.k.shape[0]} slots; it must have one for each of {q.shape[0]} sequences"
            )

    def _check_indices(self) -> None:
        offsets = self.cu_seqlens_q
        if offsets is not None and (len(offsets.shape) != 1 or offsets.shape[0] == 0):
            raise ValueError(f"cu_seqlens_q has shape {tuple(offsets.shape)}; it must be (B + 1,)")
        if self.block_table is not None and len(self.block_table.shape) != 2:
            raise ValueError(f"block_table has shape {tuple(self.block_table.shape)}; it must be (B, pages)")
        for name, operand in self.indices.items():
            rows = self.sequences + 1 if name.startswith("cu_") else self.sequences
            shape = (rows, operand.shape[1]) if name == "block_table" else (rows,)
            check_tensor(name, operand, (torch.int32,), self.q, shape)

    def _check_options(self) -> None:
        require_choice("strategy", self.strategy, STRATEGIES)
        check_dropout(self.dropout_p, self.seed, self.q)
        if self.window_left < UNBOUNDED or self.window_right < UNBOUNDED:
            window = (self.window_left, self.window_right)
            raise ValueError(f"window_size is {window}; each side must be 0 or more, or -1 for no bound")
        if self.softcap != 0 and not FLOAT32.tiny <= self.softcap <= FLOAT32.max:
            raise ValueError(f"softcap is {self.softcap}; it must be positive and finite in float32, or 0 for none")
        if not 0 <= self.num_splits <= MAX_SPLITS:
            raise ValueError(f"num_splits is {self.num_splits}; it must be 1 to {MAX_SPLITS}, or 0 to have it chosen")
        for name, operand in (("alibi_slopes", self.alibi_slopes), ("s_aux", self.s_aux)):
            if operand is not None:
                if not operand.dtype.is_floating_point:
                    raise TypeError(f"{name} is {dtype_name(operand.dtype)}; it must be floating")
                by_sequence = name == "alibi_slopes" and len(operand.shape) == 2
                check_tensor(name, operand, (operand.dtype,), self.q, (self.sequences,) * by_sequence + (self.heads,))


class Append(NamedTuple):
    """What `append_to_cache` takes before a `Call`."""

    k: Tensor
    v: Tensor
    rotary_cos: Tensor | None
    rotary_sin: Tensor | None
    rotary_interleaved: bool

    def problem(self, operand: Callable[[Tensor], Operand] = describe) -> AppendProblem:
        cos, sin = (None if x is None else operand(x) for x in (self.rotary_cos, self.rotary_sin))
        return AppendProblem(operand(self.k), operand(self.v), cos, sin, self.rotary_interleaved)


class AppendProblem(NamedTuple):
    k: Operand
    v: Operand
    cos: Operand | None
    sin: Operand | None
    interleaved: bool

    def check(self, problem: Problem) -> None:
        q = problem.q
        if problem.cache_seqlens is None:
            raise ValueError("cache_seqlens is None; it must say where k and v go in the cache")
        for name, new, cache in (("k", self.k, problem.k), ("v", self.v, problem.v)):
            check_tensor(name, new, (cache.dtype,), q, (problem.sequences, problem.appended, *cache.shape[2:]))
        if self.cos is None or self.sin is None:
            if self.cos is not self.sin:
                raise ValueError("only one of rotary_cos and rotary_sin was given; pass both or neither")
            return
        check_tensor("rotary_cos", self.cos, DTYPES, q)
        if len(self.cos.shape) != 2 or 2 * self.cos.shape[1] > q.shape[3]:
            shape = tuple(self.cos.shape)
            raise ValueError(f"rotary_cos has shape {shape}; it must be (positions, at most {q.shape[3] // 2})")
        check_tensor("rotary_sin", self.sin, (self.cos.dtype,), q, self.cos.shape)


def advances(call: Call | Problem) -> bool:
    """Whether each query is turned by its own position. Otherwise all are turned by the first one's."""
    return call.causal or (call.window_left, call.window_right) != (UNBOUNDED, UNBOUNDED)

"""A call of the rotary kernel, and its checks."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..exact.checks import DTYPES
from ..runtime.checks import check_tensor
from ..runtime.operand import Array

TENSORS = 5
INDICES = (torch.int32, torch.int64)


class Call(NamedTuple):
    x: Array  # (B, S, H, D), or (total, H, D) with offsets
    cos: Array
    sin: Array
    seqlen_offsets: Array | None
    cu_seqlens: Array | None
    first_position: int
    interleaved: bool
    conjugate: bool = False  # whether to turn the other way
    inplace: bool = False

    @property
    def sequences(self) -> int:
        return self.x.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    def check(self) -> None:
        x, cos, offsets = self.x, self.cos, self.cu_seqlens
        check_tensor("x", x, DTYPES, x)
        if len(x.shape) != (4 if offsets is None else 3):
            raise ValueError(f"x has shape {tuple(x.shape)}; it must be (B, S, H, D), or (total, H, D) with cu_seqlens")
        check_tensor("cos", cos, DTYPES, x)
        if len(cos.shape) != 2 or 2 * cos.shape[1] > x.shape[-1]:
            raise ValueError(
                f"cos has shape {tuple(cos.shape)}; it must be (positions, pairs), "
                f"with at most {x.shape[-1] // 2} pairs"
            )
        check_tensor("sin", self.sin, (cos.dtype,), x, cos.shape, "cos")
        if offsets is not None:
            check_tensor("cu_seqlens", offsets, (torch.int32,), x)
            if len(offsets.shape) != 1 or offsets.shape[0] == 0:
                raise ValueError(f"cu_seqlens has shape {tuple(offsets.shape)}; it must be (B + 1,)")
        if self.seqlen_offsets is not None:
            check_tensor("seqlen_offsets", self.seqlen_offsets, INDICES, x, (self.sequences,))
        elif offsets is None:
            self.check_positions("seqlen_offsets", self.first_position, x.shape[1])

    def check_positions(self, name: str, first: int, rows: int) -> None:
        if rows and (first < 0 or first + rows > self.cos.shape[0]):
            raise ValueError(
                f"{name} is {first}, which gives positions {first} to {first + rows - 1}; "
                f"cos and sin have 0 to {self.cos.shape[0] - 1}"
            )

"""How the kernels read a mask, and the launch that lists the key tiles which it leaves."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .._gpu import Gpu, find_kernel, launch
from .._instances import ARCHS, MASK_DTYPES, ForwardInstance, ListTiles
from .._operand import Operand, contiguous_strides, dtype_name
from .._tiling import ceil_div
from .problem import Problem

ENTRY_BYTES = 4
# In place of `MaskReader.integers`.
NO_MASK = (0,) * 8


@dataclass(frozen=True)
class MaskReader:
    problem: Problem
    mask: Operand
    instance: ForwardInstance
    gpu: Gpu

    def prepare(self, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The mask as the kernels read it, and its lists."""
        if self.converted:
            mask = mask.as_strided(self._stored_shape, mask.stride()).float().contiguous()
        lists = mask.new_empty(self.list_bytes, dtype=torch.uint8)
        kernel = find_kernel(ListTiles(ARCHS[self.gpu.capability.major]).name, self.gpu.capability)
        launch(kernel, mask.get_device(), (mask.data_ptr(), lists.data_ptr(), *self.integers, *self._sizes), ())
        return mask, lists

    def __str__(self) -> str:
        read = "converted to float32" if self.converted else "read in place"
        return f"{read}; a first launch lists the key tiles that it leaves, in {self.list_bytes} bytes"

    @cached_property
    def converted(self) -> bool:
        return dtype_name(self.mask.dtype) not in MASK_DTYPES

    @cached_property
    def integers(self) -> tuple[int, ...]:
        """The fields of `Mask` in cute_kernels/common/mask.py, the addresses apart."""
        kind = MASK_DTYPES.index("float32" if self.converted else dtype_name(self.mask.dtype))
        list_strides = (ENTRY_BYTES * x * (n > 1) for x, n in zip(contiguous_strides(self._lists), self._lists[:3]))
        return kind, *self._strides, *list_strides

    @cached_property
    def list_bytes(self) -> int:
        return ENTRY_BYTES * self._lists[0] * contiguous_strides(self._lists)[0]

    @cached_property
    def _stored_shape(self) -> tuple[int, ...]:
        """An expanded dimension counts as broadcast."""
        return tuple(size if stride else 1 for size, stride in zip(self.mask.shape, self.mask.strides))

    @cached_property
    def _strides(self) -> tuple[int, ...]:
        shape = self._stored_shape
        strides, size = (
            (contiguous_strides(shape), 4) if self.converted else (self.mask.strides, self.mask.dtype.itemsize)
        )
        return (0,) * (4 - len(shape)) + tuple(stride * size * (count > 1) for stride, count in zip(strides, shape))

    @cached_property
    def _lists(self) -> tuple[int, int, int, int]:
        """Their shape: (sequences, heads, row tiles, a count and the entries), with 1 where one list serves all."""
        (sequences, heads, queries), keys = self.problem.lse_shape, self.problem.k.shape[1]
        by_sequence, by_head, by_row, _ = self._strides
        rows_differ = by_row or self.problem.bounds() != (keys, -queries)
        return (
            sequences if by_sequence else 1,
            heads if by_head else 1,
            ceil_div(queries, self.instance.tile_rows) if rows_differ else 1,
            1 + ceil_div(keys, self.instance.tile_keys),
        )

    @cached_property
    def _sizes(self) -> tuple[int, ...]:
        problem, instance = self.problem, self.instance
        return (
            problem.q.shape[1],
            problem.k.shape[1],
            *problem.bounds(),
            *self._lists[:3],
            instance.tile_rows,
            instance.tile_keys,
        )

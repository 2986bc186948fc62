"""The steps of quantized attention, which `kernels` runs on a GPU and `recipe` on the CPU.

Each writes all of its outputs. Rows are contiguous and 16-byte aligned. A source may have fewer columns than its
output, in multiples of 8; the others count as zeros. Means and channel scales are contiguous float32 (B, H, D).
"""

from __future__ import annotations

from typing import Protocol

from torch import Tensor

from .._gpu import gpu_of
from . import recipe
from .formats import Groups, Operands, Statistics
from .kernels import Kernels


class Steps(Protocol):
    def summarize(
        self, jobs: list[Statistics], limit: float, small_mean: float = 0.0, offsets: Tensor | None = None
    ) -> None:
        """Find the channels' means and scales of one or two tensors of the same length, at least 1.

        Beside a scale, a mean up to `small_mean` of the channel's largest magnitude counts as zero.
        """

    def to_int8(
        self,
        source: Tensor,
        out: Tensor,
        scale: Tensor,
        groups: Groups,
        mean: Tensor | None = None,
        factor: float = 1.0,
    ) -> None:
        """Quantize (source - mean) * factor, and write the scales."""

    def quantize_keys(self, source: Tensor, operands: Operands) -> None:
        """Make the operands' K, rotated, with its scales and sizes. A GPU zeroes the counter and the summary too."""

    def screen(self, operands: Operands) -> None:
        """Set the guard's limits and first verdicts. V's values are not read."""

    def quantize_values(self, source: Tensor, operands: Operands) -> None:
        """Make the operands' V, unless all heads are to be exact."""

    def to_float16(self, source: Tensor, out: Tensor, mean: Tensor | None, scale: Tensor | None) -> None:
        """Store (source - mean) / scale."""

    def transpose(self, source: Tensor, out: Tensor, mean: Tensor | None = None, scale: Tensor | None = None) -> None:
        """Make transposed V: unchanged, or with a scale as (source - mean) / scale in e4m3."""

    def transposed_to_fp8(
        self, source: Tensor, out: Tensor, mean: Tensor | None, scale: Tensor, tokens: int, limit: float
    ) -> None:
        """Quantize transposed V, and write its means and scales."""

    def attend(self, operands: Operands) -> None:
        """There is at least one query and one key. A 16-bit Q is rotated. Heads with a raised flag may be left out."""


def steps_for(tensor: Tensor) -> Steps:
    gpu = gpu_of(tensor.device)
    return recipe if gpu is None else Kernels(gpu, lambda launch: launch.start(gpu, tensor.get_device()))

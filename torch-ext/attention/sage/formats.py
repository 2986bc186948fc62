"""The quantized formats, and the operands of quantized attention."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._checks import FLOAT32
from .._gpu import Capability
from .._tiling import ceil_div

FP8 = torch.float8_e4m3fn
HALVES = (torch.float16, torch.bfloat16)
HEAD_DIMS = (64, 128)
FP8_MAX = 448.0
# As the limit of V's channels: take the power of two that maps each into [1, 2), which rounds nothing.
POWER_OF_TWO = 0.0
# Transposed V is padded to a multiple of this many tokens.
V_PADDING = 64
# The rows of a quantization kernel's tile. A packed sequence's scales start on one.
QUANTIZED_ROWS = 128
LOG2_E = math.log2(math.e)


class Groups(NamedTuple):
    """Which rows share an int8 scale: each `span` rows form `ways` groups, by their number modulo 8."""

    span: int
    ways: int = 1

    def of(self, rows: Tensor) -> Tensor:
        return rows // self.span * self.ways + rows % 8 * self.ways // 8

    def scales(self, rows: int, block: int) -> int:
        """How many scales a head has, when its rows are padded to whole blocks."""
        return ceil_div(rows, block) * (block // self.span * self.ways)


def query_groups(span: int, per_thread: bool) -> Groups:
    return Groups(span, 8 if per_thread else 1)


def key_groups(span: int, per_thread: bool) -> Groups:
    return Groups(span, 4 if per_thread else 1)


class Arithmetic(NamedTuple):
    """How P·V is computed."""

    values: str  # "fp16" or "fp8"
    summed: str  # "fp32" or "fp16"; with "_flushed", partial sums are added into float32
    wgmma: bool = False

    @property
    def fp8(self) -> bool:
        return self.values == "fp8"

    @property
    def key_block(self) -> int:
        return 128 if self.wgmma else 64

    @property
    def capability(self) -> Capability:
        return Capability(9, 0) if self.wgmma else Capability(8, 9) if self.fp8 else Capability(8, 0)

    @property
    def value_limit(self) -> float:
        """What a channel's largest magnitude is scaled to. 64 products of 448 and 2.25 still fit float16."""
        return POWER_OF_TWO if not self.fp8 else 2.25 if self.summed == "fp16_flushed" else FP8_MAX


class Packing(NamedTuple):
    """The int32 offsets of sequences that lie end to end in a batch of one."""

    queries: Tensor
    keys: Tensor


class Operands(NamedTuple):
    arithmetic: Arithmetic
    q: Tensor  # int8, or 16-bit to be quantized on the way
    k: Tensor
    v: Tensor
    out: Tensor
    lse: Tensor | None  # contiguous (B, Hq, Sq)
    q_scale: Tensor | None  # (B, Hq, groups)
    k_scale: Tensor
    q_groups: Groups
    v_scale: Tensor | None  # these three are contiguous float32 (B, Hkv, D)
    v_mean: Tensor | None
    k_mean: Tensor | None  # what smoothing took from K, to be given back to the lse
    causal: bool
    scale: float
    natural_lse: bool
    packing: Packing | None = None
    counter: Tensor | None = None  # a zeroed int32 for the tile order, which spares a launch

    @property
    def per_thread(self) -> bool:
        return self.q_groups.ways > 1

    @property
    def headroom(self) -> float:
        """By how many powers of two a weight may pass its row's reference before it becomes the reference."""
        if not self.arithmetic.wgmma:
            return 0.0
        # Headroom spares rescaling, but more weights underflow. Those lose their share of V's mean, unless it is apart.
        return 8.0 if not self.arithmetic.fp8 else 1.0 if self.v_mean is None else 3.0

    @property
    def reference_weight(self) -> float:
        return FP8_MAX / 2.0**self.headroom if self.arithmetic.fp8 else 1.0

    @property
    def scale_log2(self) -> float:
        return max(-FLOAT32.max, min(self.scale * LOG2_E, FLOAT32.max))

    @property
    def lse_unit(self) -> float:
        return math.log(2) if self.natural_lse else 1.0


class Statistics(NamedTuple):
    """A tensor, and where its channels' means and scales go: contiguous float32 (B, H, padded head size)."""

    source: Tensor
    mean: Tensor | None  # without one, the scale is around zero
    scale: Tensor | None

"""The quantized formats, and the operands of quantized attention."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.checks import FLOAT32
from ..runtime.device import Capability
from ..runtime.operand import Array
from ..runtime.tiling import ceil_div

FP8 = torch.float8_e4m3fn
HEAD_DIMS = (64, 128)
FP8_MAX = 448.0
# As the limit of V's channels: take the power of two that maps each into [1, 2), which rounds nothing.
POWER_OF_TWO = 0.0
# Transposed V is padded to a multiple of this many tokens.
V_PADDING = 64
# The rows of a quantization kernel's tile. A packed sequence's quantized K and V start on one.
QUANTIZED_ROWS = 128
LOG2_E = math.log2(math.e)


class Groups(NamedTuple):
    """Says which rows share an int8 scale: each `span` rows form `ways` groups, by their number modulo 8."""

    span: int
    ways: int = 1

    def of(self, rows: Tensor) -> Tensor:
        return rows // self.span * self.ways + rows % 8 * self.ways // 8

    def scales(self, rows: int, block: int) -> int:
        """Count a head's scales, when its rows are padded to whole blocks."""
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

    queries: Array
    keys: Array
    total_keys: int


def slots(rows: Array, offsets: Array, tile: int) -> int:
    """Count the tiles that all sequences may have. Packed sequence b starts at slot offsets[b] // tile + b."""
    sequences, tokens = rows.shape[:2]
    return int(sequences * ceil_div(tokens, tile) if offsets is None else tokens // tile + offsets.shape[0] - 1)


class Guard(NamedTuple):
    """The guard's tensors. All but the first are contiguous float32."""

    verdicts: Array  # int32: a summary for the kernels, then a flag for each sequence and head, or group of heads
    limits: Array  # (flags, 4)
    key_sizes: Array  # (tiles of all sequences, Hkv, 2): the largest norm and the largest scale
    value_energy: Array  # see `Statistics`


class Operands(NamedTuple):
    arithmetic: Arithmetic
    q: Array  # int8, or 16-bit to be quantized on the way
    k: Array
    v: Array
    out: Array
    lse: Array  # contiguous (B, Hq, Sq)
    q_scale: Array  # (B, Hq, groups)
    k_scale: Array
    q_groups: Groups
    v_scale: Array  # these three are contiguous float32 (B, Hkv, D)
    v_mean: Array
    k_mean: Array  # what smoothing took from K, to be given back to the lse
    causal: bool
    scale: float
    natural_lse: bool
    packing: Packing | None = None
    counter: Array = None  # a zeroed int32 for the tile order, which spares a launch
    guard: Guard | None = None
    mask: Any = None  # on a GPU the kernels' arguments for it, and on the CPU the exact call that has it

    @property
    def per_thread(self) -> bool:
        return self.q_groups.ways > 1

    @property
    def k_groups(self) -> Groups:
        return key_groups(self.arithmetic.key_block, self.per_thread)

    @property
    def key_offsets(self) -> Array:
        return None if self.packing is None else self.packing.keys

    @property
    def headroom(self) -> float:
        """A weight may pass its row's reference by this many powers of two before it becomes the reference."""
        if not self.arithmetic.wgmma:
            return 0.0
        # Headroom spares rescaling, but more weights underflow. Those lose their share of V's mean, unless it is apart.
        return 8.0 if not self.arithmetic.fp8 else 1.0 if self.v_mean is None else 3.0

    @property
    def reference_weight(self) -> float:
        return FP8_MAX / 2.0**self.headroom if self.arithmetic.fp8 else 1.0

    @property
    def lowest_weight(self) -> float:
        """A step's largest score becomes the reference if it would weigh less, so that keys far below a sink count."""
        # A sum in float16 has no room to grow.
        return 0.25 if self.arithmetic.fp8 else 0.0 if self.arithmetic.summed == "fp16" else 2.0**-12

    @property
    def scale_log2(self) -> float:
        return max(-FLOAT32.max, min(self.scale * LOG2_E, FLOAT32.max))

    @property
    def lse_unit(self) -> float:
        return math.log(2) if self.natural_lse else 1.0


class Statistics(NamedTuple):
    """A tensor, and where its channels' means and scales go: contiguous float32 (B, H, padded head size)."""

    source: Array
    mean: Array  # without one, the scale is around zero
    scale: Array
    # (B, H, 2): the mean and the least of the rows' squared norms. With it, means are left in if a row is near zero.
    energy: Array = None
    rounds_mean: bool = False  # to the source's precision

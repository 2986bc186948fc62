"""The kernels that a build holds. The package ships this file too, and plans with it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Union

WARPGROUP_ROWS = 64
HALVES = ("bfloat16", "float16")
FLOATS = (*HALVES, "float32")
# Larger heads take the deep kernels, whose head sizes are those of a slice or of a chunk.
SLICE_COLUMNS = 256
MAX_CLUSTER = 8  # blocks
# Hopper's backward kernels take a float32 as so many bfloat16, in slices of so many columns.
TRIPLE, TRIPLE_COLUMNS = 3, 64
# Where a dtype is known only at run time, it is a "kind": an index into FLOATS, or the next number for e4m3.
E4M3_KIND, FLOAT16_KIND = len(FLOATS), FLOATS.index("float16")
MAX_FP8_HEAD_DIM = 256
APPENDED_HEADS = 8  # by one block
ROTATED_HEADS = 4  # by one thread
MASK_DTYPES = (*FLOATS, "bool")
# A cell of a mask is so many queries by so many keys, and has a bit for each pair.
CELL, CELL_BYTES = 64, 512
# The entries of a mask's table. A low cell has no value above LOW_VALUE, and is not all -inf.
HIDDEN, FULL, LOW, FIRST_MIXED_ENTRY = range(4)
# masks/summary.py explains these. A weight of exp(-VANISHING) leaves nothing of even the largest value of V.
LOW_VALUE, ANCHOR_VALUE, VANISHING = -8192.0, -512.0, 256.0
# What serves each major compute capability. Kernels that are not Hopper's own are built for all of them.
ARCHS = {8: "8.0", 9: "9.0a", 10: "10.0", 12: "12.0"}
# What a forward kernel takes: `causal` alone; a window and sinks too; dropout and a mask's bits too; in place of the
# bits, a softcap and a bias that TMA can load; and all options. A ragged kernel always takes sinks, and a general one
# ALiBi.
PLAIN, WINDOWED, SPARSE, BIASED, GENERAL = range(5)


class _Scoped:
    ragged: ClassVar[bool] = False  # whether each sequence has its own lengths
    fp8: ClassVar[bool] = False  # whether K and V are in e4m3
    scope: int
    value_dim: int
    deep = False  # whether it takes heads of any size
    tile_blocks = 1

    @property
    def value_columns(self) -> int:
        """Count the columns of V that one launch takes."""
        return self.value_dim

    @property
    def general(self) -> bool:
        return self.scope == GENERAL

    @property
    def noted(self) -> bool:
        """Whether its producer reads the mask, and passes each step on in `Notes`."""
        return self.scope in (SPARSE, BIASED)

    @property
    def scales_scores(self) -> bool:
        """Whether the scale is applied before the softmax, and not within it."""
        return self.scope >= BIASED

    @property
    def masked(self) -> bool:
        """Whether it walks a mask's lists."""
        return isinstance(self, Sm80MaskedRagged) if self.ragged else self.scope >= SPARSE

    @property
    def stages_mask(self) -> bool:
        """Whether a floating mask's values go through shared memory."""
        return self.general and not self.ragged and not (self.deep and isinstance(self, Sm80Forward))

    @property
    def splits_keys(self) -> bool:
        """Only ragged kernels are asked this."""
        return self.general and not isinstance(self, Sm90Forward)


def _mask_bytes(x: Sm80Forward | Float32Forward) -> int:
    return x.stages_mask * x.tile_rows * (4 * x.tile_keys + 16)


def _suffix(arch: str) -> str:
    return "for_" + arch.replace(".", "")


@dataclass(frozen=True)
class Sm90Forward(_Scoped):
    arch: ClassVar[str] = "9.0a"
    module: ClassVar[str] = "forward"
    family: ClassVar[str] = "sm90"

    dtype: str
    head_dim: int
    value_dim: int
    warpgroups: int  # consumers, of 64 query rows each
    tile_keys: int
    q_stages: int = 1
    k_stages: int = 2
    v_stages: int = 2
    q_in_registers: bool = False
    staged_output: bool = True  # through shared memory and TMA, where there is room
    speed: float = (
        1.0  # on long sequences, relative to the other tilings of these head sizes; all up to 64 are compared
    )
    scope: int = PLAIN
    deep: bool = False
    tile_blocks: int = 1  # that share a tile's rows, and the loads of its keys; more than one only in FP8

    @property
    def value_columns(self) -> int:
        return self.value_dim * (MAX_CLUSTER if self.deep else 1)

    @property
    def tile_rows(self) -> int:
        return self.tile_blocks * self.warpgroups * WARPGROUP_ROWS

    @property
    def blocks_per_sm(self) -> int:
        return 2 if self.warpgroups == 1 else 1

    @property
    def opens_early(self) -> bool:
        """Whether the next tile's Q can be at hand before this tile ends."""
        return (self.q_in_registers or self.q_stages > 1) and self.scope != WINDOWED

    @property
    def cuts_tiles(self) -> bool:
        """Whether the last round's tiles can be cut by rows."""
        return self.scope == PLAIN and not self.ragged and not self.deep

    @property
    def name(self) -> str:
        return _forward_name(self)


@dataclass(frozen=True)
class Sm80Forward(_Scoped):
    module: ClassVar[str] = "forward"
    family: ClassVar[str] = "sm80"
    speed: ClassVar[float] = 1.0

    arch: str
    dtype: str
    head_dim: int
    value_dim: int
    warps: int
    bands: int  # of 16 query rows, for each warp
    tile_keys: int
    blocks_per_sm: int  # that its registers leave room for
    q_in_registers: bool = False
    scope: int = PLAIN
    deep: bool = False
    slices: int = 1  # of V's columns; each has its own `warps`, which all compute the scores

    @property
    def tile_rows(self) -> int:
        return 16 * self.warps * self.bands

    @property
    def value_columns(self) -> int:
        return self.value_dim * self.slices

    @property
    def block_warps(self) -> int:
        return self.warps * self.slices

    @property
    def shared_bytes(self) -> int:
        stages, size = 1 + self.deep, 4 if self.dtype == "float32" else 2
        keys = self.tile_keys * (stages * self.head_dim + self.value_columns) // (1 + self.fp8)
        return size * (stages * self.tile_rows * self.head_dim + keys) + _mask_bytes(self)

    @property
    def name(self) -> str:
        return f"{_forward_name(self)}_{_suffix(self.arch)}"


@dataclass(frozen=True)
class Float32Forward(_Scoped):
    module: ClassVar[str] = "forward"
    dtype: ClassVar[str] = "float32"

    arch: str
    wgmma: bool
    head_dim: int
    value_dim: int  # a wider V takes two launches
    warpgroups: int
    tile_keys: int
    blocks_per_sm: int
    speed: float  # scores for each nanosecond of an H100's SM, on long sequences
    stages: int = 0  # of K or V, which are then as wide, and split by an earlier kernel
    scope: int = PLAIN
    deep: bool = False

    @property
    def value_columns(self) -> int:
        return self.value_dim * (MAX_CLUSTER if self.deep else 1)

    @property
    def streams(self) -> bool:
        """Whether it is meant for inputs that are read once, and so need not stay in L2."""
        return self.wgmma and self.blocks_per_sm > 1

    @property
    def shared_bytes(self) -> int:
        """Count those of a block on mma.sync."""
        rows = self.tile_rows * (self.head_dim + 1) + self.tile_keys * (self.head_dim + self.value_dim + 2)
        return 4 * rows + _mask_bytes(self)

    @property
    def presplit_bytes(self) -> int:
        """A split tile of K or V takes this many bytes, with its rows' sizes."""
        return 4 * self.tile_keys * (self.head_dim + 1)

    @property
    def family(self) -> str:
        return "sm90" if self.wgmma else "sm80"

    @property
    def tile_rows(self) -> int:
        return self.warpgroups * WARPGROUP_ROWS

    @property
    def name(self) -> str:
        return (
            _forward_name(self) + "_staged" * (self.stages > 0)
            if self.wgmma
            else f"{_forward_name(self)}_{_suffix(self.arch)}"
        )


class Sm90Ragged(Sm90Forward):
    module, ragged = "ragged.forward", True


class Sm80Ragged(Sm80Forward):
    module, ragged = "ragged.forward", True

    @property
    def early_keys(self) -> int:
        """Count the keys that a block of a decode prefetches."""
        return max(self.tile_keys // 2, 32)


class Sm80MaskedRagged(Sm80Ragged):
    """Takes a mask, for sequences that are all alike. A decode without one would pay for its registers."""


class Sm80Fp8(Sm80Ragged):
    """Computes in float16, and takes Q in any dtype."""

    module, fp8 = "fp8.forward", True


@dataclass(frozen=True)
class Sm90Fp8(Sm90Ragged):
    """Computes in float16 if Q has 16 bits."""

    module, fp8 = "fp8.forward", True

    raw_stages: int = 2  # of the tiles that wait to be converted
    # If Q is in e4m3 too, the columns of P·V that one accumulator takes. `dtype` is then only the output's.
    part_columns: int = 0

    @property
    def native(self) -> bool:
        """Whether the products are in FP8."""
        return self.part_columns > 0


class Float32Ragged(Float32Forward):
    module, ragged = "ragged.forward", True


ForwardInstance = Union[Sm90Forward, Sm80Forward, Float32Forward]


def _forward_name(x: ForwardInstance) -> str:
    kind = ("forward", "windowed", "sparse", "biased", "general")[x.scope] + (
        "_masked" * x.masked + "_ragged"
    ) * x.ragged
    dtype = "e4m3" if isinstance(x, Sm90Fp8) and x.native else x.dtype + "_on_e4m3" * x.fp8
    return f"{x.family}_{kind}{'_deep' * x.deep}_{dtype}_d{x.head_dim}_v{x.value_dim}_{x.tile_rows}x{x.tile_keys}"


@dataclass(frozen=True)
class BackwardInstance:
    module: ClassVar[str]
    family: ClassVar[str]
    tile_rows: ClassVar[int]

    arch: str
    dtype: str
    head_dim: int  # of Q, K and V alike
    step_keys: int  # of the kernel for Q
    step_queries: int  # of those for K and V
    general: bool = True  # whether it takes a softcap, a mask's values, ALiBi and dropout
    v_step_queries: int = 0  # of a kernel for V alone, where that has room for more
    masked: bool = True  # whether it walks a mask's lists, and applies its bits
    deep: bool = False  # whether it takes heads of any size, in slices of `head_dim`
    blocks_per_sm: int = 2  # of an mma.sync kernel

    @property
    def stages_mask(self) -> bool:
        """Whether a floating mask's values go through shared memory. Some mma.sync kernels have no room."""
        has_room = not self.deep and (self.family == "sm90" or self.head_dim <= 128)
        return self.general and self.dtype in HALVES and has_room

    @property
    def kernels(self) -> tuple[str, ...]:
        """The gradients that each sums. The widest have no registers for two."""
        return ("q", "kv") if self.head_dim <= 128 else ("q", "k", "v")

    def step_rows(self, gradients: str) -> int:
        return {"q": self.step_keys, "v": self.v_step_queries}.get(gradients) or self.step_queries

    @property
    def name(self) -> str:
        kind, sizes = "_general" * self.general + "_deep" * self.deep, f"{self.tile_rows}x{self.step_keys}"
        return f"{self.family}_backward{kind}_{self.dtype}_d{self.head_dim}_{sizes}_{_suffix(self.arch)}"


class Sm90Backward(BackwardInstance):
    module, family, tile_rows = "backward.sm90", "sm90", 128


class Float32Backward(Sm90Backward):
    module = "backward.sm90_float32"


class TeamBackward(Float32Backward):
    """Several blocks share out a tile's steps, and then its slices."""

    module = "backward.sm90_teams"


class Sm80Backward(BackwardInstance):
    module, family, tile_rows = "backward.sm80", "sm80", 64


class ShortBackward(Sm80Backward):
    """A block is one warp."""

    tile_rows = 16


class WholeBackward(BackwardInstance):
    """One kernel computes all gradients, the mask's too, of sequences that fit one tile."""

    module, family = "backward.whole", "sm80"

    @property
    def tile_rows(self) -> int:  # type: ignore[override]
        return self.step_keys

    @property
    def shared_bytes(self) -> int:
        return 4 * self.tile_rows * (4 * self.head_dim + self.tile_rows)

    @property
    def name(self) -> str:
        return f"whole_backward_{self.dtype}_d{self.head_dim}_{self.tile_rows}_{_suffix(self.arch)}"


@dataclass(frozen=True)
class FusedBackward(BackwardInstance):
    """One kernel computes all three gradients. It adds to Q's in any order."""

    module, family, tile_rows = "backward.fused", "sm90", 128
    wide: ClassVar[bool] = False

    general: bool = False
    masked: bool = False
    # Each of these options has its own instances.
    drops: bool = False
    caps: bool = False

    @property
    def kernels(self) -> tuple[str, ...]:
        return ("kv",)

    @property
    def name(self) -> str:
        options = f"{'_sparse' * self.masked}{'_dropout' * self.drops}{'_softcap' * self.caps}"
        return f"sm90_fused_backward{options}_{self.dtype}_d{self.head_dim}"


class WideFusedBackward(FusedBackward):
    """Its warpgroups share the keys, and each sums one of their gradients."""

    wide = True

    @property
    def tile_rows(self) -> int:  # type: ignore[override]
        return self.step_keys


@dataclass(frozen=True)
class Helper:
    """A kernel that has no parameters."""

    module: ClassVar[str]

    arch: str

    @property
    def name(self) -> str:
        return f"{self.module.rpartition('.')[2]}_{_suffix(self.arch)}"


class PackMask(Helper):
    module = "masks.pack"


class RowNorms(Helper):
    module = "masks.norms"


class ListTiles(Helper):
    module = "masks.list_tiles"


@dataclass(frozen=True)
class MaskGradient(Helper):
    module = "backward.mask_gradient"

    dtype: str

    @property
    def name(self) -> str:
        return f"mask_gradient_{self.dtype}_{_suffix(self.arch)}"


class CompleteGradients(Helper):
    module = "backward.complete"


class SplitRows(Helper):
    module = "backward.split_rows"


class Combine(Helper):
    module = "float32.combine"


class Append(Helper):
    module = "ragged.append"


class Rotate(Helper):
    module = "rotary"


class Schedule(Helper):
    module = "ragged.schedule"


class CutSequences(Helper):
    module = "ragged.pieces"


class Merge(Helper):
    module = "ragged.merge"


# More warpgroups hide more softmax and load K and V less often, but have fewer registers each and waste more on
# short sequences.
SM90_FORWARD = tuple(
    instance
    for dtype in HALVES
    for instance in (
        Sm90Forward(dtype, 32, 32, 4, 64, q_stages=2, k_stages=6, v_stages=6, speed=1.3),
        Sm90Forward(dtype, 48, 48, 4, 64, q_stages=2, k_stages=4, v_stages=4, speed=1.2),
        Sm90Forward(dtype, 64, 64, 2, 128, k_stages=4, v_stages=4, q_in_registers=True),
        Sm90Forward(dtype, 64, 64, 3, 128, q_stages=2, speed=1.17),
        Sm90Forward(dtype, 64, 64, 4, 64, q_stages=2, k_stages=4, v_stages=4, speed=1.13),
        Sm90Forward(dtype, 96, 96, 2, 128, q_in_registers=True),
        Sm90Forward(dtype, 96, 96, 3, 96, q_stages=2, speed=1.11),
        Sm90Forward(dtype, 128, 128, 2, 128, k_stages=3, q_in_registers=True),
        Sm90Forward(dtype, 128, 128, 3, 64, k_stages=4, v_stages=4, speed=1.06),
        Sm90Forward(dtype, 192, 128, 2, 96, q_in_registers=True),
        Sm90Forward(dtype, 192, 192, 2, 80),
        Sm90Forward(dtype, 256, 256, 2, 80, staged_output=False),
        Sm90Forward(dtype, 64, 64, 4, 64, q_stages=2, k_stages=6, v_stages=6, scope=WINDOWED),
        Sm90Forward(dtype, 128, 128, 3, 64, k_stages=4, v_stages=4, scope=WINDOWED),
        Sm90Forward(dtype, 64, 64, 2, 128, k_stages=4, v_stages=4, q_in_registers=True, scope=SPARSE),
        Sm90Forward(dtype, 64, 64, 1, 64, k_stages=5, v_stages=5, q_in_registers=True, speed=0.7, scope=SPARSE),
        Sm90Forward(dtype, 128, 128, 2, 128, q_in_registers=True, scope=SPARSE),
        Sm90Forward(
            dtype, 128, 128, 1, 64, k_stages=3, q_in_registers=True, staged_output=False, speed=0.67, scope=SPARSE
        ),
        Sm90Forward(dtype, 64, 64, 2, 128, k_stages=3, v_stages=3, q_in_registers=True, scope=BIASED),
        Sm90Forward(dtype, 64, 64, 4, 64, k_stages=3, v_stages=3, speed=1.08, scope=BIASED),
        Sm90Forward(dtype, 128, 128, 2, 128, staged_output=False, scope=BIASED),
        Sm90Forward(dtype, 64, 64, 2, 128, k_stages=3, v_stages=3, q_in_registers=True, scope=GENERAL),
        Sm90Forward(dtype, 128, 128, 2, 128, staged_output=False, scope=GENERAL),
        Sm90Forward(dtype, 256, 256, 2, 64, staged_output=False, scope=GENERAL),
        Sm90Forward(dtype, 256, 256, 2, 64, staged_output=False, deep=True),
        Sm90Forward(dtype, 256, 256, 2, 48, staged_output=False, scope=GENERAL, deep=True),
    )
)

# For few queries: two blocks share an SM. The speeds are those on short sequences.
SM90_SHORT_FORWARD = tuple(
    Sm90Forward(dtype, dim, dim, 1, 64, k_stages=stages, v_stages=stages, q_in_registers=True, speed=speed)
    for dtype in HALVES
    for dim, stages, speed in ((64, 5, 0.74), (128, 2, 0.8))
)

# Here and below, an architecture has smaller tiles or fewer blocks wherever ptxas would spill for it.
_LARGE_SM_FORWARD = tuple(
    instance
    for arch in ARCHS.values()
    for dtype in HALVES
    for instance in (
        Sm80Forward(arch, dtype, 64, 64, 4, 2, 64, 2, q_in_registers=True),
        Sm80Forward(arch, dtype, 96, 96, 4, 2, 64, 2),
        Sm80Forward(arch, dtype, 128, 128, 4, 2, 64, 2),
        Sm80Forward(arch, dtype, 192, 192, 4, 1, 64, 2, q_in_registers=True),
        Sm80Forward(arch, dtype, 256, 256, 4, 1, 64, 2),
        Sm80Forward(arch, dtype, 32, 32, 4, 1, 64, 4, q_in_registers=True, scope=GENERAL),
        Sm80Forward(arch, dtype, 64, 64, 4, 1, 64, 3, q_in_registers=True, scope=GENERAL),
        Sm80Forward(arch, dtype, 128, 128, 4, 1, 64, 2, q_in_registers=True, scope=GENERAL),
        Sm80Forward(arch, dtype, 256, 256, 4, 1, 32, 2, scope=GENERAL),
        Sm80Forward(arch, dtype, 128, 256, 4, 1, 32 if arch == "8.0" else 48, 2, scope=GENERAL, deep=True),
    )
) + tuple(
    Sm80Forward(arch, "float32", 64, columns, 4, 1, columns // 8, 2, scope=GENERAL, deep=True)
    for arch, columns in zip(ARCHS.values(), (256, 256, 128, 128))
)

# An SM of 8.6, 8.9 or 12.x has 100 KB of shared memory, where a block above would be alone with its four warps.
_SMALL_SM_FORWARD = tuple(
    instance
    for arch in ("8.0", "12.0")
    for dtype in HALVES
    for instance in (
        Sm80Forward(arch, dtype, 128, 128, 4, 2, 32, 2),
        Sm80Forward(arch, dtype, 192, 192, 4, 1, 32, 2, q_in_registers=True),
        Sm80Forward(arch, dtype, 256, 256, 8, 1, 32, 1),
        Sm80Forward(arch, dtype, 128, 128, 4, 1, 32, 2, q_in_registers=True, scope=GENERAL),
    )
)
# 8.0 serves 164 KB SMs too, so it keeps the tilings of which those hold two.
_REPLACED = {(x.arch, x.head_dim, x.scope, x.deep) for x in _SMALL_SM_FORWARD if x.arch == "12.0" or x.warps == 8}
SM80_FORWARD = (
    *(x for x in _LARGE_SM_FORWARD if (x.arch, x.head_dim, x.scope, x.deep) not in _REPLACED),
    *_SMALL_SM_FORWARD,
)

# For short sequences: a block is one warp, or two.
SHORT_FORWARD = tuple(
    Sm80Forward(arch, dtype, dim, dim, warps, 1, 16 * warps, blocks, scope=GENERAL)
    for arch in ARCHS.values()
    for dtype in HALVES
    for dim, warps, blocks in ((32, 1, 20), (64, 1, 16), (128, 1, 12), (32, 2, 10), (64, 2, 8))
)

FLOAT32_FORWARD = (
    Float32Forward("9.0a", True, 32, 32, 1, 64, 4, 5.2),
    Float32Forward("9.0a", True, 32, 32, 4, 64, 1, 7.5, stages=4),
    Float32Forward("9.0a", True, 64, 64, 1, 32, 4, 2.6),
    Float32Forward("9.0a", True, 64, 64, 3, 64, 1, 4.9, stages=4),
    Float32Forward("9.0a", True, 96, 96, 2, 64, 1, 2.8),
    Float32Forward("9.0a", True, 96, 96, 3, 64, 1, 3.8, stages=4),
    Float32Forward("9.0a", True, 128, 128, 1, 32, 2, 1.5),
    Float32Forward("9.0a", True, 128, 128, 2, 32, 1, 2.0),
    Float32Forward("9.0a", True, 128, 128, 2, 64, 1, 3.0, stages=4),
    Float32Forward("9.0a", True, 64, 64, 1, 32, 3, 2.5, scope=GENERAL),
    Float32Forward("9.0a", True, 64, 64, 3, 64, 1, 4.7, stages=4, scope=GENERAL),
    Float32Forward("9.0a", True, 128, 128, 1, 32, 2, 1.55, scope=GENERAL),
    Float32Forward("9.0a", True, 128, 128, 2, 64, 1, 2.8, stages=3, scope=GENERAL),
    Float32Forward("9.0a", True, 256, 128, 1, 32, 1, 0.7, scope=GENERAL),
    Float32Forward("9.0a", True, 96, 96, 1, 32, 2, 1.0, scope=GENERAL, deep=True),
    Float32Forward("9.0a", True, 128, 128, 1, 32, 2, 1.0, scope=GENERAL, deep=True),
    Float32Forward("9.0a", True, 160, 160, 2, 32, 1, 1.0, scope=GENERAL, deep=True),
    *(
        Float32Forward(arch, False, *sizes, scope=GENERAL)
        for arch in ARCHS.values()
        for sizes in (
            (64, 64, 1, 64, 2, 2.1),
            (128, 128, 1, 16 if arch in ("8.0", "10.0") else 32, 2, 1.1),
            (256, 128, 1, 16, 2, 0.6),
        )
    ),
)

# The dense kernels' tilings. The first for a head size serves the calls whose results must not depend on their batch.
SM90_RAGGED = tuple(Sm90Ragged(**vars(x)) for x in SM90_FORWARD if not x.noted and x.head_dim >= 64)

SM80_RAGGED = (
    # With no mask to stage, the larger general tiling fits an SM twice.
    *(Sm80Ragged(**vars(x)) for x in SM80_FORWARD if not x.general),
    *(Sm80Ragged(**vars(x)) for x in _LARGE_SM_FORWARD if x.general),
    # For decoding: a block is one warp, whose tile of K is at most 16 KB.
    *(
        Sm80Ragged(arch, dtype, dim, dim, 1, 1, keys, blocks, q_in_registers=dim < 256, scope=GENERAL)
        for arch in ARCHS.values()
        for dtype in HALVES
        for dim, keys, blocks in ((32, 128, 8), (64, 128, 6), (128, 64, 6), (256, 32, 6))
    ),
    *(
        Sm80Ragged(arch, dtype, 128, 256, 1, 1, 32, 4, scope=GENERAL, deep=True, slices=2)
        for arch in ARCHS.values()
        for dtype in HALVES
    ),
)

MASKED_RAGGED = tuple(Sm80MaskedRagged(**vars(x)) for x in SM80_RAGGED if x.general and x.dtype in HALVES)

FLOAT32_RAGGED = tuple(Float32Ragged(**vars(x)) for x in FLOAT32_FORWARD if not x.wgmma)

SM80_FP8 = tuple(
    Sm80Fp8(arch, "float16", dim, dim, 1, 1, keys, blocks, q_in_registers=dim < 256, scope=GENERAL)
    for arch in ARCHS.values()
    for dim, keys, blocks in ((64, 128, 8), (128, 64, 8), (256, 32, 8))
)

SM90_FP8 = (
    Sm90Fp8("float16", 64, 64, 3, 128, q_stages=2, k_stages=3, v_stages=3, scope=WINDOWED),
    Sm90Fp8("float16", 128, 128, 3, 64, k_stages=3, v_stages=3, scope=WINDOWED),
    Sm90Fp8("float16", 128, 128, 2, 128, staged_output=False, scope=GENERAL),
    Sm90Fp8("float16", 256, 256, 2, 48, staged_output=False, scope=GENERAL),
    Sm90Fp8("bfloat16", 64, 64, 3, 128, q_stages=2, k_stages=4, v_stages=4, scope=WINDOWED, part_columns=64),
    Sm90Fp8("bfloat16", 128, 128, 3, 128, k_stages=3, v_stages=3, scope=WINDOWED, part_columns=128),
    Sm90Fp8("bfloat16", 256, 256, 2, 128, staged_output=False, scope=WINDOWED, part_columns=64),
    Sm90Fp8(
        "bfloat16", 256, 256, 2, 128, staged_output=False, speed=2.08, scope=WINDOWED, tile_blocks=2, part_columns=64
    ),
)

BACKWARD = (
    *(
        Sm90Backward("9.0a", dtype, *sizes)
        for dtype in HALVES
        for sizes in (
            (64, 128, 128, False),
            (128, 128, 64, False),
            (256, 48, 48, False, 64),
            (64, 64, 64),
            (128, 64, 32),
            (256, 32, 32),
        )
    ),
    *(Sm90Backward("9.0a", dtype, 256, 32, 32, v_step_queries=64, deep=True) for dtype in HALVES),
    Float32Backward("9.0a", "float32", TRIPLE_COLUMNS, 64, 64),
    TeamBackward("9.0a", "float32", TRIPLE_COLUMNS, 64, 64, deep=True),
    *(
        instance
        for arch in ARCHS.values()
        for dtype in HALVES
        for instance in (
            ShortBackward(arch, dtype, 32, 16, 16, blocks_per_sm=16),
            ShortBackward(arch, dtype, 64, 16, 16, blocks_per_sm=12),
            ShortBackward(arch, dtype, 128, 16, 16, blocks_per_sm=8),
            Sm80Backward(arch, dtype, 32, 64, 64, blocks_per_sm=2 if arch == "8.0" else 3),
        )
    ),
    *(
        Sm80Backward(arch, dtype, *sizes)
        for arch in ARCHS.values()
        for dtype in HALVES
        for sizes in ((64, 64 if arch in ("9.0a", "10.0") else 48, 48), (128, 48, 32), (256, 16, 16))
    ),
    *(Sm80Backward(arch, dtype, 256, 32, 32, deep=True) for arch in ARCHS.values() for dtype in HALVES),
    *(
        Sm80Backward(arch, "float32", dim, step, step)
        for arch in ARCHS.values()
        for dim, step in zip((64, 96, 128), (16, 8, 8) if arch == "10.0" else (32, 16, 16))
        if dim != 96 or arch == "9.0a"
    ),
    *(Sm80Backward(arch, "float32", 256, 32, 32, deep=True) for arch in ARCHS.values()),
    ShortBackward("9.0a", "float32", 64, 16, 16, blocks_per_sm=8),
    ShortBackward("9.0a", "float32", 128, 16, 16, blocks_per_sm=4),
    ShortBackward("9.0a", "float32", 256, 16, 16, blocks_per_sm=6, deep=True),
)

WHOLE_BACKWARD = tuple(
    WholeBackward(arch, dtype, dim, side, side, blocks_per_sm=blocks)
    for arch in ARCHS.values()
    for dtype in HALVES
    for side, dim, blocks in ((32, 32, 8), (32, 64, 6), (64, 32, 2), (64, 64, 2))
)

FUSED_BACKWARD = tuple(
    instance
    for dtype in HALVES
    for instance in (
        FusedBackward("9.0a", dtype, 32, 128, 128),
        FusedBackward("9.0a", dtype, 48, 128, 128),
        FusedBackward("9.0a", dtype, 64, 128, 128),
        FusedBackward("9.0a", dtype, 128, 128, 64),
        FusedBackward("9.0a", dtype, 64, 128, 128, masked=True),
        FusedBackward("9.0a", dtype, 128, 128, 64, masked=True),
        FusedBackward("9.0a", dtype, 64, 128, 128, masked=True, drops=True),
        FusedBackward("9.0a", dtype, 128, 128, 64, masked=True, drops=True),
        FusedBackward("9.0a", dtype, 64, 128, 128, masked=True, caps=True),
        FusedBackward("9.0a", dtype, 128, 128, 64, masked=True, caps=True),
        WideFusedBackward("9.0a", dtype, 192, 96, 64),
        WideFusedBackward("9.0a", dtype, 256, 80, 64),
    )
)

FORWARD: tuple[ForwardInstance, ...] = (
    *SM90_FORWARD,
    *SM90_SHORT_FORWARD,
    *SM80_FORWARD,
    *SHORT_FORWARD,
    *FLOAT32_FORWARD,
)
RAGGED: tuple[ForwardInstance, ...] = (*SM90_RAGGED, *SM80_RAGGED, *MASKED_RAGGED, *FLOAT32_RAGGED)
FP8: tuple[Sm80Fp8 | Sm90Fp8, ...] = (*SM80_FP8, *SM90_FP8)
HELPERS = (
    *(
        kind(arch)
        for kind in (
            PackMask,
            RowNorms,
            ListTiles,
            CompleteGradients,
            Combine,
            Append,
            Rotate,
            CutSequences,
            Schedule,
            Merge,
        )
        for arch in ARCHS.values()
    ),
    *(MaskGradient(arch, dtype) for arch in ARCHS.values() for dtype in FLOATS),
    SplitRows("9.0a"),
)
INSTANCES = (*FORWARD, *RAGGED, *FP8, *BACKWARD, *WHOLE_BACKWARD, *FUSED_BACKWARD, *HELPERS)

"""The kernels that a build holds. The package ships this file too, and plans with it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

WARPGROUP_ROWS = 64


@dataclass(frozen=True)
class Sm90Forward:
    arch: ClassVar[str] = "9.0a"
    module: ClassVar[str] = "sm90.forward"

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
    speed: float = 1.0  # on long sequences, relative to the other tilings of these head sizes

    @property
    def tile_rows(self) -> int:
        return self.warpgroups * WARPGROUP_ROWS

    @property
    def opens_early(self) -> bool:
        """Whether the next tile's Q can be at hand before this tile ends."""
        return self.q_in_registers or self.q_stages > 1

    @property
    def name(self) -> str:
        return f"sm90_forward_{self.dtype}_d{self.head_dim}_v{self.value_dim}_{self.tile_rows}x{self.tile_keys}"


# More warpgroups hide more softmax and load K and V less often, but have fewer registers each and waste more on
# short sequences.
SM90_FORWARD = tuple(
    instance
    for dtype in ("bfloat16", "float16")
    for instance in (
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
    )
)

INSTANCES = SM90_FORWARD

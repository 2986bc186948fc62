"""What a plan may know about a GPU, and the way to this build's kernels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch

from ._ops import ops


class Capability(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


class Gpu(NamedTuple):
    """The defaults are an H100's, for plans made without a GPU."""

    capability: Capability
    multiprocessors: int = 132
    l2_bytes: int = 50 * 2**20


HOPPER = Capability(9, 0)


@cache
def gpu_of(device: torch.device) -> Gpu | None:
    if device.type != "cuda":
        return None
    found = torch.cuda.get_device_properties(device)
    return Gpu(Capability(found.major, found.minor), found.multi_processor_count, found.L2_cache_size)


@cache
def find_kernel(name: str, arch: str) -> int:
    # The CPU variant has no launcher at all.
    index: int = ops._find_kernel(name) if hasattr(ops, "_find_kernel") else -1
    if index < 0:
        raise RuntimeError(f"this build has no kernels for compute capability {arch}; load one that was built for it")
    return index


def launch(kernel: int, device: int, integers: Sequence[int], floats: Sequence[float]) -> None:
    """Launch on the device's current stream. Tensors go as addresses, among the integers."""
    ops._launch.default(kernel, device, integers, floats)

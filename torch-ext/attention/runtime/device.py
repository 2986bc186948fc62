"""What a plan may know about a GPU, and the way to this build's kernels."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch

from .. import _ops

NAMESPACE = _ops.add_op_namespace_prefix("").rstrip(":")
# The extension is named like the op namespace. The CPU variant has none.
extension: Any = getattr(_ops, NAMESPACE, None)
# This is `describe` of torch-ext/describe.h. The CPU variant lacks it, so there each call is planned anew.
describe: Any = extension.describe if extension else lambda call: None
# `Dtype` in csrc/common/numbers.cuh.
DTYPE_CODES = {torch.int8: 0, torch.float16: 1, torch.bfloat16: 2, torch.float32: 3}
RESERVED_BYTES = 1024  # of shared memory, for each block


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
    shared_bytes: int = 228 * 2**10  # of an SM

    def resident_blocks(self, instance: Any) -> int:
        """Count the blocks of an mma.sync kernel that an SM holds at once."""
        fitting: int = min(instance.blocks_per_sm, self.shared_bytes // (instance.shared_bytes + RESERVED_BYTES))
        return max(fitting, 1)


OLDEST, HOPPER = Capability(8, 0), Capability(9, 0)


def typical_gpu(capability: Capability) -> Gpu:
    """Return a GPU with this capability's shared memory, and an H100's other sizes."""
    kilobytes = 164 if capability in ((8, 0), (8, 7)) else 100 if capability.major in (8, 12) else 228
    return Gpu(capability, shared_bytes=kilobytes * 2**10)


def family_for(strategy: str, gpu: Gpu) -> tuple[str, Capability]:
    """Return the kernels that a strategy means on this GPU, and the compute capability that they need."""
    family = strategy if strategy != "auto" else "sm90" if gpu.capability == HOPPER else "sm80"
    return family, HOPPER if family == "sm90" else OLDEST


@cache
def gpu_of(device: torch.device) -> Gpu | None:
    if device.type != "cuda":
        return None
    found = torch.cuda.get_device_properties(device)
    sizes = (found.multi_processor_count, found.L2_cache_size, found.shared_memory_per_multiprocessor)
    return Gpu(Capability(found.major, found.minor), *sizes)


@cache
def find_kernel(name: str, capability: Capability) -> int:
    index: int = extension.find_kernel(name) if extension else -1
    if index < 0:
        raise RuntimeError(
            f"this build has no {name} for compute capability {capability}; load one that was built for it"
        )
    return index
